"""Where a run begins. Moving centroids a long way is slow under bounds, so a sample does that part."""

from contextlib import closing
from functools import partial

import numpy as np

from chimod_server.modules.ml_balanced_kmeans.loop import Options, State, balanced
from chimod_server.modules.ml_kmeans import ASSIGNER, Metric, first_centroids
from chimod_server.numerics.random import draw_targets
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.rows import Forget, Rows, once
from chimod_server.passes.sequential import take
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps, silently
from clio_client.contract.blocks import Array, Block

SAMPLE_ROWS_A_CLUSTER, LEAST_SAMPLE = 32, 2048
LEAST_WEIGHTED_A_CLUSTER = 4  # a sample with fewer rows that have weight is of no use
SIZE_MARGIN = 0.1  # in a sample's sizes, or its chance imbalances would drag the centroids about
SAMPLE_GAIN = 1e-3  # as `Options.least_gain`
UNIT_ROWS = 64  # that the unit of cost is judged by


def sample_size(info: RowsInfo, k: int) -> int:
    """0 if a sample would save too little."""
    size = max(SAMPLE_ROWS_A_CLUSTER * k, LEAST_SAMPLE)
    return size if 3 * size <= info.rows else 0


def from_centroids(rows: Rows, metric: Metric, centroids: Array) -> Steps[State]:
    info, k = rows.info, len(centroids)
    labels, positions = _round_robin(info.rows, k), np.arange(0, info.rows, 1 + info.rows // UNIT_ROWS)
    some = yield from take(rows, positions)
    distances = metric.exact_distances(centroids, info).own(some, labels[positions])
    costs = distances if some.weights is None else distances * some.weights
    if len(costs := np.sort(costs[costs > 0])):
        unit = float(costs[len(costs) // 2])
    else:
        unit = info.values.largest * info.values.largest * (info.weights.largest if info.weights else 1.0)
    return State(centroids, labels, np.zeros(k + 1), unit if 0 < unit < np.inf else 1.0)


def from_seed(rows: Rows, options: Options, k: int, init: str, seed: int) -> Steps[State]:
    count, positions = rows.info.rows, np.empty(sample_size(rows.info, k), np.int64)
    if len(positions):
        draw_targets(seed, count, positions)
        sample = yield from take(rows, np.unique(positions))
        if sample.weights is None or np.count_nonzero(sample.weights) >= LEAST_WEIGHTED_A_CLUSTER * k:
            share, (least, most) = len(sample) / count, options.sizes
            sizes = (
                int(least * share * (1 - SIZE_MARGIN)),
                min(len(sample), 1 + int(most * share * (1 + SIZE_MARGIN))),
            )
            sample_options = Options(options.metric, sizes, None, SAMPLE_GAIN)
            end = yield from once(rows, partial(_on_sample, sample, sample_options, k, init, seed))
            # Its prices are left behind: they answer its own chance imbalances.
            return State(end.centroids, _round_robin(count, k), np.zeros(k + 1), end.unit)
    return (yield from _seeded(rows, options.metric, k, init, seed))


def _round_robin(rows: int, k: int) -> Array:
    """Poor labels, but they meet any sizes that can be met."""
    return np.arange(rows, dtype=np.int32) % np.int32(k)


def _seeded(rows: Rows, metric: Metric, k: int, init: str, seed: int) -> Steps[State]:
    centroids = yield from first_centroids(rows, metric, init, k, seed)
    yield from rows.run(Forget(ASSIGNER))
    return (yield from from_centroids(rows, metric, centroids))


def _on_sample(sample: Block, options: Options, k: int, init: str, seed: int, shard: Shard) -> Steps[State]:
    with closing(Shard(ArraySource(sample.values, sample.weights, shard.resources), shard.resources)) as rows:
        start = yield from _seeded(rows, options.metric, k, init, seed)
        return (yield from silently(balanced(rows, options, start, polished=False)))
