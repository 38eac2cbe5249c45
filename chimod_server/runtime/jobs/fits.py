"""Accepting fits, finding them again, and resuming them after a restart."""

import logging
import threading
from contextlib import AbstractContextManager
from functools import partial
from weakref import WeakValueDictionary

from chimod_server.runtime.jobs.fit import Fit
from chimod_server.runtime.jobs.journal import Journal
from chimod_server.runtime.jobs.services import JobServices
from chimod_server.runtime.jobs.submitted import PastFit, SubmittedFit
from chimod_server.runtime.jobs.update import Update, updated_model
from chimod_server.runtime.objects.datasets import Stored
from chimod_server.runtime.tenants import Tenant, Tenants
from chimod_server.storage.catalog import Entry
from clio_client.contract.backend import FitRequest, JobInfo
from clio_client.errors import ClioError, UnavailableError

log = logging.getLogger(__name__)


class Fits:
    def __init__(self, services: JobServices) -> None:
        self._services, self._store = services, services.store
        self._lock = threading.Lock()
        self._submitting: dict[str, threading.Lock] = {}  # by tenant, so that one request makes one job
        # The scheduler keeps a job alive until it ends; after that, callers who ask at once share one copy.
        self._jobs: WeakValueDictionary[str, Fit | PastFit] = WeakValueDictionary()

    def blocking(self, tenant: Tenant, request: FitRequest) -> Fit:
        """A job that is ready for the scheduler."""
        make = partial(Fit if updated_model(request) is None else Update, self._services, tenant, request)
        if request.rows is not None:
            return self._accepted(make(request.rows))
        with self._dataset_of(tenant, request) as stored:
            return self._accepted(make(stored))

    def submit(self, tenant: Tenant, request: FitRequest) -> JobInfo:
        with self._submitting.setdefault(tenant.name, threading.Lock()):
            if earlier := self._store.catalog.requested(tenant.name, "job", request.request_id):
                return self._info(tenant, earlier)
            with self._dataset_of(tenant, request) as stored:
                job = SubmittedFit(self._services, tenant, request, stored)
                self._accepted(job)
                self._store.check_disk(tenant, job.label_bytes)
                if stored.entry.client is not None:
                    self._store.sync(stored.entry.id, "dataset")
                details = {"seed": job.seed, "dataset_id": stored.entry.id}
                job.attach(Journal.create(self._store, tenant, job.info(), request, **details))
            self._services.scheduler.start(job)
            return job.info()

    def _dataset_of(self, tenant: Tenant, request: FitRequest) -> AbstractContextManager[Stored]:
        datasets = self._services.datasets
        return datasets.handing_over(datasets.hold(tenant, request.dataset, request.dataset_id))

    def _accepted(self, job: Fit) -> Fit:
        self._services.scheduler.check(job)
        save_as, tenant = job.request.save_as, job.tenant
        if save_as and not save_as.replace:
            self._store.check_name(tenant, "model", save_as.name, job.request.request_id)
        with self._lock:
            self._jobs[job.id] = job
        return job

    def resume(self, tenants: Tenants) -> None:
        """Queue again every submitted job that had not ended."""
        services, datasets = self._services, self._services.datasets
        for entry in self._store.catalog.open_jobs():
            tenant = tenants.find(entry.tenant)
            assert tenant  # even a removed one keeps its row
            journal = Journal(self._store, tenant, entry)
            try:
                with datasets.handing_over(datasets.hold_by_id(entry.details["dataset_id"])) as stored:
                    job = SubmittedFit(services, tenant, journal.request(services.modules), stored, entry.id)
                    services.ledger.check(tenant, job.need)
            except ClioError as error:
                log.warning("job cannot resume", extra={"fields": {"job": entry.id, "cause": str(error)}})
                journal.close(None, error, journal.events(), self._services.settings.job_days)
                continue
            job.attach(journal)
            self._jobs[job.id] = job
            self._services.scheduler.start(job)

    def live(self, tenant: Tenant, job_id: str) -> Fit | None:
        """The job if it has not ended, None if it has, and an error if the tenant has no such job."""
        job = self._jobs.get(job_id)
        live = job if isinstance(job, Fit) and not job.ended else None
        if not live or live.durable or live.tenant.name != tenant.name:
            self._store.find(tenant, "job", job_id)  # the catalog says whose a submitted job is
        return live

    def find(self, tenant: Tenant, job_id: str) -> Fit | PastFit:
        if job := self.live(tenant, job_id) or self._jobs.get(job_id):
            return job
        journal = Journal(self._store, tenant, self._store.find(tenant, "job", job_id))
        if journal.open:
            raise UnavailableError(f"job {job_id} resumes when the server starts again")
        past = PastFit(self._services, tenant, journal)
        with self._lock:
            return self._jobs.setdefault(job_id, past)

    def info(self, tenant: Tenant, job_id: str) -> JobInfo:
        job = self.live(tenant, job_id)
        return job.info() if job else self._info(tenant, self._store.find(tenant, "job", job_id))

    def infos(self, tenant: Tenant) -> list[JobInfo]:
        """Submitted jobs, oldest first, and then the fits that callers are waiting for."""
        own = (job for job in self._services.scheduler.jobs() if job.tenant.name == tenant.name)
        waited_for = sorted(
            (job for job in own if isinstance(job, Fit) and not job.durable), key=lambda job: job.queued_at
        )
        stored = [self._info(tenant, entry) for entry in self._store.entries(tenant, "job")]
        return stored + [job.info() for job in waited_for]

    def _info(self, tenant: Tenant, entry: Entry) -> JobInfo:
        job = self._jobs.get(entry.id)
        return job.info() if job and not job.parked else Journal(self._store, tenant, entry).info()
