"""Passes over the clusters that the last assignment made. They leave its totals as they are."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, NamedTuple

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.census.count import COST, MASS, REACH, ROW, count_in
from chimod_server.modules.ml_kmeans.kernels.measuring import cost_of
from chimod_server.modules.ml_kmeans.kernels.runs import weights_of
from chimod_server.modules.ml_kmeans.kernels.seeding.greedy import scale_for
from chimod_server.modules.ml_kmeans.metrics import Metric
from chimod_server.modules.ml_kmeans.tasks import assigned
from chimod_server.passes.rows import Rows
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

# Called with a block, the position of its first row, the worker, and its rows' labels and distances.
Visit = Callable[[Block, int, int, Array, Array], None]


class Clusters(NamedTuple):
    """Each array has an item a cluster. Costs and masses are whole numbers, in units of their own."""

    costs: Array  # the cluster's share of the objective
    masses: Array
    farthest: Array  # the position of its farthest row that has weight


def census(rows: Rows, metric: Metric, centroids: Array, peak: float = 0.0) -> Steps[Clusters]:
    """`peak` is at least any row's distance times its weight; without it, the costs are zero."""
    info = rows.info
    scales = scale_for(peak, info.rows), scale_for(info.weights.largest if info.weights else 1.0, info.rows)
    found = yield from rows.run(_Census(metric, centroids, scales))
    return Clusters(found[:, COST], found[:, MASS], found[:, ROW])


def ranked(values: Array) -> Array:
    """The clusters whose value is not zero, the greatest first."""
    return np.argsort(-values, kind="stable")[: np.count_nonzero(values)]


@dataclass(frozen=True, slots=True)
class _Census:
    metric: Metric
    centroids: Array
    scales: tuple[float, float]
    commutes: ClassVar[bool] = True

    def run(self, shard: Shard) -> Steps[Array]:
        found = np.zeros((shard.workers, len(self.centroids), 4), np.int64)

        def visit(block: Block, first: int, worker: int, labels: Array, distances: Array) -> None:
            count_in(labels, distances, weights_of(block), first, self.scales, found[worker])

        yield from _scan(shard, self.metric, self.centroids, visit)
        return reduce(self.merge, found)

    def merge(self, first: Array, second: Array) -> Array:
        tied = first[:, REACH] == second[:, REACH]
        wins = np.where(tied, first[:, ROW] < second[:, ROW], first[:, REACH] > second[:, REACH])
        both = np.where(wins[:, None], first, second)
        both[:, :REACH] = first[:, :REACH] + second[:, :REACH]
        return both


@dataclass(frozen=True, slots=True)
class Outliers:
    """The distances and positions of the rows farthest from their centroids, the farthest first.

    Rows without weight or distance are left out. Of equally far ones, which may be copies, the first counts.
    """

    metric: Metric
    centroids: Array
    count: int

    def run(self, shard: Shard) -> Steps[tuple[Array, Array]]:
        found = [(np.empty(0), np.empty(0, np.int64))] * shard.workers

        def visit(block: Block, first: int, worker: int, labels: Array, distances: Array) -> None:
            if block.weights is not None:
                distances *= block.weights > 0
            rows = np.flatnonzero((distances >= np.unique(distances)[-self.count :][0]) & (distances > 0))
            found[worker] = self.merge(found[worker], (distances[rows], first + rows))

        yield from _scan(shard, self.metric, self.centroids, visit)
        return reduce(self.merge, found)

    def merge(self, first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        distances, positions = (np.concatenate(both) for both in zip(first, second, strict=True))
        order = np.lexsort((positions, -distances))
        order = order[np.diff(distances[order], prepend=-1) != 0][: self.count]
        return distances[order], positions[order]


@dataclass(frozen=True, slots=True)
class Cost:
    """The objective, in the units of a `Measure`."""

    metric: Metric
    centroids: Array

    def run(self, shard: Shard) -> Steps[int]:
        units: list[int] = []

        def visit(block: Block, first: int, worker: int, labels: Array, distances: Array) -> None:
            units.append(cost_of(block, distances))

        yield from _scan(shard, self.metric, self.centroids, visit)
        return sum(units)

    def merge(self, first: int, second: int) -> int:
        return first + second


def _scan(shard: Shard, metric: Metric, centroids: Array, visit: Visit) -> Steps[None]:
    assigner = (yield from assigned(shard, metric, centroids)) if len(centroids) > 1 else None
    ruler = metric.ruler(centroids, shard.whole)

    def measure(block: Block, start: int, worker: int) -> None:
        labels = assigner.labels(start, start + len(block)) if assigner else np.zeros(len(block), np.int32)
        visit(block, shard.first_row + start, worker, labels, ruler.own(block, labels))

    yield from shard.scan(measure, 3e-9 + ruler.row_seconds)
