"""Prediction as a series of small jobs, so that a slow reader holds neither cores nor memory.

A few rows for a model that is prepared need no job at all.
"""

from collections.abc import Callable, Iterator
from functools import partial
from time import thread_time

from chimod_server.devices.cpu.thread_pool import CORES
from chimod_server.engine.ready import ReadyModel
from chimod_server.passes.resources import Resources
from chimod_server.passes.steps import Steps
from chimod_server.runtime.jobs.services import JobServices
from chimod_server.runtime.objects.datasets import Stored
from chimod_server.runtime.objects.models import Slot
from chimod_server.runtime.scheduling.job import Job
from chimod_server.runtime.tenants import Tenant
from clio_client.contract.backend import LABEL_BYTES, check_top
from clio_client.contract.blocks import Array, Block, Csr
from clio_client.contract.features import features_for
from clio_client.contract.results import Prediction

RUN_BYTES = 3 << 20  # the most in one answer, unless it is only labels for a caller's block
SMALL_JOB = 32  # an answer within this part of the memory need not wait behind large jobs
# The most that a prediction with no job may take: of one core, and in its rows or its answer.
QUICK_SECONDS, QUICK_BYTES = 2e-3, 1 << 18

type Work = Callable[[Resources], Steps[Prediction]]


class Predictor:
    """For one call, whose rows come in blocks or from a dataset."""

    def __init__(
        self,
        services: JobServices,
        tenant: Tenant,
        top: int | None,
        ready: ReadyModel,
        slot: Slot | None = None,
    ) -> None:
        """`slot` is that of a saved model."""
        self._services, self._tenant, self._slot = services, tenant, slot
        self._datasets, self._scheduler = services.datasets, services.scheduler
        self.ready, self.top = ready, check_top(top, ready.model)
        self.answer_bytes = ready.answer_bytes(self.top)  # a row
        self._need = ready.need
        self._stored: Stored | None = None
        self._done = 0  # rows
        services.ledger.check(tenant, self._need)

    def open_dataset(self, name: str, dataset_id: str) -> None:
        """Hold it until `close`."""
        with self._datasets.handing_over(self._datasets.hold(self._tenant, name, dataset_id)) as stored:
            self._need += self._datasets.need(self._tenant, stored)
            if stored.info.nonzeros is not None and not stored.info.fixed_width:
                self._need += self.ready.padding_bytes(stored.info.dims, stored.info.nonzeros)
            self._services.ledger.check(self._tenant, self._need)
        self._stored = stored

    def close(self) -> None:
        if stored := self._stored:
            self._stored = None
            self._datasets.release(stored)

    def quick_rows(self, block: Block) -> tuple[Array | Csr, float] | None:
        """The rows for `at_once` and the seconds that they will take, if they need no job."""
        self._scheduler.check_open()
        if max(block.nbytes, len(block) * self.answer_bytes) > QUICK_BYTES or not self.ready.prepared:
            return None
        features = features_for(self.ready.model, block, self._done).values
        seconds = self.ready.prepared.seconds(features, self.top)
        return (features, seconds) if seconds <= QUICK_SECONDS else None

    def at_once(self, features: Array | Csr) -> Prediction | None:
        """On this thread alone, and charged to the tenant's turns.

        None: the rows need a job after all, to wait for a turn or to say what is wrong with them.
        """
        assert self.ready.prepared
        turns, started = self._scheduler.turns, thread_time()
        if turns.is_ahead(self._tenant):
            return None
        found = self.ready.prepared.at_once(features, self.top, threads=1)
        turns.charge(self._tenant, (thread_time() - started) / CORES)
        return found

    def block_jobs(self, block: Block, idle_seconds: float = 0.0) -> Iterator[Job[Prediction]]:
        """For the next block of rows that the caller sends: one job, unless its answer would be large.

        If one core can do it in the `idle_seconds` until the next block, it leaves the others to bring that.
        """
        values, padding, prepared = block.values, 0, self.ready.prepared
        alone = prepared and idle_seconds > 0 and prepared.seconds(values, self.top) < idle_seconds
        if isinstance(values, Csr) and not values.fixed_width:
            padding = self.ready.padding_bytes(values.dims, len(values.data))
        step = len(block) if self.answer_bytes <= LABEL_BYTES else self.run_rows
        for start in range(0, len(block), step):
            rows = block[start : start + step]
            work = partial(self.ready.steps, rows, self.top, first_row=self._done)
            job = self._job(work, len(rows), padding)
            if alone:
                job.seat.resources.threads = 1
            yield job

    def dataset_jobs(self) -> Iterator[Job[Prediction]]:
        stored = self._stored
        assert stored is not None
        while rows := range(self._done, min(self._done + self.run_rows, stored.info.rows)):
            job = self._job(partial(self._read, stored, rows), len(rows))
            self._services.store.hold(lambda: stored.entry)  # a cancelled job may still read after `close`
            job.subscribe(partial(self._datasets.release, stored))
            yield job

    @property
    def run_rows(self) -> int:
        """The most rows in one answer, which then fits in one message."""
        most = min(RUN_BYTES, self._services.ledger.limit(self._tenant) // SMALL_JOB)
        return max(1, most // self.answer_bytes)

    def _read(self, stored: Stored, rows: range, resources: Resources) -> Steps[Prediction]:
        with self._datasets.open(self._tenant, stored, self.ready.model, rows) as source:
            return (yield from self.ready.pass_over(source, self.top, resources, rows.start))

    def _job(self, work: Work, rows: int, more_bytes: int = 0) -> Job[Prediction]:
        job = _Predict(self._tenant, self._need + more_bytes + rows * self.answer_bytes, work)
        self._scheduler.check(job)
        if self._slot:  # the job may prepare more of the model
            job.subscribe(partial(self._services.models.keep, self.ready, self._slot))
        self._done += rows
        return job


class _Predict(Job[Prediction]):
    def __init__(self, tenant: Tenant, need: int, work: Work) -> None:
        super().__init__(tenant, need)
        self._work = work

    def steps(self, resources: Resources) -> Steps[Prediction]:
        return self._work(resources)
