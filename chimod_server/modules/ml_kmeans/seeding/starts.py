"""The starts, by name. docs/algorithms.md describes each."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.seeding.greedy import FINISHED, MANY
from chimod_server.modules.ml_kmeans.lloyd.empty import without_empty
from chimod_server.modules.ml_kmeans.lloyd.loop import lloyd
from chimod_server.modules.ml_kmeans.lloyd.state import LloydOptions, LloydState
from chimod_server.modules.ml_kmeans.lloyd.statistics import cluster_statistics
from chimod_server.modules.ml_kmeans.lloyd.stopping import work_of
from chimod_server.modules.ml_kmeans.lloyd.variance import Variance
from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from chimod_server.modules.ml_kmeans.seeding.drawing import by_weight, is_unsquared
from chimod_server.modules.ml_kmeans.seeding.effort import auto_plan, tree_plan
from chimod_server.modules.ml_kmeans.seeding.passes import Farthest, FirstWeighted
from chimod_server.modules.ml_kmeans.seeding.plus_plus import STAGE, Draws, first_centre, plus_plus
from chimod_server.modules.ml_kmeans.seeding.refine import depth_for, mended
from chimod_server.modules.ml_kmeans.seeding.sample import is_faithful
from chimod_server.modules.ml_kmeans.seeding.search import search_memory, searched
from chimod_server.modules.ml_kmeans.seeding.smoothing import after_smoothing
from chimod_server.modules.ml_kmeans.seeding.ward import merged, merging_memory
from chimod_server.numerics.ranges import Ranges
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.resources import FixedBudget, Resources
from chimod_server.passes.rows import Forget, Rows
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps, silently
from clio_client.contract.blocks import Array
from clio_client.contract.results import Event

ROUNDS, PARALLEL_ITERS = 5, 10  # of k-means||: its draws, and the iterations on what it drew
MENDING_CYCLES, MENDING_WORK = 4, 1e7  # the most of refinement after `auto`; and their `work_of`, in all
SAMPLE_ROWS, SAMPLE_VALUES = 1024, 1 << 20  # of a hierarchical start, where k leaves the choice


def _first(rows: Rows, metric: Metric, k: int, seed: int) -> Steps[Array]:
    positions = np.arange(k) if rows.info.weights is None else (yield from rows.run(FirstWeighted(k)))
    return (yield from rows.fetch(positions))


def _random(rows: Rows, metric: Metric, k: int, seed: int) -> Steps[Array]:
    return (yield from rows.fetch((yield from by_weight(rows, k, seed)).positions))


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
            yield from silently(lloyd(few, LloydOptions(metric, PARALLEL_ITERS, Variance(1), tol=0), start))
        ).centroids


def _sample_size(info: RowsInfo, k: int) -> int:
    return min(info.rows, max(2 * k, min(32 * k, max(SAMPLE_ROWS, 4 * k), SAMPLE_VALUES // info.dims)))


def _hierarchical(rows: Rows, metric: Metric, k: int, seed: int) -> Steps[Array]:
    drawn = yield from by_weight(rows, _sample_size(rows.info, k), seed)
    assert drawn.weights is not None
    return (yield from merged(metric, rows.info, (yield from rows.fetch(drawn.positions)), drawn.weights, k))


def _auto(rows: Rows, metric: Metric, k: int, seed: int) -> Steps[Array]:
    found = yield from searched(rows, metric, k, seed, auto_plan(rows.info, k, is_unsquared(metric)))
    found = yield from after_smoothing(rows, metric, found)
    cycles = min(int(MENDING_WORK / work_of(rows.info, k)), MENDING_CYCLES)
    if len(found) < k or (is_faithful(rows.info, metric) and not metric.unit) or not cycles:
        return found
    return (yield from silently(mended(rows, metric, found, cycles, seed)))


def _tree(rows: Rows, metric: Metric, k: int, seed: int) -> Steps[Array]:
    return searched(rows, metric, k, seed, tree_plan(rows.info, k))


class Start(NamedTuple):
    choose: Callable[[Rows, Metric, int, int], Steps[Array]]  # may find fewer than k centroids
    random: bool = True
    holds: Callable[[RowsInfo, int], int] = lambda info, k: k  # the most centroids that a pass is given
    memory: Callable[[RowsInfo, int], int] = lambda info, k: 0  # bytes that it needs, where that is more
    on_cpu: bool = False  # it measures distances in a way that a card has no kernel for


STARTS = {
    "auto": Start(
        _auto,
        holds=lambda info, k: max(k + depth_for(k), MANY) if work_of(info, k) <= MENDING_WORK else k,
        memory=lambda info, k: search_memory(info, auto_plan(info, k)),
        on_cpu=True,
    ),
    "tree": Start(_tree, memory=lambda info, k: search_memory(info, tree_plan(info, k)), on_cpu=True),
    "first": Start(_first, random=False),
    "uniform": Start(_uniform, random=False),
    "random": Start(_random),
    "kmeans++": Start(plus_plus, holds=lambda info, k: max(k, MANY)),
    "kmeans||": Start(_parallel, holds=lambda info, k: min(info.rows, ROUNDS * (k + 8) + 1), on_cpu=True),
    "farthest": Start(_farthest, on_cpu=True),
    "hierarchical": Start(
        _hierarchical, memory=lambda info, k: merging_memory(info, _sample_size(info, k)), on_cpu=True
    ),
}


def first_centroids(rows: Rows, metric: Metric, init: str, k: int, seed: int) -> Steps[Array]:
    return (yield from _made_up(rows, metric, (yield from STARTS[init].choose(rows, metric, k, seed)), k))


def completed(rows: Rows, metric: Metric, given: Array, k: int, seed: int) -> Steps[Array]:
    """The `given` centroids, and then more by k-means++."""
    largest = rows.info.values.largest  # seeding can only measure points of the rows' own magnitude
    found = yield from plus_plus(rows, metric, k, seed, given.clip(-largest, largest))
    found[: len(given)] = given
    return (yield from _made_up(rows, metric, found, k, kept=len(given)))


def _made_up(rows: Rows, metric: Metric, found: Array, k: int, kept: int = 0) -> Steps[Array]:
    """k centroids from as many or fewer.

    A start may take rows for equal that exact distances tell apart, so the farthest rows are added. Where the
    rows have truly run out, copies of the first centroid make up the number. They can win no row.
    """
    if len(found) == k:
        return found
    padded = np.concatenate([found, np.repeat(found[:1], k - len(found), axis=0)])
    filled = yield from without_empty(rows, metric, "farthest", padded)
    return np.concatenate([found[:kept], filled[kept:]])
