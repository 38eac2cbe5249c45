"""Choosing the rows that a start looks at. The choice depends only on the seed and the rows' positions."""

from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.assigner import CardAssigner, VisitMeasured
from chimod_server.modules.ml_kmeans.kernels.choice import assigner_for
from chimod_server.modules.ml_kmeans.kernels.search.draws import (
    CHANCE,
    COLUMNS,
    LABEL,
    POSITION,
    PRIORITY,
    WEIGHT,
    draw_by_priority,
)
from chimod_server.modules.ml_kmeans.lloyd.typical import typical_distance
from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from chimod_server.numerics.csr_view import UNWEIGHTED, weights_of
from chimod_server.numerics.random import draw_targets
from chimod_server.numerics.sampling import Sample
from chimod_server.passes.rows import Rows
from chimod_server.passes.shard import MOST_ROWS, Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

FAR_SHARE = 4  # of a sample, one row in this many is drawn for its cost
LEAST_FLOOR = 1e-25  # times the least weight that a fit accepts, this does not underflow
DRAW_SECONDS = 2e-9  # for each row
MEASURED_BYTES = 12  # of a row's label and distance
PIECE_ROWS = 1 << 13  # a draw holds some 100 bytes for each row that it looks at together


class Drawn(NamedTuple):
    """Rows that have weight."""

    positions: Array  # ascending, unless they are in the order of drawing
    weights: Array | None  # that each stands for, in any unit; None if they are all the same
    labels: Array | None = None  # int32


def is_unsquared(metric: Metric) -> bool:
    """Whether a row's cost grows only as its distance, and not as the square that the search measures."""
    return metric.name == "cityblock"


def by_weight(rows: Rows, count: int, seed: int) -> Steps[Drawn]:
    """Without replacement, in the order of drawing. It takes a pass."""
    times, positions, weights = (yield from rows.run(Sample(seed, count))).T
    masses = weights if count == rows.info.rows else np.maximum(weights, 1 / times[-1])
    return Drawn(positions[weights > 0].astype(np.int64), masses[weights > 0])


def evenly(rows: Rows, count: int, seed: int) -> Steps[Drawn]:
    """One row from each of `count` equal runs, with no pass; or by weight, if the rows have weights."""
    total = rows.info.rows
    if rows.info.weights is not None and count == total:
        weights = yield from rows.run(_Weights())
        return Drawn(np.flatnonzero(weights), weights[weights > 0])
    if rows.info.weights is not None:
        drawn = yield from by_weight(rows, count, seed)
        assert drawn.weights is not None
        order = drawn.positions.argsort()
        return Drawn(drawn.positions[order], drawn.weights[order])
    if count == total:
        return Drawn(np.arange(total), None)
    edges, offsets = np.arange(count + 1) * total // count, np.empty(count, np.int64)
    draw_targets(seed, 1 << 52, offsets)
    return Drawn(edges[:-1] + offsets % np.diff(edges), None)


def by_cost(rows: Rows, metric: Metric, centroids: Array, count: int, seed: int) -> Steps[Drawn]:
    """About `count` rows, with their labels. Those that the centroids serve worst are sure to be among them.

    This is priority sampling (Duffield, Lund and Thorup) on top of a uniform draw.
    """
    far, floor = count // FAR_SHARE if count < rows.info.rows else 0, 0.0
    if far and rows.info.weights is not None:
        # A heavy row holds its centroid close, so it costs little; and a uniform draw would seldom find it.
        far, floor = count // 2, (yield from typical_distance(rows, metric, centroids)) or LEAST_FLOOR
    share = (count - far) / rows.info.rows
    drawn, _ = yield from _drawn(rows, _ByCost(metric, centroids, seed, share, far, floor))
    return drawn


def enlarged(
    rows: Rows, metric: Metric, centroids: Array, drawn: Drawn, count: int, seed: int
) -> Steps[Drawn | None]:
    """A draw of `by_cost` from the same seed, with up to `count` more rows that these centroids serve badly.

    None if it already has every row that is costly enough to be drawn for certain.
    """
    more, certain = yield from _drawn(rows, _ByCost(metric, centroids, seed, share=0.0, far=count, floor=0.0))
    if np.isin(more.positions[certain], drawn.positions).all():
        return None
    # A row has the same chance in both draws, so its odds of being in either are the greater of the two.
    positions, weights, labels = (np.r_[both] for both in zip(drawn, more, strict=True))
    order = np.lexsort((weights, positions))
    kept = order[np.diff(positions[order], prepend=-1) > 0]
    return Drawn(positions[kept], weights[kept], labels[kept])


