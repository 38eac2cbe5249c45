"""The `ml_partial_fit` module: from a model and a batch to the next model."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from chimod_server.module import FitContext
from chimod_server.modules.ml_kmeans import CentroidModule, KMeansModule, limits, metric_for, ranker_bytes
from chimod_server.modules.ml_partial_fit.batch import Batch, chunk_bytes
from chimod_server.modules.ml_partial_fit.stream import Stream
from chimod_server.modules.ml_partial_fit.summary import stored_size
from chimod_server.passes.rows import Rows
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps, silently
from clio_client.contract.blocks import Array
from clio_client.contract.params import KMeansParams
from clio_client.contract.partial_fit import PartialFitParams
from clio_client.contract.results import Event, KMeansResult, Model
from clio_client.errors import DataError, ParamsError


class PartialFitModule(CentroidModule[PartialFitParams]):
    params = PartialFitParams

    def admit(self, info: RowsInfo, params: PartialFitParams) -> int:
        if params.name is not None:
            raise ParamsError("a saved model is updated by partial_fit or fit on a client, and not by submit")
        had, dims = (0, info.dims) if params.centers is None else np.shape(params.centers)
        k = params.k or had
        if k < had:
            raise ParamsError(f"the model has {had} clusters; it can gain more, but k={k} is fewer")
        dims = dims if info.nonzeros is None else max(dims, info.dims)
        limits.check_size(replace(info, rows=k, dims=dims), k)
        starting = KMeansModule().admit(info, _start(info, params)) if params.centers is None else 0
        return starting + _model_bytes(k, dims) + chunk_bytes(info)

    def fit(self, rows: Rows, params: PartialFitParams, context: FitContext) -> Steps[KMeansResult]:
        if model := params.model():
            counts, masses = _sizes(params, len(model.centers))
        else:
            start = yield from silently(
                KMeansModule().fit(rows, _start(rows.info, params), FitContext(params.seed))
            )
            model = Model(start.centers, start.metric, columns=rows.info.columns)
            counts = masses = np.zeros(len(model.centers))
        info, threads, metric = rows.info, rows.resources.threads, metric_for(model.metric)
        more = (params.k or len(counts)) - len(counts)
        centers = _widened(model, info, more)
        if more:
            counts, masses = np.pad(counts, (0, more)), np.pad(masses, (0, more))
        batch = Batch(rows, info, metric, centers, model)
        stream = Stream(metric, centers, counts, masses, params.summary)
        if not params.counted:
            yield from stream.update(batch, params.decay, threads)
        centers = stream.centers()
        objective, labels, distances = yield from batch.evaluate(centers, threads, context.labels)
        yield Event(1, info.rows, total=1)
        return KMeansResult(
            centers=centers,
            counts=stream.counts(),
            objective=objective,
            iterations=1,
            stop_reason="iters",
            seed=params.seed,
            metric=metric.name,
            module=params.module,
            labels=labels if context.labels else None,
            distances=distances if context.labels else None,
            arrays={"masses": stream.masses(), "summary": stream.sealed(centers)},
            **(model.input_fields() if centers.shape[1] == model.centers.shape[1] else {}),
        )


@lru_cache(64)
def _model_bytes(k: int, dims: int) -> int:
    """The summary as given, as updated and as stored; the centres in their forms; and two labellers."""
    return 24 * stored_size(k, dims) + 48 * k * dims + 2 * ranker_bytes(k, dims, 8)


def _start(info: RowsInfo, params: PartialFitParams) -> KMeansParams:
    """A new model's first centres: as many as the first batch has rows for."""
    assert params.k is not None
    return KMeansParams(min(params.k, info.rows), metric=params.metric or "euclidean", seed=params.seed)


def _sizes(params: PartialFitParams, k: int) -> tuple[Array, Array]:
    """The counts and masses. Where a model has neither, a centre weighs as one row."""
    counts = np.zeros(k) if params.counts is None else _checked_sizes("counts", params.counts, k)
    if params.masses is not None:
        return counts, _checked_sizes("masses", params.masses, k)
    return counts, np.ones(k) if params.counts is None else counts


def _checked_sizes(name: str, given: Array, k: int) -> Array:
    sizes = np.asarray(given)
    if sizes.shape != (k,) or sizes.dtype.kind not in "fiu" or not 0 <= sizes.min() <= sizes.max() < 1e100:
        raise DataError(f"the model's {name} must be {k} numbers, none negative")
    return sizes


def _widened(model: Model, info: RowsInfo, more: int) -> Array:
    """The centres in a type and width that hold these rows too, and `more` of them.

    Clusters that are yet to be found wait as copies of the first. With no weight, they move first.
    """
    centers, scaled = model.centers, model.column_scales is not None
    centers = centers.astype(
        np.promote_types(centers.dtype, np.float64 if scaled else info.dtype), copy=False
    )
    if info.nonzeros is not None and not info.fixed_width and info.dims > centers.shape[1]:
        centers = np.pad(centers, ((0, 0), (0, info.dims - centers.shape[1])))
    return np.concatenate([centers, centers[:1].repeat(more, axis=0)]) if more else centers
