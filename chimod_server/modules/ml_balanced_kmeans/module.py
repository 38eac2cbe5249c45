"""The `ml_balanced_kmeans` module: from params to a result."""

from collections.abc import Mapping

import numpy as np

from chimod_server.module import FitContext
from chimod_server.modules.ml_balanced_kmeans.auction import auction_bytes
from chimod_server.modules.ml_balanced_kmeans.costs import EvaluateLabels
from chimod_server.modules.ml_balanced_kmeans.lists import chunk_bytes, width_for
from chimod_server.modules.ml_balanced_kmeans.loop import Options, State, balanced
from chimod_server.modules.ml_balanced_kmeans.starts import from_centroids, from_seed, sample_size
from chimod_server.modules.ml_kmeans import (
    CentroidModule,
    KMeansModule,
    Metric,
    limits,
    metric_for,
    narrowed,
    ranker_bytes,
)
from chimod_server.numerics.csr_view import row_size
from chimod_server.numerics.label_sums import label_sums_bytes
from chimod_server.numerics.random import derived
from chimod_server.numerics.superaccumulator import rounded
from chimod_server.passes.checkpoints import as_arrays, restored
from chimod_server.passes.rows import Rows
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps, also_saving
from clio_client.contract.balanced import BalancedParams
from clio_client.contract.blocks import Array
from clio_client.contract.params import KMeansParams
from clio_client.contract.results import KMeansResult
from clio_client.errors import LimitError

MOST_ROWS = 2**31 - 1  # the heaps link rows by int32
LABELS_ROW_BYTES = 21  # the labels of the start, the round, the iteration, a checkpoint and the best run
SAMPLE_VALUE_BYTES = 16

# The work of a run is its rows x (k + AUCTION_CENTROIDS) x (dims + PAIR_COLUMNS).
AUCTION_CENTROIDS, PAIR_COLUMNS = 32, 64
RUNS_WORK, MOST_RUNS = 1.5e9, 10  # by default, as many runs as this work allows
AGREEING_RUNS = 4  # but no more once so many have reached the least objective, to within TRIAL_GAIN
# For `Options.least_gain`: in runs that compete, and in the one that goes on to the end.
TRIAL_GAIN = 2e-3
LEAST_GAIN, MOST_GAIN, GAIN_PER_WORK = 1e-6, 5e-4, 1e-12


class BalancedModule(CentroidModule[BalancedParams]):
    params = BalancedParams

    def admit(self, info: RowsInfo, params: BalancedParams) -> int:
        k, given = params.k, params.init_centroids
        starting = KMeansModule().admit(info, KMeansParams(k, init_centroids=given, metric=params.metric))
        params.sizes(info.rows)
        if info.rows > MOST_ROWS:
            raise LimitError(f"there are {info.rows:,} rows; balanced k-means takes {MOST_ROWS:,}")
        used = narrowed(info, given)
        sample = int(sample_size(info, k) * row_size(info) * SAMPLE_VALUE_BYTES)
        held = auction_bytes(info.rows, width_for(info, k), k) + info.rows * LABELS_ROW_BYTES
        lists = chunk_bytes(info, k) + ranker_bytes(k, used.dims + 1, info.dtype.itemsize)
        return (
            lists
            + max(starting + sample, held + limits.least_memory(used, k))
            + 3 * label_sums_bytes(used, k)
        )

    def fit(self, rows: Rows, params: BalancedParams, context: FitContext) -> Steps[KMeansResult]:
        metric = metric_for(params.metric)
        ready = yield from limits.prepared(rows, metric, params.init_centroids)
        end = yield from _fitted(ready.rows, metric, params, ready.centroids, context.resume)
        units, distances = yield from ready.rows.run(
            EvaluateLabels(metric, end.centroids, end.labels, context.labels)
        )
        return KMeansResult(
            centers=ready.restore(end.centroids),
            counts=np.bincount(end.labels, minlength=params.k),
            objective=metric.objective(units),
            iterations=end.iteration,
            stop_reason="converged" if end.converged else "iters",
            seed=params.seed,
            metric=params.metric,
            module=params.module,
            labels=end.labels if context.labels else None,
            distances=metric.reported(distances) if context.labels else None,
        )


def _fitted(
    rows: Rows, metric: Metric, params: BalancedParams, given: Array | None, saved: Mapping[str, Array]
) -> Steps[State]:
    """`saved` is the last checkpoint, or empty."""
    work = rows.info.rows * (params.k + AUCTION_CENTROIDS) * (row_size(rows.info) + PAIR_COLUMNS)
    least_gain = min(max(work * GAIN_PER_WORK, LEAST_GAIN), MOST_GAIN)
    options = Options(metric, params.sizes(rows.info.rows), params.iters, least_gain)
    runs = params.n_init or min(MOST_RUNS, int(RUNS_WORK / work))
    if saved and "objectives" not in saved:
        start = restored(State, saved)
    elif given is not None:
        start = yield from from_centroids(rows, metric, given)
    elif runs > 1:
        start = yield from _best_trial(rows, options._replace(least_gain=TRIAL_GAIN), params, runs, saved)
    else:
        start = yield from from_seed(rows, options, params.k, "auto", derived(params.seed, 0))
    return (yield from balanced(rows, options, start))


def _best_trial(
    rows: Rows, options: Options, params: BalancedParams, runs: int, saved: Mapping[str, Array]
) -> Steps[State]:
    objectives = saved.get("objectives", np.empty(0))
    best, first = (restored(State, saved, "best ") if len(objectives) else None), len(objectives)
    for number in range(first, runs):
        if saved and number == first:
            start = restored(State, saved)
        else:  # "auto" would come to much the same place again
            init = "kmeans++" if number else "auto"
            start = yield from from_seed(rows, options, params.k, init, derived(params.seed, number))
        so_far = {"objectives": objectives, **(as_arrays(best, "best ") if best else {})}
        end = yield from also_saving(balanced(rows, options, start, polished=False), so_far)
        units, _ = yield from rows.run(EvaluateLabels(options.metric, end.centroids, end.labels, keep=False))
        objectives = np.append(objectives, rounded(units))
        if objectives.argmin() == number:
            best = end
        agreeing = np.count_nonzero(objectives <= (1 + TRIAL_GAIN) * objectives.min())
        if params.n_init is None and agreeing >= AGREEING_RUNS:
            break
    assert best is not None
    return best._replace(converged=False)
