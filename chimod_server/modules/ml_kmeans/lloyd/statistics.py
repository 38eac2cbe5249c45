"""Passes over the clusters that the last assignment made. They leave its sums as they are."""

from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, NamedTuple

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.assigner import (
    Assigner,
    CardAssigner,
    ClusterSums,
    VisitMeasured,
)
from chimod_server.modules.ml_kmeans.kernels.seeding.greedy import scale_for
from chimod_server.modules.ml_kmeans.kernels.statistics import COST, MASS, RADIUS, ROW, count_in
from chimod_server.modules.ml_kmeans.kernels.tasks import Assign, assigned
from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from chimod_server.numerics.csr_view import weights_of
from chimod_server.numerics.limbs import limbs_for
from chimod_server.numerics.quotients import quotients
from chimod_server.numerics.superaccumulator import exact_total
from chimod_server.passes.rows import Rows
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

VISIT_SECONDS = 3e-9  # for each row, beside its distance


class ClusterStatistics(NamedTuple):
    """Each array has an item a cluster. Costs and masses are whole numbers, in units of their own."""

    costs: Array  # the cluster's share of the objective
    masses: Array
    farthest: Array  # the position of its farthest row that has weight


def cluster_statistics(
    rows: Rows, metric: Metric, centroids: Array, peak: float = 0.0
) -> Steps[ClusterStatistics]:
    """`peak` is at least any row's distance times its weight; without it, the costs are zero."""
    info = rows.info
    scales = scale_for(peak, info.rows), scale_for(info.weights.largest if info.weights else 1.0, info.rows)
    found = yield from rows.run(_Statistics(metric, centroids, scales))
    return ClusterStatistics(found[:, COST], found[:, MASS], found[:, ROW])


def masses_of(info: RowsInfo, sums: ClusterSums) -> Array:
    """Each cluster's weight, as float64. Sums that are for medians have none, so there a row weighs 1."""
    if sums.mass is None:
        return sums.counts.astype(np.float64)
    k = len(sums.counts)
    return quotients(sums.mass, limbs_for(info)[1], np.ones(k), np.zeros((k, 1)))[:, 0]


def model_arrays(rows: Rows, metric: Metric, centroids: Array) -> Steps[dict[str, Array]]:
    """What a model needs, beside its counts, to be updated with more rows."""
    if rows.info.weights is None or metric.center != "mean":
        return {}
    return {"masses": masses_of(rows.info, (yield from rows.run(Assign(metric, centroids, None))))}


def farthest_rows(distances: Array, count: int) -> Array:
    """The first row at each of the `count` greatest distances that are not zero, the farthest first."""
    far = np.flatnonzero((distances >= np.unique(distances)[-count:][0]) & (distances > 0))
    rows: Array = far[np.unique(distances[far], return_index=True)[1][::-1]]
    return rows


def ranked(values: Array) -> Array:
    """The clusters whose value is not zero, the greatest first."""
    return np.argsort(-values, kind="stable")[: np.count_nonzero(values)]


@dataclass(frozen=True, slots=True)
class _Statistics:
    metric: Metric
    centroids: Array
    scales: tuple[float, float]
    commutes: ClassVar[bool] = True

    def run(self, shard: Shard) -> Steps[Array]:
        found = np.zeros((shard.threads, len(self.centroids), 4), np.int64)

        def visit(first: int, thread: int, weights: Array, labels: Array, distances: Array) -> None:
            count_in(labels, distances, weights, first, self.scales, found[thread])

        yield from _scan(shard, self.metric, self.centroids, visit)
        return reduce(self.merge, found)

    def merge(self, first: Array, second: Array) -> Array:
        tied = first[:, RADIUS] == second[:, RADIUS]
        wins = np.where(tied, first[:, ROW] < second[:, ROW], first[:, RADIUS] > second[:, RADIUS])
        both = np.where(wins[:, None], first, second)
        both[:, :RADIUS] = first[:, :RADIUS] + second[:, :RADIUS]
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
        found = [(np.empty(0), np.empty(0, np.int64))] * shard.threads

        def visit(first: int, thread: int, weights: Array, labels: Array, distances: Array) -> None:
            if len(weights):
                distances *= weights > 0
            rows = farthest_rows(distances, self.count)
            found[thread] = self.merge(found[thread], (distances[rows], first + rows))

        yield from _scan(shard, self.metric, self.centroids, visit)
        return reduce(self.merge, found)

    def merge(self, first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        distances, positions = (np.concatenate(both) for both in zip(first, second, strict=True))
        order = np.lexsort((positions, -distances))
        order = order[np.diff(distances[order], prepend=-1) != 0][: self.count]
        return distances[order], positions[order]


@dataclass(frozen=True, slots=True)
class Cost:
    """The objective, in the units of an `Evaluation`."""

    metric: Metric
    centroids: Array

    def run(self, shard: Shard) -> Steps[int]:
        units: list[int] = []

        def visit(first: int, thread: int, weights: Array, labels: Array, distances: Array) -> None:
            units.append(exact_total(distances, weights))

        yield from _scan(shard, self.metric, self.centroids, visit)
        return sum(units)

    def merge(self, first: int, second: int) -> int:
        return first + second


def _scan(shard: Shard, metric: Metric, centroids: Array, visit: VisitMeasured) -> Steps[None]:
    assigner = (yield from assigned(shard, metric, centroids)) if len(centroids) > 1 else None
    if isinstance(assigner, CardAssigner):
        return (yield from assigner.visit_measured(centroids, visit))
    yield from scan_assigned(shard, metric, centroids, assigner, visit)


def scan_assigned(
    shard: Shard, metric: Metric, centroids: Array, assigner: Assigner | None, visit: VisitMeasured
) -> Steps[None]:
    """Measure and visit every row. The `assigner` has the labels of these centroids; one needs none."""
    exact = metric.exact_distances(centroids, shard.whole)

    def measure(block: Block, start: int, thread: int) -> None:
        labels = assigner.labels(start, start + len(block)) if assigner else np.zeros(len(block), np.int32)
        visit(shard.first_row + start, thread, weights_of(block), labels, exact.own(block, labels))

    yield from shard.scan(measure, VISIT_SECONDS + exact.row_seconds)
