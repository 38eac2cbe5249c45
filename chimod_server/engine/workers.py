"""Fits and predictions on Dask workers: a server's, and those of a caller with no runtime."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from chimod_server.devices.cuda import GpuShare
from chimod_server.distributed.chunks import Chunked, is_chunked
from chimod_server.distributed.exchange import Exchange
from chimod_server.distributed.supply import MOST_IN_FLIGHT, PIECE_BYTES
from chimod_server.distributed.terms import Terms
from chimod_server.distributed.tree import FAN_OUT
from chimod_server.engine import plain
from chimod_server.engine.placement import fit_rows, predict_dtype, seed_of, with_stats
from chimod_server.module import FitContext, Module
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.resources import FixedBudget, Resources
from chimod_server.passes.source import Source
from chimod_server.passes.steps import Steps
from chimod_server.runtime.tenants import OWNER, Tenant
from clio_client.contract.inputs import in_place
from clio_client.contract.options import Params
from clio_client.contract.results import Event, KMeansResult, Model, Prediction

if TYPE_CHECKING:
    from chimod_server.runtime.runtime import Runtime


def _probe(device: GpuShare) -> None:
    plain.modules.probe(device)


@dataclass(frozen=True)
class Spread:
    exchange: Exchange
    terms: Terms

    @classmethod
    def over(cls, scheduler: Any, connection: dict[str, Any], **terms: Any) -> Spread:
        return cls(Exchange(scheduler, **connection), Terms(_probe, **terms))

    def for_tenant(self, tenant: Tenant) -> Spread:
        quota = tenant.quota
        terms = replace(self.terms, memory=quota.memory, disk=quota.disk, device_quota=quota.device_memory)
        return replace(self, terms=replace(terms, tenant=tenant.name, weight=quota.weight))

    def overhead(self, need: int) -> int:
        """What a fit of this need adds to it here: rows on their way out, and results on their way in."""
        return (MOST_IN_FLIGHT + 1) * PIECE_BYTES + FAN_OUT * need

    def fit_steps(
        self,
        module: Module[Any],
        rows: Source | Chunked,
        params: Params,
        context: FitContext,
        rest: Callable[[], None] = lambda: None,
    ) -> Steps[KMeansResult]:
        """`rest` is called whenever the job is about to wait for the workers."""
        terms = replace(self.terms, threads=getattr(params, "threads", self.terms.threads))
        return self.exchange.run(
            rows,
            lambda info: replace(terms, need=module.admit(info, params)),
            lambda placed: fit_rows(module, placed, params, context),
            rest,
        )

    def fit(
        self,
        data: Any,
        weights: Any,
        params: Params,
        labels: bool,
        on_event: Callable[[Event], None] | None,
        runtime: Runtime | None,
    ) -> KMeansResult:
        """On the caller's thread. With a runtime, `data` is one of its datasets."""
        module, context = plain.modules.get(params.module), FitContext(seed_of(params), labels)
        with _opened(data, weights, None, runtime) as rows:
            return with_stats(plain.reported(self.fit_steps(module, rows, params, context), on_event), rows)

    def predict(self, model: Model, data: Any, runtime: Runtime | None) -> Prediction:
        module = plain.modules.get(model.module)
        terms = replace(self.terms, need=module.admit_model(model))
        with _opened(data, None, model, runtime) as rows:
            steps = self.exchange.run(rows, lambda _: terms, lambda placed: module.predict(placed, model))
            return plain.reported(steps, None)


@contextmanager
def _opened(
    data: Any, weights: Any, model: Model | None, runtime: Runtime | None
) -> Iterator[Source | Chunked]:
    """The caller's rows, widened to the type of `model` if there is one."""
    if is_chunked(data):
        yield Chunked(data, weights, partial(predict_dtype, model) if model else None)
    elif runtime:
        stored = runtime.datasets.hold(OWNER, data.name, data.id)
        view = (range(stored.info.rows), predict_dtype(model, stored.info.dtype)) if model else ()
        try:
            with runtime.datasets.open(OWNER, stored, *view) as source:
                yield source
        finally:
            runtime.datasets.release(stored)
    else:
        values, weights = in_place(data, weights)
        # With no budget, rows of another type or order are converted a piece at a time as they are sent.
        dtype = predict_dtype(model, values.dtype) if model else None
        yield ArraySource(values, weights, Resources(FixedBudget(0)), dtype=dtype)
