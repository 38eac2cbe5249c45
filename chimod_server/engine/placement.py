"""Where work runs. Every fit and prediction, with or without a runtime, gets its `Rows` here."""

import os
import zlib
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from chimod_server.devices.cpu.thread_pool import CORES
from chimod_server.module import FitContext, Module
from chimod_server.passes.feature_source import feature_source
from chimod_server.passes.resources import Resources
from chimod_server.passes.rows import Rows
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import Source
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import compute_dtype
from clio_client.contract.options import Params
from clio_client.contract.results import KMeansResult, Model, Prediction
from clio_client.errors import ConfigError

if TYPE_CHECKING:
    from chimod_server.engine.workers import Spread


def spread_over(scheduler: Any, connection: dict[str, Any], **terms: Any) -> Spread:
    """The way to a Dask scheduler's workers. Nothing imports Dask until this is called."""
    try:
        from chimod_server.engine.workers import Spread
    except ImportError as error:
        raise ConfigError(f"workers need Dask: install clio-ml's dask extra ({error})") from error
    return Spread.over(scheduler, connection, **terms)


def seed_of(params: Params, request_id: str = "") -> int:
    """The caller's seed, or a drawn one. Every try of one request draws the same."""
    seed: int | None = getattr(params, "seed", None)
    if seed is not None:
        return seed
    return zlib.crc32(request_id.encode() or os.urandom(8)) >> 1


def threads_of(params: Params) -> int:
    return min(CORES, getattr(params, "threads", CORES))


def fit_steps(
    module: Module[Any], source: Source, params: Params, context: FitContext, resources: Resources
) -> Steps[KMeansResult]:
    with closing(Shard(source, resources)) as rows:
        return (yield from fit_rows(module, rows, params, context))


def fit_rows(module: Module[Any], rows: Rows, params: Params, context: FitContext) -> Steps[KMeansResult]:
    """The module's result, with what it need not know to fill in: its own name, the seed and the columns."""
    result = yield from module.fit(rows, params, context)
    if result.module != params.module:
        result = replace(result, module=params.module)
    if result.seed is None:
        result = replace(result, seed=context.seed)
    if result.columns is None and rows.info.columns and rows.info.dims == result.centers.shape[1]:
        result = replace(result, columns=rows.info.columns)
    return result


def with_stats(result: KMeansResult, source: object) -> KMeansResult:
    """With what the fit did to the page cache."""
    return replace(result, stats=source.stats) if hasattr(source, "stats") else result


def predict_dtype(model: Model, rows: np.dtype[Any]) -> np.dtype[Any]:
    """Neither the rows nor the centres are ever narrowed."""
    return np.promote_types(compute_dtype(rows), compute_dtype(model.centers.dtype))


def predict_steps(
    module: Module[Any], source: Source, model: Model, resources: Resources, first_row: int = 0
) -> Steps[Prediction]:
    """`first_row` is where rows count from in errors."""
    source = yield from feature_source(source, model, resources, first_row)
    with closing(Shard(source, resources, first_row)) as rows:
        return (yield from module.predict(rows, model))
