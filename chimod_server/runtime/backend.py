"""A runtime as one tenant sees it."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing

from chimod_server.engine.ready import ReadyModel
from chimod_server.release import release
from chimod_server.runtime.jobs.fit import Fit
from chimod_server.runtime.jobs.predictor import Predictor
from chimod_server.runtime.jobs.submitted import PastFit
from chimod_server.runtime.objects import models
from chimod_server.runtime.objects.datasets import Stored
from chimod_server.runtime.objects.upload import Upload
from chimod_server.runtime.services import Services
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
from clio_client.contract.inputs import small_block
from clio_client.contract.results import Event, KMeansResult, Model, Prediction
from clio_client.errors import DeadlineError

CANCEL_SECONDS = 15.0  # a job stops within milliseconds, unless it is in the compiler


class TenantBackend:
    """The `Backend` protocol, and beside it the pieces from which a server builds the same calls."""

    def __init__(self, services: Services, tenant: Tenant, client: str) -> None:
        self._services, self.tenant, self._client = services, tenant, client

    def stream(self) -> AbstractContextManager[None]:
        """Count a call against the tenant's quota of streams."""
        return self._services.ledger.place(self.tenant, "streams", self.tenant.quota.streams)

    def upload(self, options: DatasetOptions, request_id: str = "") -> Upload:
        self._services.scheduler.check_open()
        return Upload(self._services.datasets, self.tenant, options, self._client, request_id)

    def uploaded(self, request_id: str) -> Dataset | None:
        """What an earlier try of this request stored."""
        entry = self._services.store.catalog.requested(self.tenant.name, "dataset", request_id)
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
        return [Stored.of(entry).describe() for entry in self._services.store.entries(self.tenant, "dataset")]

    def dataset(self, name: str) -> Dataset:
        return Stored.of(self._services.store.find(self.tenant, "dataset", name)).describe()

    def drop(self, name: str, dataset_id: str = "") -> None:
        self._services.store.drop(self._services.store.find(self.tenant, "dataset", name, dataset_id))

    def start(self, request: FitRequest) -> Fit:
        """Begin a fit on another thread. The caller must have the scheduler `release` it."""
        return self._services.scheduler.start(self._services.fits.blocking(self.tenant, request))

    def fit(self, request: FitRequest, on_event: Callable[[Event], None] | None = None) -> KMeansResult:
        return self._services.scheduler.run(self._services.fits.blocking(self.tenant, request), on_event)

    def submit(self, request: FitRequest) -> JobInfo:
        return self._services.fits.submit(self.tenant, request)

    def find(self, job_id: str) -> Fit | PastFit:
        return self._services.fits.find(self.tenant, job_id)

    def jobs(self) -> list[JobInfo]:
        return self._services.fits.infos(self.tenant)

    def job(self, job_id: str) -> JobInfo:
        return self._services.fits.info(self.tenant, job_id)

    def events(self, job_id: str) -> Iterator[Event]:
        job, changed, cursor = self.find(job_id), threading.Event(), 0
        with job.watched(changed.set, events=True):
            while True:
                changed.clear()
                ended = job.ended
                events, cursor = job.log.after(cursor)
                yield from events
                if ended:
                    return
                changed.wait()

    def result(self, job_id: str, timeout: float | None = None) -> KMeansResult:
        job = self.find(job_id)
        if not job.wait(timeout):
            raise DeadlineError(f"job {job_id} is still {job.state} after {timeout:g} s")
        return job.result()

    def cancel(self, job_id: str) -> None:
        """Waits for the end, which is when it is on disk."""
        if job := self._services.fits.live(self.tenant, job_id):
            self._services.scheduler.cancel(job)
            job.wait(CANCEL_SECONDS)

    def predictor(
        self, model: Model | str, top: int | None, dataset: str | None = None, dataset_id: str = ""
    ) -> Predictor:
        """It may read a saved model from disk. If it has a dataset, the caller must close it."""
        services = self._services
        if isinstance(model, str):
            found = services.models.cached(self.tenant, model) or services.models.ready(self.tenant, model)
            predictor = Predictor(services, self.tenant, top, *found)
        else:
            ready = ReadyModel(model, services.modules.get(model.module))
            predictor = Predictor(services, self.tenant, top, ready)
        if dataset is not None:
            predictor.open_dataset(dataset, dataset_id)
        return predictor

    def cached_predictor(self, name: str, top: int | None) -> Predictor | None:
        """For a saved model that is in memory. It does no I/O."""
        found = self._services.models.cached(self.tenant, name)
        return found and Predictor(self._services, self.tenant, top, *found)

    def predict(
        self, model: Model | str, rows: Iterable[Block] | str, dataset_id: str = "", top: int | None = None
    ) -> Iterator[Prediction]:
        run = self._services.scheduler.run
        if isinstance(rows, str):
            with closing(self.predictor(model, top, rows, dataset_id)) as predictor:
                yield from map(run, predictor.dataset_jobs())
            return
        predictor = self.predictor(model, top)
        quick = None if (block := small_block(rows)) is None else predictor.quick_rows(block)
        if quick and (found := predictor.at_once(quick[0])):
            yield found
            return
        for block in rows:
            yield from map(run, predictor.block_jobs(block))

    def save_model(self, model: Model, save_as: SaveAs, request_id: str = "") -> ModelInfo:
        self._services.modules.get(model.module).admit_model(model)
        return self._services.models.save(self.tenant, model, save_as, request_id)

    def models(self) -> list[ModelInfo]:
        return [models.describe(entry) for entry in self._services.store.entries(self.tenant, "model")]

    def model(self, name: str) -> Model:
        return self._services.models.read(self.tenant, name)[1]

    def drop_model(self, name: str) -> None:
        self._services.store.drop(self._services.store.find(self.tenant, "model", name))

    def status(self) -> Status:
        services = self._services
        memory = services.ledger.figures(self.tenant) | services.gpu.memory()
        queue = services.scheduler.counts(None if self.tenant is OWNER else self.tenant)
        return Status(release(), services.modules.names(), services.gpu.names, memory, queue)

    def close(self) -> None:
        store = self._services.store
        for entry in store.catalog.temporary(self.tenant.name, self._client):
            store.drop(entry)
