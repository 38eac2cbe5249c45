"""Passes over all the rows: what some medoids cost, and which rows would do better."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, Protocol

import numpy as np

from chimod_server.modules.ml_kmeans import Assign, Metric, assigned, metric_for, updated_centroids
from chimod_server.modules.ml_kmedoids.kernels.costs import add_rows
from chimod_server.numerics.csr_view import weights_of
from chimod_server.numerics.superaccumulator import ACCUMULATOR_DIGITS, accumulated_units, rounded
from chimod_server.passes.rows import Rows
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block
from clio_client.contract.results import Event

POLISH_ROUNDS, POLISH_GAIN = 10, 1e-4
ARGMIN_SECONDS, VALUE_SECONDS = 5e-8, 5e-9  # NumPy's costs for a row, and for a value that is picked

# Given a block and the shard's row at which it starts, returns its rows' labels and distances.
Labeller = Callable[[Block, int], tuple[Array, Array]]


class Labelling(Protocol):
    def labeller(self, shard: Shard) -> Steps[tuple[Labeller, float]]:
        """Also returns the seconds that a row takes."""


@dataclass(frozen=True, slots=True)
class ByColumns:
    """The rows of a precomputed matrix."""

    medoids: Array

    def labeller(self, shard: Shard) -> Steps[tuple[Labeller, float]]:
        def label(block: Block, _: int) -> tuple[Array, Array]:
            distances = np.maximum(block.array[:, self.medoids], 0)
            return distances.argmin(axis=1).astype(np.int32), distances.min(axis=1).astype(np.float64)

        yield from ()
        return label, ARGMIN_SECONDS + VALUE_SECONDS * len(self.medoids)


@dataclass(frozen=True, slots=True)
class ByMetric:
    """Rows go with the nearest of `medoids`, and are measured by `target_metric` to that cluster's target."""

    metric: Metric
    medoids: Array
    target_metric: Metric
    targets: Array

    def labeller(self, shard: Shard) -> Steps[tuple[Labeller, float]]:
        assigner = yield from assigned(shard, self.metric, self.medoids)
        exact = self.target_metric.exact_distances(self.targets, shard.whole)

        def label(block: Block, start: int) -> tuple[Array, Array]:
            labels = assigner.labels(start, start + len(block))
            return labels, self.target_metric.reported(exact.own(block, labels))

        return label, VALUE_SECONDS + exact.row_seconds


class Scores(NamedTuple):
    accumulators: Array  # (k, digits): each cluster's exact sum of distances times weights
    counts: Array  # (k,) int64
    closest: Array  # (k, 2): the distance and position of each cluster's closest row; inf if it has none
    labels: Array  # these two are empty unless they were asked for
    distances: Array

    @property
    def objective(self) -> float:
        return rounded(accumulated_units(self.accumulators.sum(axis=0)))

    def costs(self) -> Array:
        return np.array([rounded(accumulated_units(accumulator)) for accumulator in self.accumulators])


@dataclass(frozen=True, slots=True)
class Score:
    labelling: Labelling
    k: int
    labels: bool = False

    def run(self, shard: Shard) -> Steps[Scores]:
        label, row_seconds = yield from self.labelling.labeller(shard)
        parts: dict[int, Scores] = {}
        kept = shard.info.rows if self.labels else 0
        all_labels, all_distances = np.empty(kept, np.int32), np.empty(kept)

        def visit(block: Block, start: int, thread: int) -> None:
            part = parts[thread] = parts.get(thread) or self._nothing()
            labels, distances = label(block, start)
            add_rows(
                labels, distances, weights_of(block), shard.first_row + start, part.accumulators, part.closest
            )
            part.counts[:] += np.bincount(labels, minlength=self.k)
            if self.labels:
                all_labels[start : start + len(block)] = labels
                all_distances[start : start + len(block)] = distances

        yield from shard.scan(visit, row_seconds)
        total = reduce(self.merge, parts.values()) if parts else self._nothing()
        return total._replace(labels=all_labels, distances=all_distances)

    def merge(self, first: Scores, second: Scores) -> Scores:
        (mine, my_row), (theirs, their_row) = first.closest.T, second.closest.T
        wins = np.where(mine == theirs, my_row < their_row, mine < theirs)
        return Scores(
            first.accumulators + second.accumulators,
            first.counts + second.counts,
            np.where(wins[:, None], first.closest, second.closest),
            np.concatenate([first.labels, second.labels]),
            np.concatenate([first.distances, second.distances]),
        )

    def _nothing(self) -> Scores:
        accumulators, counts = np.zeros((self.k, ACCUMULATOR_DIGITS), np.int64), np.zeros(self.k, np.int64)
        return Scores(
            accumulators, counts, np.full((self.k, 2), math.inf), np.empty(0, np.int32), np.empty(0)
        )


def polished(rows: Rows, metric: Metric, positions: Array) -> Steps[Array]:
    """A sample seldom has a cluster's most central row. Offer each cluster the row nearest to its mean."""
    k = len(positions)
    for done in range(POLISH_ROUNDS):
        yield Event(done, 0, stage="polish", total=POLISH_ROUNDS)
        medoids = yield from rows.fetch(positions)
        sums = yield from rows.run(Assign(metric, medoids, None))
        means = yield from updated_centroids(rows, metric, sums, medoids)
        central = yield from rows.run(Score(ByMetric(metric, medoids, metric_for("euclidean"), means), k))
        offers = np.where(central.closest[:, 1] < math.inf, central.closest[:, 1], positions).astype(np.int64)
        rivals = yield from rows.fetch(offers)
        old = (yield from rows.run(Score(ByMetric(metric, medoids, metric, medoids), k))).costs()
        new = (yield from rows.run(Score(ByMetric(metric, medoids, metric, rivals), k))).costs()
        positions = np.where(new < old, offers, positions)
        if math.fsum(np.maximum(old - new, 0)) <= POLISH_GAIN * math.fsum(old):
            break
    return positions
