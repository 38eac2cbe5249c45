"""The starts `auto` and `tree`: find clusters on a sample, and improve them by local search.

docs/algorithms.md describes the method. All its choices depend on the rows, k and the seed alone.
"""

import math
from contextlib import closing
from typing import NamedTuple

import numpy as np

from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from chimod_server.modules.ml_kmeans.seeding import effort as tuned
from chimod_server.modules.ml_kmeans.seeding.clusters import Clusters, without_gaps
from chimod_server.modules.ml_kmeans.seeding.drawing import Drawn, by_cost, enlarged, evenly, is_unsquared
from chimod_server.modules.ml_kmeans.seeding.effort import Effort, Plan
from chimod_server.modules.ml_kmeans.seeding.plus_plus import STAGE
from chimod_server.modules.ml_kmeans.seeding.sample import (
    Points,
    is_faithful,
    is_sketched,
    point_bytes,
    window_size,
)
from chimod_server.numerics.random import derived
from chimod_server.passes.rows import Rows
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array
from clio_client.contract.results import Event

# A level makes every split that gains over SPLIT_SHARE of the split 1 / SPLIT_RANK of the way down the list.
SPLIT_RANK, SPLIT_SHARE = 4, 0.25
SURE_SIZE = 8  # a cluster with this many rows of the coarse sample is all but sure to have some of the fine
STEEP_FALL = 4  # a stage that divides the sample's objective by this calls for another draw
MOST_ROUNDS = 64  # of swaps

# What a search holds at its peak: a round has half as many clusters again, and keeps the state before it.
ROW_BYTES, CLUSTER_BYTES = 96, 128
SURPLUS_BYTES = 56  # for each row of a sample: a draw holds others too, until costlier ones displace them
WINDOW_COPIES, CENTROID_COPIES, LIST_COPIES = 3, 8, 4
CELL_COPIES, PAIR_BYTES = 4, 32


def search_memory(info: RowsInfo, plan: Plan) -> int:
    """Bytes, beside the coarse stage's pass and the sample's points, which spill to a file if they must."""
    effort, size = plan.fine, point_bytes(info)
    count = max(effort.rows + sum(plan.additions), plan.coarse.rows if plan.coarse else 0)
    row = ROW_BYTES + (SURPLUS_BYTES if effort.rows < info.rows else 0)
    sample = count * row + WINDOW_COPIES * min(count, window_size(info)) * size
    cluster = CLUSTER_BYTES + CENTROID_COPIES * size + LIST_COPIES * 4 * min(effort.widest, effort.k)
    means = 2 * 8 * info.dims if is_sketched(info) else 0  # others take the room of the trials
    cells = min(effort.cells, count)
    return sample + effort.k * (cluster + means) + cells * (CELL_COPIES * size + PAIR_BYTES * cells)


class _Found(NamedTuple):
    """What one stage of the search found. Every centroid has some rows of the sample."""

    centroids: Array
    labels: Array  # of the sample's rows
    steep: bool  # whether the stage cut the sample's objective by `STEEP_FALL` or more


def searched(rows: Rows, metric: Metric, k: int, seed: int, plan: Plan) -> Steps[Array]:
    """Fewer than k centroids if the sample has no more distinct points."""
    first = plan.coarse or plan.fine
    drawn = yield from evenly(rows, first.rows, derived(seed, 0))
    found = yield from _stage(rows, metric, drawn, first, derived(seed, 1))
    if plan.coarse is None:
        return found.centroids

    guides, drawing_seed = found.centroids, derived(seed, 2)
    if plan.fine.rows < rows.info.rows or is_unsquared(metric):
        # A few far rows with a centroid of their own cost nothing, so the draw could miss them all.
        sizes = np.bincount(found.labels)
        guides = guides[sizes >= min(SURE_SIZE, int(sizes.max()))]
    drawn = yield from by_cost(rows, metric, guides, plan.fine.rows, drawing_seed)
    found = yield from _stage(rows, metric, drawn, plan.fine, derived(seed, 3))

    # After a steep fall in the objective, rows that were too cheap to be drawn may be the costliest of all.
    for number, count in enumerate(plan.additions):
        if not found.steep:
            break
        labelled = drawn._replace(labels=found.labels)
        larger = yield from enlarged(rows, metric, found.centroids, labelled, count, drawing_seed)
        if larger is None:
            break
        drawn = larger
        found = yield from _stage(rows, metric, drawn, plan.fine._replace(cells=0), derived(seed, 4 + number))
    return found.centroids


