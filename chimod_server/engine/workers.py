"""Fits and predictions on Dask workers: a server's, and those of a caller with no runtime."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from chimod_server.devices.cuda import GpuShare
from chimod_server.engine import plain
from chimod_server.engine.placement import fit_rows, predict_dtype, seed_of, threads_of
from chimod_server.module import FitContext, Module
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.feature_source import feature_source
from chimod_server.passes.paged_source import PagedSource
from chimod_server.passes.resources import FixedBudget, Resources
from chimod_server.passes.source import Source
from chimod_server.passes.steps import Steps, finish
from clio_client.contract.inputs import whole_block
from clio_client.contract.options import Params
from clio_client.contract.results import Event, KMeansResult, Model, Prediction
from clio_client.errors import ConfigError

# Dask is optional, and slow to import.
lazy from chimod_server.distributed.chunks import Chunked, is_chunked
lazy from chimod_server.distributed.exchange import Exchange
lazy from chimod_server.distributed.limits import WorkerLimits
lazy from chimod_server.distributed.sources import MOST_IN_FLIGHT, PIECE_BYTES
lazy from chimod_server.distributed.tree import FAN_OUT


def _probe(device: GpuShare) -> None:
    plain.modules.probe(device)


class Workers:
    """The workers of one Dask scheduler, and what a job may use of each."""

    def __init__(self, exchange: Exchange, limits: WorkerLimits) -> None:
        self.exchange, self.limits = exchange, limits

    @classmethod
    def of(cls, scheduler: Any, connection: dict[str, Any], **limits: Any) -> Self:
        """`connection` holds options of `Exchange`, and `limits` fields of `WorkerLimits`."""
        try:
            return cls(Exchange(scheduler, **connection), WorkerLimits(_probe, **limits))
        except ImportError as error:
            raise ConfigError(f"workers need Dask: install clio-ml's dask extra ({error})") from error

    def limited(self, **limits: Any) -> Workers:
        return Workers(self.exchange, replace(self.limits, **limits))

    def overhead(self, need: int) -> int:
        """What a fit of this need adds to it here: rows on their way out, and results on their way in."""
        return (MOST_IN_FLIGHT + 1) * PIECE_BYTES + FAN_OUT * need

    def fit_steps(
        self,
        module: Module[Any],
        rows: Source | Chunked,
        params: Params,
        context: FitContext,
        resources: Resources,
        free_cores: Callable[[], None] = lambda: None,
    ) -> Steps[KMeansResult]:
        """`free_cores` is called whenever the job is about to wait for the workers."""
        limits = replace(self.limits, threads=getattr(params, "threads", self.limits.threads))
        return self.exchange.run(
            rows,
            lambda info: replace(limits, need=module.admit(info, params)),
            lambda placed: fit_rows(module, placed, params, context),
            resources,
            free_cores,
        )

    def fit(
        self, data: Any, weights: Any, params: Params, labels: bool, on_event: Callable[[Event], None] | None
    ) -> KMeansResult:
        """On the caller's thread. `data` is the caller's own, or an open dataset."""
        module, context = plain.modules.get(params.module), FitContext(seed_of(params), labels)
        rows = _rows(data, weights, None)
        steps = self.fit_steps(
            module, rows, params, context, Resources(threads=threads_of(params), deadline=0.0)
        )
        result = plain.reported(steps, on_event)
        return result if isinstance(rows, Chunked) else replace(result, stats=rows.stats)

    def predict(self, model: Model, data: Any, top: int | None = None) -> Prediction:
        module = plain.modules.get(model.module)
        limits = replace(self.limits, need=module.admit_model(model))
        rows = _rows(data, None, model)
        steps = self.exchange.run(
            rows, lambda _: limits, lambda placed: module.predictions(placed, model, top), Resources()
        )
        return plain.reported(steps, None)


def _rows(data: Any, weights: Any, model: Model | None) -> Source | Chunked:
    """The caller's rows; if there is a model, in its columns, scaling and type."""
    if is_chunked(data):
        return Chunked(data, weights, model)
    # With no budget, rows of another type or order are converted a piece at a time as they are sent.
    resources = Resources(FixedBudget(0))
    source: Source
    if isinstance(data, PagedSource):
        source = data
    else:
        block = whole_block(data, weights, model.columns if model else None)
        dtype = predict_dtype(model, block.values.dtype) if model else None
        source = ArraySource(block.values, block.weights, resources, dtype=dtype, columns=block.columns)
    return finish(feature_source(source, model, resources)) if model else source
