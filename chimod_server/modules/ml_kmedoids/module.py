"""The `ml_kmedoids` module: from params to a result."""

from contextlib import closing

import numpy as np

from chimod_server.module import FitContext, Module, PreparedModel
from chimod_server.modules.ml_kmeans import (
    KMeansModule,
    limits,
    measuring_type,
    metric_bytes,
    metric_for,
    narrowed,
)
from chimod_server.modules.ml_kmedoids import matrix
from chimod_server.modules.ml_kmedoids.points import FETCH_BYTES, Points
from chimod_server.modules.ml_kmedoids.scoring import ByColumns, ByMetric, Labelling, Score, polished
from chimod_server.modules.ml_kmedoids.search import Run, Space, best_run, least_memory
from chimod_server.numerics.sampling import Sample
from chimod_server.numerics.superaccumulator import ACCUMULATOR_DIGITS
from chimod_server.passes.rows import Rows
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array
from clio_client.contract.kmedoids import METRICS, PRECOMPUTED, KMedoidsParams, KMedoidsResult
from clio_client.contract.results import Model, Prediction
from clio_client.errors import ParamsError

SAMPLE_ROWS, SAMPLE_VALUES = 1 << 15, 1 << 23  # the most that the default sample has, unless k is large
NARROW = 8  # columns; such rows have more local minima, and cheaper sweeps
WIDE_STARTS, NARROW_STARTS, MATRIX_STARTS = 2, 3, 4  # by default


class KMedoidsModule(Module[KMedoidsParams]):
    params = KMedoidsParams

    def admit(self, info: RowsInfo, params: KMedoidsParams) -> int:
        k = params.k
        limits.check_size(info, k)
        limits.check_terms(info)
        limits.check_accumulated(info)
        limits.check_positions(info, params.init_rows)
        scoring = 4 * k * 8 * ACCUMULATOR_DIGITS + (2 << 20)
        if params.metric == PRECOMPUTED:
            matrix.check_form(info, info.rows)
            return least_memory(info.rows, 3 * k, info.dtype.itemsize) + scoring
        used, size = narrowed(info, None), measuring_type(info).itemsize
        held = _sample_size(used, params) + k
        points = (held + 64) * used.dims * size
        search = points + 2 * min(points, FETCH_BYTES) + least_memory(held, k, size)
        labelling = limits.least_memory(used, k) + metric_bytes(metric_for(params.metric), info, k, None)
        return search + scoring + labelling

    def fit(self, rows: Rows, params: KMedoidsParams, context: FitContext) -> Steps[KMedoidsResult]:
        seed = 0 if params.init_rows is not None and params.seed is None else context.seed
        labelling: Labelling
        if params.metric == PRECOMPUTED:
            yield from matrix.check_diagonal(rows)
            yield from matrix.check_rows(rows, rows.info.rows)
            *drawn, _ = yield from _candidates(rows, params, rows.info.rows, seed)
            with closing(matrix.Matrix(rows, *drawn)) as columns:
                run, positions = yield from _search(columns, params, context, MATRIX_STARTS)
            scored, labelling, sample_rows = rows, ByColumns(positions), None
        else:
            metric = metric_for(params.metric, "mean")
            scored = (yield from limits.prepared(rows, metric, None)).rows
            *drawn, sampled = yield from _candidates(scored, params, _sample_size(scored.info, params), seed)
            points = Points(scored, params.metric, *drawn)
            starts = NARROW_STARTS if rows.info.dims <= NARROW else WIDE_STARTS
            run, positions = yield from _search(points, params, context, starts)
            yield from points.end()
            sample_rows = len(points.positions) if sampled else None
            if sampled:
                positions = yield from polished(scored, metric, positions)
            medoids = yield from scored.fetch(positions)
            labelling = ByMetric(metric, medoids, metric, medoids)
        scores = yield from scored.run(Score(labelling, params.k, context.labels))
        return KMedoidsResult(
            medoids=positions,
            sample_rows=sample_rows,
            centers=(yield from rows.fetch(positions)),
            counts=scores.counts,
            objective=scores.objective,
            iterations=run.sweeps,
            stop_reason="iters" if run.swaps else "tol",
            seed=seed,
            metric=params.metric,
            labels=scores.labels if context.labels else None,
            distances=scores.distances if context.labels else None,
            warnings=_warnings(rows.info, params, scores.counts, sample_rows),
        )

    def admit_model(self, model: Model) -> int:
        if model.metric not in METRICS:
            raise ParamsError(f"the model's metric is {model.metric!r:.80}, not one of {', '.join(METRICS)}")
        if model.metric == PRECOMPUTED:
            return model.centers.nbytes + len(model.centers) * 32 * ACCUMULATOR_DIGITS + (8 << 20)
        return KMeansModule().admit_model(model)

    def predict(self, rows: Rows, model: Model) -> Steps[Prediction]:
        if model.metric != PRECOMPUTED:
            return (yield from KMeansModule().predict(rows, model))
        yield from matrix.check_rows(rows, model.centers.shape[1])
        scores = yield from rows.run(Score(ByColumns(model.centers.argmax(axis=1)), len(model.centers), True))
        return Prediction(scores.labels, scores.distances)

    def nearest(self, rows: Rows, model: Model, top: int) -> Steps[Prediction]:
        if model.metric != PRECOMPUTED:
            return (yield from KMeansModule().nearest(rows, model, top))
        yield from matrix.check_rows(rows, model.centers.shape[1])
        return (yield from rows.run(matrix.NearestColumns(model.centers.argmax(axis=1), top)))

    def prepare(self, model: Model) -> PreparedModel | None:
        return None if model.metric == PRECOMPUTED else KMeansModule().prepare(model)


