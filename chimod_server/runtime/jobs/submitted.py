"""A fit that outlives its caller, and the server. Its request and its result wait on disk."""

import logging
from time import monotonic

from chimod_server.passes.resources import Resources
from chimod_server.passes.steps import Checkpoint, Steps
from chimod_server.runtime.jobs.fit import Fit
from chimod_server.runtime.jobs.journal import Journal
from chimod_server.runtime.jobs.services import JobServices
from chimod_server.runtime.objects.datasets import Stored
from chimod_server.runtime.objects.sizes import bytes_of
from chimod_server.runtime.scheduling.job import Job
from chimod_server.runtime.tenants import Tenant
from clio_client.contract.backend import FitRequest, JobInfo
from clio_client.contract.results import KMeansResult
from clio_client.errors import ClioError

SAVING_SHARE = 0.05  # the most of its time that a job spends on checkpoints

log = logging.getLogger(__name__)


class SubmittedFit(Fit):
    durable = True

    def __init__(
        self, services: JobServices, tenant: Tenant, request: FitRequest, rows: Stored, job_id: str = ""
    ) -> None:
        super().__init__(services, tenant, request, rows, job_id)
        self._unsaved: tuple[Checkpoint, int] | None = None  # with the number of events before it
        self._next_save = 0.0

    def attach(self, journal: Journal) -> None:
        """Before it is queued. From here on the job has a `request` only while it runs."""
        self._journal, self.seed = journal, journal.entry.details["seed"]
        self.log = journal.events()
        del self.request

    def begin(self) -> None:
        self.request = self._journal.request(self._services.modules)
        self._resume, self.log = self._journal.checkpoint()
        assert self.account
        self.account.add_need(bytes_of((self.request, self._resume)))  # which no call holds for it
        super().begin()

    def note(self, checkpoint: Checkpoint) -> bool:
        self._unsaved = checkpoint, self.log.count
        self._next_save = self._next_save or monotonic() + self._services.settings.checkpoint_seconds
        return monotonic() >= self._next_save and self._services.store.durable

    def save(self) -> None:
        if self._unsaved is None:
            return
        (checkpoint, events), self._unsaved = self._unsaved, None
        began = monotonic()
        try:
            self._journal.save_checkpoint(checkpoint.arrays, self.log, events)
        except ClioError as error:  # the fit itself can still succeed
            log.warning("checkpoint not saved", extra={"fields": {"job": self.id, "cause": str(error)}})
        pause = max(self._services.settings.checkpoint_seconds, (monotonic() - began) / SAVING_SHARE)
        self._next_save = monotonic() + pause

    def _recorded(self, value: KMeansResult | None, error: BaseException | None) -> None:
        days = self._services.settings.job_days
        try:
            if self.parked and value is None:
                self.save()
            else:
                self._journal.close(super()._recorded(value, error), error, self.log, days)
        except ClioError as failure:
            self._journal.close(None, failure, self.log, days)
            raise
        finally:  # watchers may keep the job long after its memory is given back
            self._unsaved, self._resume = None, {}
            vars(self).pop("request", None)

    def result(self) -> KMeansResult:
        if self.error is not None:
            raise self.error
        return self._journal.result(self._services.modules)


class PastFit(Job[KMeansResult]):
    """A submitted fit that has ended, read back for whoever asks."""

    durable = True

    def __init__(self, services: JobServices, tenant: Tenant, journal: Journal) -> None:
        super().__init__(tenant, 0, journal.entry.id)
        self._journal, self._modules = journal, services.modules
        self.log = journal.events()
        self.end(None, journal.error())

    def info(self) -> JobInfo:
        return self._journal.info()

    def steps(self, resources: Resources) -> Steps[KMeansResult]:
        raise AssertionError("the job has ended")

    def result(self) -> KMeansResult:
        return self._journal.result(self._modules)
