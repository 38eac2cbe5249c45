"""A runtime as one tenant sees it."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing
from functools import cache
from typing import TYPE_CHECKING

from chimod_server.runtime.jobs.fit import Fit
from chimod_server.runtime.jobs.predictor import Predictor
from chimod_server.runtime.jobs.submitted import PastFit
from chimod_server.runtime.objects import models
from chimod_server.runtime.objects.datasets import Stored
from chimod_server.runtime.objects.upload import Upload
from chimod_server.runtime.tenants import OWNER, Tenant
from clio_client.contract.backend import (
    Dataset,
    DatasetOptions,
    FitRequest,
    JobInfo,
    ModelInfo,
    SaveAs,
    Status,
)
from clio_client.contract.blocks import Block
from clio_client.contract.results import Event, KMeansResult, Model, Prediction
from clio_client.errors import DeadlineError

if TYPE_CHECKING:
    from chimod_server.runtime.runtime import Runtime

CANCEL_SECONDS = 15.0  # a job stops within milliseconds, unless it is in the compiler


@cache
def _release() -> str:
    from importlib.metadata import PackageNotFoundError, version  # slow to import

    try:
        return version("clio-ml")
    except PackageNotFoundError:
        return "source"


class TenantBackend:
    """The `Backend` protocol, and beside it the pieces from which a server builds the same calls."""

    def __init__(self, runtime: Runtime, tenant: Tenant, client: str) -> None:
        self._runtime, self.tenant, self._client = runtime, tenant, client

    def stream(self) -> AbstractContextManager[None]:
        """Count a call against the tenant's quota of streams."""
        return self._runtime.place(self.tenant, "streams")

    def upload(self, options: DatasetOptions, request_id: str = "") -> Upload:
        return Upload(self._runtime, self.tenant, options, self._client, request_id)

    def uploaded(self, request_id: str) -> Dataset | None:
        """What an earlier try of this request stored."""
        entry = self._runtime.store.catalog.requested(self.tenant.name, "dataset", request_id)
        return entry and Stored.of(entry).describe()

    def register(self, blocks: Iterable[Block], options: DatasetOptions) -> Dataset:
        upload = self.upload(options)
        try:
            for block in blocks:
                upload.append(block)
            return upload.finish()
        finally:
            upload.abort()

    def datasets(self) -> list[Dataset]:
        return [Stored.of(entry).describe() for entry in self._runtime.store.entries(self.tenant, "dataset")]

    def dataset(self, name: str) -> Dataset:
        return Stored.of(self._runtime.store.find(self.tenant, "dataset", name)).describe()

    def drop(self, name: str, dataset_id: str = "") -> None:
        self._runtime.store.drop(self._runtime.store.find(self.tenant, "dataset", name, dataset_id))

    def start(self, request: FitRequest) -> Fit:
        """Begin a fit on another thread. The caller must `release` it."""
        return self._runtime.scheduler.start(self._runtime.fits.blocking(self.tenant, request))

    def fit(self, request: FitRequest, on_event: Callable[[Event], None] | None = None) -> KMeansResult:
        return self._runtime.scheduler.run(self._runtime.fits.blocking(self.tenant, request), on_event)

    def submit(self, request: FitRequest) -> JobInfo:
        return self._runtime.fits.submit(self.tenant, request)

    def find(self, job_id: str) -> Fit | PastFit:
        return self._runtime.fits.find(self.tenant, job_id)

    def jobs(self) -> list[JobInfo]:
        return self._runtime.fits.infos(self.tenant)

    def job(self, job_id: str) -> JobInfo:
        return self._runtime.fits.info(self.tenant, job_id)

    def events(self, job_id: str) -> Iterator[Event]:
        job, changed = self.find(job_id), threading.Event()
        unsubscribe, cursor, ended = job.subscribe(changed.set), 0, False
        changed.set()
        try:
            while not ended and changed.wait():
                changed.clear()
                ended = job.ended
                events, cursor = job.events_after(cursor)
                yield from events
        finally:
            unsubscribe()

    def result(self, job_id: str, timeout: float | None = None) -> KMeansResult:
        job = self.find(job_id)
        if not job.wait(timeout):
            raise DeadlineError(f"job {job_id} is still {job.state} after {timeout:g} s")
        return job.result()

    def cancel(self, job_id: str) -> None:
        """Waits for the end, which is when it is on disk."""
        if job := self._runtime.fits.live(self.tenant, job_id):
            job.cancel()
            job.wait(CANCEL_SECONDS)

    def predictor(self, model: Model | str, dataset: str | None = None, dataset_id: str = "") -> Predictor:
        return Predictor(self._runtime, self.tenant, model, dataset, dataset_id)

    def predict(
        self, model: Model | str, rows: Iterable[Block] | str, dataset_id: str = ""
    ) -> Iterator[Prediction]:
        with closing(self.predictor(model, rows if isinstance(rows, str) else None, dataset_id)) as predictor:
            for job in iter(predictor.next_job, None) if isinstance(rows, str) else map(predictor.job, rows):
                yield self._runtime.scheduler.run(job)

    def save_model(self, model: Model, save_as: SaveAs, request_id: str = "") -> ModelInfo:
        self._runtime.modules.get(model.module).admit_model(model)
        return models.save(self._runtime.store, self.tenant, model, save_as, request_id)

    def models(self) -> list[ModelInfo]:
        return [models.describe(entry) for entry in self._runtime.store.entries(self.tenant, "model")]

    def model(self, name: str) -> Model:
        entry = models.hold(self._runtime.store, self.tenant, name)
        try:
            return models.load(self._runtime.store, entry)
        finally:
            self._runtime.store.release(entry)

    def drop_model(self, name: str) -> None:
        self._runtime.store.drop(self._runtime.store.find(self.tenant, "model", name))

    def status(self) -> Status:
        runtime = self._runtime
        memory = runtime.ledger.figures(self.tenant) | runtime.gpu.memory()
        queue = runtime.scheduler.counts(None if self.tenant is OWNER else self.tenant)
        return Status(_release(), runtime.modules.names(), runtime.gpu.names, memory, queue)

    def close(self) -> None:
        store = self._runtime.store
        for entry in store.catalog.find(tenant=self.tenant.name, kind="dataset", client=self._client):
            store.drop(entry)