def _sample_size(info: RowsInfo, params: KMedoidsParams) -> int:
    """It follows from the rows and the params alone, never from the memory that is free."""
    default = max(min(SAMPLE_ROWS, SAMPLE_VALUES // max(info.dims, params.k // 4)), 40 + 4 * params.k)
    return min(info.rows, params.sample_rows or default)


def _candidates(
    rows: Rows, params: KMedoidsParams, count: int, seed: int
) -> Steps[tuple[Array, Array, bool]]:
    """Positions in random order after `init_rows`, the weight that each stands for, and if any were left."""
    times, places, weights = (yield from rows.run(Sample(seed, min(count + 1, rows.info.rows)))).T
    if sampled := bool(len(times) > count and weights[-1] > 0):
        weights = np.maximum(weights, 1 / times[-1])[:count]
    # A row that weighs nothing is a candidate only if the others are fewer than k.
    kept = max(params.k, np.count_nonzero(weights))
    positions, weights = places[:kept].astype(np.int64), weights[:kept].copy()
    if (given := params.init_rows) is not None:
        weight_of = dict.fromkeys(given.tolist(), 0.0) | dict(zip(positions.tolist(), weights, strict=True))
        positions, weights = np.array(list(weight_of)), np.array(list(weight_of.values()))
    return positions, weights, sampled


def _search(
    space: Space, params: KMedoidsParams, context: FitContext, usual_starts: int
) -> Steps[tuple[Run, Array]]:
    starts = params.n_init or (usual_starts if params.init_rows is None else 1)
    run = yield from best_run(space, params.k, starts, params.iters, context.resume)
    return run, space.positions[run.medoids]


def _warnings(
    info: RowsInfo, params: KMedoidsParams, counts: Array, sample_rows: int | None
) -> tuple[str, ...]:
    found = []
    if (clusters := np.count_nonzero(counts)) < params.k:
        found.append(f"only {clusters} of k={params.k} clusters have rows: some medoids are at distance 0")
    if sample_rows and params.sample_rows is None:
        found.append(
            f"medoids were searched for on a sample of {sample_rows:,} rows, then improved and scored "
            f"on all {info.rows:,}; sample_rows sets its size"
        )
    return tuple(found)
