"""A fit in a runtime, for a caller who waits for it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

from chimod_server.engine.placement import fit_steps, seed_of, threads_of
from chimod_server.engine.workers import Workers
from chimod_server.module import FitContext
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.paged_source import PagedSource
from chimod_server.passes.resources import Resources
from chimod_server.passes.steps import Steps
from chimod_server.runtime.jobs.services import JobServices
from chimod_server.runtime.objects.datasets import Stored
from chimod_server.runtime.scheduling.job import Job
from chimod_server.runtime.tenants import DEFAULT_MEMORY_SHARE, UNLIMITED, Tenant
from clio_client.contract.backend import LABEL_BYTES, FitRequest, JobInfo
from clio_client.contract.blocks import Array, Block
from clio_client.contract.results import KMeansResult
from clio_client.errors import NameTakenError, ResourceError


class Fit(Job[KMeansResult]):
    counted = True

    def __init__(
        self,
        services: JobServices,
        tenant: Tenant,
        request: FitRequest,
        rows: Stored | Block,
        job_id: str = "",
    ) -> None:
        """Refuses a fit that cannot work. A stored dataset must be held; the job releases it at its end."""
        self._services, self.request = services, request
        self._module = services.modules.get(request.params.module)
        self._rows: Stored | ArraySource
        if isinstance(rows, Block):  # the caller holds them, and the rest of the request
            self._rows = ArraySource(rows.values, rows.weights, Resources(threads=1), columns=rows.columns)
            need = 0
        else:
            self._rows, need = rows, services.datasets.need(tenant, rows)
        limit, least = services.ledger.limit(tenant), self._module.admit(self._rows.info, request.params)
        need += least
        self._workers: Workers | None = None
        if (workers := _workers_for(services, tenant, rows)) and need + workers.overhead(least) <= limit:
            self._workers, need = workers, need + workers.overhead(least)
        labels = LABEL_BYTES * self._rows.info.rows * request.labels
        if request.params.labels_by_predict and need + labels > limit // 2:
            labels = 0  # the caller streams them from `predict` instead
        super().__init__(tenant, need + labels, job_id)
        self.label_bytes = labels
        self._info = JobInfo(
            self.id, request.params.module, request.dataset, self.state, 0, request.labels, bool(labels)
        )
        self.seed = seed_of(request.params, request.request_id)
        self._resume: Mapping[str, Array] = {}

    def info(self) -> JobInfo:
        return replace(self._info, state=self.state, iteration=self.log.last.iteration)

    def steps(self, resources: Resources) -> Steps[KMeansResult]:
        params, context = self.request.params, FitContext(self.seed, self._info.keeps_labels, self._resume)
        resources.threads = threads_of(params)
        with self._source() as source:
            if self._workers:
                free_cores = partial(self._services.scheduler.turns.leave, self.seat)
                steps = self._workers.fit_steps(self._module, source, params, context, resources, free_cores)
            else:
                steps = fit_steps(self._module, source, params, context, resources)
            result = replace((yield from steps), stats=source.stats)
        if self.request.labels and result.labels is None and isinstance(self._rows, Stored):
            return replace(result, dataset_id=self._rows.entry.id)
        return result

    def _source(self) -> AbstractContextManager[ArraySource | PagedSource]:
        if isinstance(self._rows, Stored):
            return self._services.datasets.open(self.tenant, self._rows)
        return nullcontext(self._rows)

    def conclude(self, value: KMeansResult | None, error: BaseException | None) -> KMeansResult | None:
        try:
            return self._recorded(value, error)
        finally:
            if isinstance(self._rows, Stored) and not self.parked:
                self._services.datasets.release(self._rows)

    def _recorded(self, value: KMeansResult | None, error: BaseException | None) -> KMeansResult | None:
        """Store what must outlive the job."""
        if value is None or (save_as := self.request.save_as) is None:
            return value
        try:
            once = self.request.request_id or self.id
            self._services.models.save(self.tenant, value.model, save_as, once)
        except (NameTakenError, ResourceError) as refusal:  # it was checked at the start: keep the work
            return replace(value, warnings=(*value.warnings, f"the model was not saved: {refusal}"))
        return value


def _workers_for(services: JobServices, tenant: Tenant, rows: Stored | Block) -> Workers | None:
    """Held to the tenant's quotas, if there are any and the rows are worth sending to them."""
    if (
        not services.workers
        or isinstance(rows, Block)
        or rows.describe().nbytes < services.settings.spread_from
    ):
        return None
    quota = tenant.quota
    return services.workers.limited(
        tenant=tenant.name,
        memory=quota.memory or UNLIMITED,
        memory_share=1.0 if quota.memory else DEFAULT_MEMORY_SHARE,
        disk=quota.disk,
        device_quota=quota.device_memory,
        weight=quota.weight,
    )