def _drawn(rows: Rows, draw: _ByCost) -> Steps[tuple[Drawn, Array]]:
    """The rows that the draw takes, and whether each was certain to be taken."""
    found = yield from rows.run(draw)
    bar = draw.bar(found[:, PRIORITY])
    found = found.compress((found[:, CHANCE] < draw.share) | (found[:, PRIORITY] > bar), axis=0)
    costs = found[:, PRIORITY] * found[:, CHANCE]
    odds = np.clip(costs / bar if bar else np.sign(costs), draw.share, 1)
    positions, labels = found[:, POSITION].astype(np.int64), found[:, LABEL].astype(np.int32)
    weights = found[:, WEIGHT] / odds
    typical = is_unsquared(draw.metric) and (yield from typical_distance(rows, draw.metric, draw.centroids))
    if typical:  # as in Weiszfeld's method, a far row's square then counts as its distance
        weights /= np.maximum(costs / found[:, WEIGHT] / typical, 1)
    return Drawn(positions, weights, labels), odds == 1


@dataclass(frozen=True, slots=True)
class _ByCost:
    """The `COLUMNS` of the rows whose chance is under `share`, and of the `far` + 1 of highest priority."""

    metric: Metric
    centroids: Array
    seed: int
    share: float
    far: int
    floor: float  # is added to each distance

    def run(self, shard: Shard) -> Steps[Array]:
        parts = {-1: np.empty((0, len(COLUMNS)))}
        highest, bars = [np.empty(0)] * shard.threads, [0.0] * shard.threads

        def visit(first: int, thread: int, weights: Array, labels: Array, distances: Array) -> None:
            for at in range(0, len(labels), PIECE_ROWS):
                some = slice(at, at + PIECE_ROWS)
                piece = weights[some], labels[some], distances[some]
                found, rule = np.empty((PIECE_ROWS, len(COLUMNS))), (self.share, max(bars), self.floor)
                count = draw_by_priority(self.seed, first + at, *rule, *piece, found)
                highest[thread] = self._highest(np.concatenate([highest[thread], found[:count, PRIORITY]]))
                bars[thread] = self.bar(highest[thread])
                parts[first + at] = self._above(found[:count], bars[thread])

        yield from _measured(shard, self.metric, self.centroids, visit)
        return self.merge(np.concatenate([parts.pop(first) for first in sorted(parts)]))

    def merge(self, *parts: Array) -> Array:
        found = np.concatenate(parts) if len(parts) > 1 else parts[0]
        return self._above(found, self.bar(found[:, PRIORITY]))

    def bar(self, priorities: Array) -> float:
        """The priority that a row must exceed to be among the `far` highest."""
        return float(self._highest(priorities).min()) if len(priorities) > self.far else 0.0

    def _highest(self, priorities: Array) -> Array:
        surplus = len(priorities) - self.far - 1
        return np.partition(priorities, surplus)[surplus:] if surplus > 0 else priorities

    def _above(self, found: Array, bar: float) -> Array:
        return found.compress((found[:, CHANCE] < self.share) | (found[:, PRIORITY] >= bar), axis=0)


def _measured(shard: Shard, metric: Metric, centroids: Array, visit: VisitMeasured) -> Steps[None]:
    count, budget = shard.info.rows, shard.resources.budget
    with closing(assigner_for(metric, shard, centroids, repeated=False)) as assigner:
        if isinstance(assigner, CardAssigner):
            return (yield from assigner.visit_measured(centroids, visit))
        if shard.info.weights is None and budget.take(count * MEASURED_BYTES):
            try:  # one pass in place of two
                _, _, labels, distances, _ = yield from assigner.evaluate(centroids, labels=True)
                assert labels is not None
                assert distances is not None
                for start in range(0, count, MOST_ROWS):
                    some = slice(start, start + MOST_ROWS)
                    visit(shard.first_row + start, 0, UNWEIGHTED, labels[some], distances[some])
                    yield None
            finally:
                budget.give(count * MEASURED_BYTES)
            return

        def measure(block: Block, start: int, thread: int) -> None:
            for at in range(0, len(block), PIECE_ROWS):  # a whole block's distances would take megabytes
                piece, first = block[at : at + PIECE_ROWS], start + at
                labels = assigner.labels(first, first + len(piece))
                visit(shard.first_row + first, thread, weights_of(piece), labels, exact.own(piece, labels))

        exact = metric.exact_distances(centroids, shard.whole)
        yield from assigner.assign(centroids)
        yield from shard.scan(measure, DRAW_SECONDS + exact.row_seconds)


@dataclass(frozen=True, slots=True)
class _Weights:
    def run(self, shard: Shard) -> Steps[Array]:
        weights = np.empty(shard.info.rows)

        def visit(block: Block, start: int, _: int) -> None:
            weights[start : start + len(block)] = block.weights

        yield from shard.scan(visit, DRAW_SECONDS)
        return weights

    def merge(self, first: Array, second: Array) -> Array:
        return np.concatenate([first, second])
