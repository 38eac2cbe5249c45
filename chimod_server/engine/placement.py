"""Where work runs. Every fit and prediction, with or without a runtime, gets its `Rows` here."""

import os
import zlib
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from chimod_server.devices.cpu.thread_pool import CORES
from chimod_server.module import FitContext, Module
from chimod_server.passes.resources import Resources
from chimod_server.passes.rows import Rows
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import Source
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Names, compute_dtype
from clio_client.contract.options import Params
from clio_client.contract.results import KMeansResult, Model


def seed_of(params: Params, request_id: str = "") -> int:
    """The caller's seed, or a drawn one. Every try of one request draws the same."""
    if params.seed is not None:
        return params.seed
    return zlib.crc32(request_id.encode() or os.urandom(8)) >> 1


def threads_of(params: Params) -> int:
    return min(CORES, params.threads)


def fit_steps(
    module: Module[Any], source: Source, params: Params, context: FitContext, resources: Resources
) -> Steps[KMeansResult]:
    with closing(Shard(source, resources)) as rows:
        return (yield from fit_rows(module, rows, params, context))


def fit_rows(module: Module[Any], rows: Rows, params: Params, context: FitContext) -> Steps[KMeansResult]:
    result = yield from module.fit(rows, params, context)
    return filled_in(result, params, context, rows.info.columns)


def filled_in(
    result: KMeansResult, params: Params, context: FitContext, columns: Names | None
) -> KMeansResult:
    """A module's result, with what it need not know: its own name, the seed and the rows' `columns`."""
    if result.module != params.module:
        result = replace(result, module=params.module)
    if result.seed is None:
        result = replace(result, seed=context.seed)
    if result.columns is None and columns and len(columns) == result.centers.shape[1]:
        result = replace(result, columns=columns)
    return result


def predict_dtype(model: Model, rows: np.dtype[Any]) -> np.dtype[Any]:
    """Neither the rows nor the centres are ever narrowed."""
    return np.promote_types(compute_dtype(rows), compute_dtype(model.centers.dtype))
