"""The figures that a runtime publishes."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from chimod_server.runtime.scheduling.job import Job
from chimod_server.runtime.services import Services
from chimod_server.runtime.tenants import Tenant


class Metric(NamedTuple):
    name: str
    kind: Literal["gauge", "counter"]
    help: str
    value: float
    labels: dict[str, str]


def gauge(name: str, help: str, value: float, **labels: str) -> Metric:
    return Metric(f"clio_{name}", "gauge", help, value, labels)


def counter(name: str, help: str, value: float, **labels: str) -> Metric:
    return Metric(f"clio_{name}_total", "counter", help, value, labels)


def _quotas(services: Services, tenant: Tenant, jobs: list[Job[Any]]) -> Iterator[Metric]:
    """Each quota beside its use."""
    ledger, name = services.ledger, tenant.name
    counts = services.scheduler.counts(tenant)
    used = {
        "disk": services.store.disk_used(tenant),
        "memory": ledger.share(tenant).used,
        "device_memory": services.gpu.used_by(name),
        "jobs": counts["running"],
        "queued": counts["queued"],
        "uploads": ledger.places[name, "uploads"],
        "streams": ledger.places[name, "streams"],
        "job_seconds": max((job.seconds for job in jobs if job.tenant.name == name), default=0),
    }
    limits = vars(tenant.quota) | {"memory": ledger.limit(tenant)}
    for quota, value in used.items():
        limit = math.inf if limits[quota] is None else limits[quota]
        yield gauge("quota_limit", "A tenant's quota.", limit, tenant=name, quota=quota)
        yield gauge("quota_used", "How much of it is in use.", value, tenant=name, quota=quota)


def measure(services: Services) -> Iterator[Metric]:
    """Other threads change these tables, so each is copied before it is read."""
    memory, scheduler = services.ledger.figures(), services.scheduler
    yield gauge("memory_limit_bytes", "Memory that the runtime may use.", memory["limit"])
    for part in ("pages", "jobs", "row_state", "calls"):
        yield gauge("memory_bytes", "Memory in use.", memory[part], part=part)
    beyond = services.ledger.leased_beyond.copy().total()
    yield gauge("call_memory_bytes", "Memory that open calls hold beyond the limit.", beyond)
    jobs = scheduler.jobs()
    for owner in services.tenants.list():
        yield from _quotas(services, owner, jobs)
    for figure, nbytes in services.gpu.memory().items():
        yield gauge(f"{figure}_bytes", "The GPU's memory.", nbytes)
    for tenant, share in services.ledger.pool.shares.copy().items():
        yield gauge("tenant_memory_bytes", "Memory that a tenant uses.", share.used, tenant=tenant)
    for tenant, kind, count, nbytes in services.store.catalog.totals():
        yield gauge("objects", "Stored datasets, models and jobs.", count, tenant=tenant, kind=kind)
        yield gauge("disk_bytes", "Disk that stored objects fill.", nbytes, tenant=tenant, kind=kind)
    for state, count in scheduler.counts().items():
        yield gauge("jobs", "Fits that have not ended.", count, state=state)
    for (tenant, state), count in dict(scheduler.outcomes).items():
        yield counter("jobs_ended", "Fits that have ended.", count, tenant=tenant, state=state)
    for tenant, seconds in scheduler.turns.seconds.copy().items():
        yield counter("turn_seconds", "Time for which a tenant had the cores.", seconds, tenant=tenant)
    for event, count in dict(services.datasets.page_counts).items():
        yield counter("page_events", "Page faults, evictions and read errors.", count, event=event)
    for name, module in services.modules.loaded.copy().items():
        for figure, value in module.monitor().items():
            yield gauge("module_figure", "What a module reports.", value, module=name, figure=figure)