def _stage(rows: Rows, metric: Metric, drawn: Drawn, effort: Effort, seed: int) -> Steps[_Found]:
    with closing(Points(rows.info, drawn)) as points:
        yield from points.read(rows, metric)
        clusters = Clusters(points, rows.resources, seed)
        yield from clusters.begin(drawn.labels)
        yield from _Search(clusters, effort).run()
        labels, used = without_gaps(clusters.labels())
        faithful = is_faithful(rows.info, metric)
        means = clusters.centroids[used] if faithful else (yield from points.means(rows, labels))
    anywhere = np.ones(means.shape, rows.info.dtype)  # for a mean that is no centroid of the metric
    centroids = metric.valid(means, metric.valid(anywhere, anywhere))
    return _Found(centroids, labels, clusters.highest_cost > STEEP_FALL * clusters.cost)


class _Search:
    def __init__(self, clusters: Clusters, effort: Effort) -> None:
        self._clusters, self._effort = clusters, effort
        self._width = min(tuned.FIRST_WIDTH, effort.widest)
        self._settled = False  # whether the last sweep gained too little for another at any price

    def run(self) -> Steps[None]:
        clusters, effort = self._clusters, self._effort
        if effort.cells and effort.k > 1:
            yield from clusters.scatter(effort.cells)
            if len(clusters) > effort.k:
                yield from clusters.gather(effort.k, effort.cell_swaps)
        yield from self._grow()
        if len(clusters) < effort.k:
            yield from clusters.recentre()  # so that equal rows give back that very row
            return
        if effort.thorough:
            clusters.forget_neighbours()
        else:
            self._width = effort.widest  # there have been no sweeps to learn from
        yield from self._sweeps(effort.sweep_price, tuned.SETTLING_SWEEPS)
        if effort.k > 1 and effort.round_gain:
            yield from self._swap()
        if effort.thorough and not self._settled:
            yield from self._sweeps(tuned.LAST_PRICE, tuned.LAST_SWEEPS)

    def _grow(self) -> Steps[None]:
        """Level by level, split the clusters that gain most from it. So centroids go where the error is."""
        clusters, effort = self._clusters, self._effort
        sweeps = 2 if effort.thorough else 1  # the first also measures the rows, for the trials
        while len(clusters) < effort.k:
            yield from self._sweeps(tuned.LEVEL_PRICE, sweeps)
            trials = yield from clusters.try_splits()
            order = (-trials.gains).argsort(kind="stable")
            bar = trials.gains[order[len(order) // SPLIT_RANK]] * SPLIT_SHARE
            count = min(effort.k - len(clusters), np.count_nonzero(trials.gains > bar))
            if not count:
                break
            yield from clusters.split(order[:count], trials)
            sweeps = 1 if effort.thorough and len(clusters) > tuned.NARROWEST else 0
            yield Event(len(clusters), 0, stage=STAGE, total=effort.k)

    def _swap(self) -> Steps[None]:
        """Move centroids from where they are least missed to where they gain most.

        A round splits, sweeps, merges and sweeps again. If that raises the objective, it is undone.
        """
        clusters, effort = self._clusters, self._effort
        idle, depth = 0, max(2, int(tuned.DEPTH * effort.k))
        for _ in range(MOST_ROUNDS):
            trials = yield from clusters.try_splits(peel=True)
            order = (-trials.gains).argsort(kind="stable")[: effort.k // 2 + 1]
            gains, costs = trials.gains[order], np.sort((yield from clusters.merge_costs()))[: len(order)]
            sure, hopeful = gains > costs, (gains > effort.hopeful * costs)[:depth]
            count = max(np.count_nonzero(sure), np.count_nonzero(hopeful))
            promised = math.fsum((gains[sure] - costs[sure]).tolist())
            if not count or (not effort.thorough and promised <= effort.round_gain * clusters.cost):
                return
            before = clusters.saved()
            gain = yield from clusters.split(order[:count], trials)
            gain += yield from self._sweeps(effort.sweep_price, 1)
            gain -= yield from clusters.merge(effort.k)
            gain += yield from self._sweeps(effort.sweep_price, tuned.SETTLING_SWEEPS)
            if gain < 0:
                clusters.restore(before)
                depth = (depth + 1) // 2
            if gain <= effort.round_gain * clusters.cost:
                idle += 1
            if idle == effort.idle_rounds:
                return

    def _sweeps(self, price: float, most: int) -> Steps[float]:
        """Sweep while it is worth the price, as widely as the farthest candidates are. Returns the gain."""
        clusters, total = self._clusters, 0.0
        for _ in range(most):
            width = min(self._width, len(clusters))
            gain, outer_gain = yield from clusters.sweep(width)
            total += gain
            unit = self._effort.candidate * clusters.cost  # for each candidate, at a price of 1
            if outer_gain > price * unit * width and width == self._width:
                self._width = min(2 * width, self._effort.widest)
            elif outer_gain < price * unit * width / 4:
                self._width = max(self._width // 2, tuned.NARROWEST)
            self._settled = gain <= tuned.LAST_PRICE * unit * (width + tuned.SWEEP_OVERHEAD)
            if gain <= price * unit * (width + tuned.SWEEP_OVERHEAD):
                break
        return total
