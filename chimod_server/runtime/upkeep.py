"""What a runtime does by the clock: expire objects, hold jobs to their quotas, and obey its operator."""

import logging
import threading
import time
from typing import Any

from chimod_server.runtime.jobs.fit import Fit
from chimod_server.runtime.objects.store import DAY
from chimod_server.runtime.scheduling.job import Job
from chimod_server.runtime.scheduling.scheduler import STOP_SECONDS
from chimod_server.runtime.services import Services
from chimod_server.runtime.tenants import Tenant
from chimod_server.storage.orders import Order, Orders
from clio_client.errors import JobCancelledError, ResourceError

# Between rounds. A server's operator waits for the next one; a program's own runtime has no operator.
SERVER_SECONDS, EMBEDDED_SECONDS = 0.1, 1.0

log = logging.getLogger(__name__)


class Upkeep:
    def __init__(self, services: Services) -> None:
        self._store, self._datasets = services.store, services.datasets
        self._scheduler, self._tenants = services.scheduler, services.tenants
        self._orders = Orders(services.store.catalog.database)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_going, name="chimod-upkeep", daemon=True)

    def start(self) -> None:
        """No job runs before what the operator decided in the server's absence has been done."""
        self._obey()
        self._scheduler.open()
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def _keep_going(self) -> None:
        duties = self._obey, self._scheduler.enforce, self._store.delete_deferred, self.expire
        failing: set[str] = set()
        while not self._stopping.wait(SERVER_SECONDS if self._store.durable else EMBEDDED_SECONDS):
            for duty in duties:
                try:
                    duty()
                    failing.discard(duty.__name__)
                except Exception:  # the others must go on, and this one may work once the disk has room
                    if duty.__name__ not in failing:
                        log.exception("upkeep failed", extra={"fields": {"duty": duty.__name__}})
                    failing.add(duty.__name__)

    def expire(self, now: float | None = None) -> None:
        """Drop what has had its time and is not in use."""
        now, catalog, used_at = now or time.time(), self._store.catalog, self._datasets.used_at
        for entry in catalog.expired(now):
            if entry.client is not None and entry.id in used_at:
                later = used_at.pop(entry.id) + entry.details["days"] * DAY
                if later > now:
                    catalog.update(entry.id, synced=False, expires=later)
                    continue
            if not self._store.in_use(entry):
                self._store.drop(entry)

    def _obey(self) -> None:
        orders = self._orders.unanswered()  # first, so that an answer covers every change before its order
        jobs = self._scheduler.jobs()
        tenants = {name: self._tenants.find(name) for name in {job.tenant.name for job in jobs}}
        for job in jobs:
            if (tenant := tenants[job.tenant.name]) and (tenant is not job.tenant or tenant.revoked):
                self._apply(tenant, job)
        for order in orders:
            self._orders.answer(order.id, self._carry_out(order, jobs))

    def _apply(self, tenant: Tenant, job: Job[Any]) -> None:
        """Hold a job to its tenant's present standing."""
        job.tenant = job.seat.tenant = tenant
        if tenant.revoked:
            self._scheduler.stop(job, JobCancelledError(f"job {job.id} was cancelled: its tenant is revoked"))
        elif job.account is None:
            try:
                self._scheduler.ledger.check(tenant, job.need)
            except ResourceError as error:
                self._scheduler.stop(job, error.with_traceback(None))

    def _carry_out(self, order: Order, jobs: list[Job[Any]]) -> Any:
        match order.verb:
            case "jobs":
                return [_described(job) for job in jobs if isinstance(job, Fit) and not job.ended]
            case "cancel":
                found = [job for job in jobs if job.id == order.subject]
                for job in found:
                    self._scheduler.stop(job, JobCancelledError(f"the operator cancelled job {job.id}"))
                    job.wait(STOP_SECONDS)
                return bool(found)
            case "tenant":
                for job in jobs:
                    if job.tenant.name == order.subject and job.stopping:
                        job.wait(STOP_SECONDS)
                if (tenant := self._tenants.find(order.subject)) and tenant.removed:
                    self._store.drop_all(tenant.name)
                return True


def _described(job: Fit) -> dict[str, Any]:
    return vars(job.info()) | {
        "tenant": job.tenant.name,
        "seconds": job.seconds,
        "turn_seconds": job.seat.used,
        "memory": job.memory or job.need,
        "age": time.monotonic() - job.queued_at,
    }
