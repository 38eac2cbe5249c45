"""A fit that outlives its caller, and the server."""

import logging
from time import monotonic

from chimod_server.passes.resources import Resources
from chimod_server.passes.steps import Checkpoint, Steps
from chimod_server.runtime.jobs.fit import Fit, FitServices
from chimod_server.runtime.jobs.journal import Journal
from chimod_server.runtime.scheduling.job import Job
from chimod_server.runtime.tenants import Tenant
from clio_client.contract.backend import JobInfo
from clio_client.contract.results import KMeansResult
from clio_client.errors import ClioError

SAVING_SHARE = 0.05  # the most of its time that a job spends on checkpoints

log = logging.getLogger(__name__)


class SubmittedFit(Fit):
    durable = True
    journal: Journal

    _unsaved: tuple[Checkpoint, int] | None = None  # with the number of events before it
    _next_save = 0.0

    def resume(self, journal: Journal) -> None:
        self.journal, self.seed = journal, journal.entry.details["seed"]
        self._resume, events, logged = journal.checkpoint()
        self.restore_log(events, logged)

    def note(self, checkpoint: Checkpoint) -> bool:
        self._unsaved = checkpoint, self.logged
        self._next_save = self._next_save or monotonic() + self._services.settings.checkpoint_seconds
        return monotonic() >= self._next_save and self._services.datasets.store.durable

    def save(self) -> None:
        if self._unsaved is None:
            return
        (checkpoint, logged), self._unsaved = self._unsaved, None
        began, (events, now_logged) = monotonic(), self.events_after(0)
        try:
            self.journal.save_checkpoint(
                checkpoint.arrays, events[: len(events) - now_logged + logged], logged
            )
        except ClioError as error:  # the fit itself can still succeed
            log.warning("checkpoint not saved", extra={"fields": {"job": self.id, "cause": str(error)}})
        pause = max(self._services.settings.checkpoint_seconds, (monotonic() - began) / SAVING_SHARE)
        self._next_save = monotonic() + pause

    def _settled(self, value: KMeansResult | None, error: BaseException | None) -> KMeansResult | None:
        if self.parked and value is None:
            self.save()
            return None
        events, days = self.events_after(0), self._services.settings.job_days
        try:
            value = super()._settled(value, error)
            self.journal.close(value, error, events, days)
        except ClioError as failure:
            self.journal.close(None, failure, events, days)
            raise
        return value

    def release(self) -> None:
        """It belongs to no caller."""


class PastFit(Job[KMeansResult]):
    """A submitted fit that has ended, read back for whoever asks."""

    def __init__(self, services: FitServices, tenant: Tenant, journal: Journal) -> None:
        super().__init__(services.scheduler, tenant, 0, journal.entry.id)
        self._info = journal.info()
        result, error, events, logged = journal.outcome(services.modules)
        self.restore_log(events, logged)
        self.end(result, error)

    def info(self) -> JobInfo:
        return self._info

    def steps(self, resources: Resources) -> Steps[KMeansResult]:
        raise AssertionError("the job has ended")
