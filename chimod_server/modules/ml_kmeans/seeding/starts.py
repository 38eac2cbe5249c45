"""The starts, by name. docs/algorithms.md describes each."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.seeding.greedy import FINISHED, MANY
from chimod_server.modules.ml_kmeans.lloyd.loop import lloyd
from chimod_server.modules.ml_kmeans.lloyd.state import LloydOptions, LloydState
from chimod_server.modules.ml_kmeans.lloyd.statistics import cluster_statistics
from chimod_server.modules.ml_kmeans.lloyd.variance import Variance
from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from chimod_server.modules.ml_kmeans.seeding.auto import auto
from chimod_server.modules.ml_kmeans.seeding.passes import Farthest, FirstWeighted
from chimod_server.modules.ml_kmeans.seeding.plus_plus import STAGE, Draws, first_centre, plus_plus
from chimod_server.modules.ml_kmeans.seeding.refine import depth_for
from chimod_server.modules.ml_kmeans.seeding.ward import merged
from chimod_server.numerics.ranges import Ranges
from chimod_server.numerics.sampling import Sample
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.resources import FixedBudget, Resources
from chimod_server.passes.rows import Forget, Rows
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps, silently
from clio_client.contract.blocks import Array
from clio_client.contract.results import Event

ROUNDS = 5  # of k-means||
SAMPLE_ROWS, SAMPLE_VALUES = 1024, 1 << 20  # of a hierarchical start, where k leaves the choice


def _first(rows: Rows, metric: Metric, k: int, seed: int) -> Steps[Array]:
    positions = np.arange(k) if rows.info.weights is None else (yield from rows.run(FirstWeighted(k)))
    return (yield from rows.fetch(positions))


def _random(rows: Rows, metric: Metric, k: int, seed: int) -> Steps[Array]:
    return (yield from _sample(rows, k, seed))[0]


def _sample(rows: Rows, count: int, seed: int) -> Steps[tuple[Array, Array]]:
    """Rows that have weight, and the weight that each stands for."""
    times, positions, weights = (yield from rows.run(Sample(seed, count))).T
    masses = weights if count == rows.info.rows else np.maximum(weights, 1 / times[-1])
    return (yield from rows.fetch(positions[weights > 0].astype(np.int64))), masses[weights > 0]


def _uniform(rows: Rows, metric: Metric, k: int, seed: int) -> Steps[Array]:
    low, high = yield from rows.run(Ranges())
    points = np.linspace(low, high, k)
    return metric.valid(points, np.repeat((yield from _first(rows, metric, 1, seed)), k, axis=0))


def _farthest(rows: Rows, metric: Metric, k: int, seed: int) -> Steps[Array]:
    centres, count = np.empty((k, rows.info.dims), rows.info.dtype), 1
    centres[:1] = yield from first_centre(rows, seed)
    while count < k:
        distance, minus_position = yield from rows.run(Farthest(metric, (STAGE, seed), centres[:count]))
        if not distance:
            break
        centres[count : count + 1] = yield from rows.fetch(np.array([-minus_position]))
        count += 1
        yield Event(count, 0, stage=STAGE, total=k)
    yield from rows.run(Forget((STAGE, seed)))
    return centres[:count]


def _parallel(rows: Rows, metric: Metric, k: int, seed: int) -> Steps[Array]:
    """k-means||: draw many rows in each of a few passes, then cluster those."""
    points, draws, rounds = (yield from first_centre(rows, seed)), Draws(rows, metric, seed), 0
    while rounds < ROUNDS or len(points) < k:
        _, wanted = yield from draws.trial(points, points[:0])
        if wanted == FINISHED:
            break
        if wanted:
            drawn = yield from rows.fetch(np.unique((yield from draws.positions(k + 8))))
            _, distinct = np.unique(drawn.view(f"V{drawn[0].nbytes}"), return_index=True)
            points, rounds = np.concatenate([points, drawn[np.sort(distinct)]]), rounds + 1
            yield Event(min(rounds, ROUNDS), 0, stage=STAGE, total=ROUNDS)
    yield from draws.end()
    if len(points) <= k:
        return points
    masses = (yield from cluster_statistics(rows, metric, points)).masses
    resources = Resources(FixedBudget(points.nbytes + 64 * len(points)), threads=1, deadline=0.0)
    with closing(Shard(ArraySource(points, masses / masses.max(), resources), resources)) as few:
        start = LloydState((yield from plus_plus(few, metric, k, seed)))
        return (
            yield from silently(lloyd(few, LloydOptions(metric, 10, Variance(1), tol=0), start))
        ).centroids


def _sample_size(info: RowsInfo, k: int) -> int:
    return min(info.rows, max(2 * k, min(32 * k, max(SAMPLE_ROWS, 4 * k), SAMPLE_VALUES // info.dims)))


def _hierarchical(rows: Rows, metric: Metric, k: int, seed: int) -> Steps[Array]:
    points, masses = yield from _sample(rows, _sample_size(rows.info, k), seed)
    return (yield from merged(metric, rows.info, points, masses, k))


class Start(NamedTuple):
    choose: Callable[[Rows, Metric, int, int], Steps[Array]]  # may find fewer than k centroids
    random: bool
    holds: Callable[[RowsInfo, int], int] = lambda info, k: k  # its memory, counted in centroids
    on_cpu: bool = False  # it measures distances in a way that a card has no kernel for


STARTS = {
    "auto": Start(auto, True, lambda info, k: max(k + depth_for(k), MANY)),
    "first": Start(_first, False),
    "uniform": Start(_uniform, False),
    "random": Start(_random, True),
    "kmeans++": Start(plus_plus, True, lambda info, k: max(k, MANY)),
    "kmeans||": Start(_parallel, True, lambda info, k: min(info.rows, ROUNDS * (k + 8) + 1), on_cpu=True),
    "farthest": Start(_farthest, True, on_cpu=True),
    "hierarchical": Start(
        _hierarchical, True, lambda info, k: max(k, _sample_size(info, k) // 3), on_cpu=True
    ),
}


def first_centroids(rows: Rows, metric: Metric, init: str, k: int, seed: int) -> Steps[Array]:
    """Where the rows run out, copies of the first centroid make up the number. They can win no row."""
    found = yield from STARTS[init].choose(rows, metric, k, seed)
    return found if len(found) == k else np.concatenate([found, np.repeat(found[:1], k - len(found), axis=0)])
