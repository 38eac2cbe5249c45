"""Choosing the rows that a start looks at. The choice depends only on the seed and the rows' positions."""

import sys
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.assigner import CardAssigner, VisitMeasured
from chimod_server.modules.ml_kmeans.kernels.choice import assigner_for
from chimod_server.modules.ml_kmeans.kernels.search.draws import coarsen, draw_by_priority
from chimod_server.modules.ml_kmeans.lloyd.typical import typical_distance
from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from chimod_server.numerics.csr_view import UNWEIGHTED, weights_of
from chimod_server.numerics.random import draw_targets
from chimod_server.numerics.sampling import Sample
from chimod_server.passes.rows import Rows
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

FAR_SHARE = 4  # of a sample, one row in this many is drawn for its cost
LEAST_FLOOR = 1e-25  # times the least weight that a fit accepts, this does not underflow
DRAW_SECONDS = 2e-9  # for each row
MEASURED_BYTES = 12  # of a row's label and distance
PIECE_ROWS = 1 << 13  # until the bar has risen, a draw holds some 100 bytes for each row that it is given
LARGEST_PIECE = 1 << 16  # as the costly rows may all come late


class Drawn(NamedTuple):
    """Rows that have weight."""

    positions: Array  # ascending, unless they are in the order of drawing
    weights: Array | None  # that each stands for, in any unit; None if they are all the same
    labels: Array | None = None  # int32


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
    if count >= rows.info.rows:
        return (yield from _everyone(rows, metric, centroids))
    far, floor = count // FAR_SHARE, 0.0
    if rows.info.weights is not None:
        # A heavy row holds its centroid close, so it costs little; and a uniform draw would seldom find it.
        far, floor = count // 2, (yield from typical_distance(rows, metric, centroids)) or LEAST_FLOOR
    draw = _ByCost(metric, centroids, seed, (count - far) / rows.info.rows, far, floor)
    found, odds = yield from _drawn(rows, draw)
    return Drawn(found.positions, found.weights / odds, found.labels)


def enlarged(
    rows: Rows, metric: Metric, centroids: Array, drawn: Drawn, count: int, seed: int
) -> Steps[Drawn | None]:
    """A draw of `by_cost` from the same seed, with up to `count` more rows that these centroids serve badly.

    None if it already has every row that is costly enough to be drawn for certain.
    """
    found, odds = yield from _drawn(rows, _ByCost(metric, centroids, seed, share=0.0, far=count, floor=0.0))
    if np.isin(found.positions[odds == 1], drawn.positions).all():
        return None
    assert drawn.weights is not None
    assert drawn.labels is not None
    # A row has the same chance in both draws, so its odds of being in either are the greater of the two.
    weights = np.concatenate([drawn.weights, found.weights / odds])
    positions = np.concatenate([drawn.positions, found.positions])
    order = np.lexsort((weights, positions))
    kept = order[np.diff(positions[order], prepend=-1) > 0]
    return Drawn(positions[kept], weights[kept], np.concatenate([drawn.labels, found.labels])[kept])


def _drawn(rows: Rows, draw: _ByCost) -> Steps[tuple[_Candidates, Array]]:
    """The rows that the draw takes, and the odds that each had of that."""
    found = yield from rows.run(draw)
    bar = draw.bar(found)
    found = found.chosen((found.chances < draw.share) | (found.priorities > bar))
    costs = found.priorities * found.chances
    return found, np.clip(costs / bar if bar else np.sign(costs), draw.share, 1)


def _everyone(rows: Rows, metric: Metric, centroids: Array) -> Steps[Drawn]:
    labels = yield from rows.run(_Labels(metric, centroids))
    drawn = yield from evenly(rows, rows.info.rows, 0)
    return drawn._replace(labels=labels[drawn.positions])


class _Candidates(NamedTuple):
    positions: Array
    labels: Array
    weights: Array
    chances: Array  # each row's own uniform random number
    priorities: Array  # its cost over its chance

    def chosen(self, which: Array) -> _Candidates:
        return _Candidates._make(array[which] for array in self)


def _joined(*parts: _Candidates) -> _Candidates:
    return _Candidates._make(map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True, slots=True)
class _ByCost:
    """The rows whose chance is under `share`, and the `far` + 1 of highest priority."""

    metric: Metric
    centroids: Array
    seed: int
    share: float
    far: int
    floor: float  # is added to each distance

    def run(self, shard: Shard) -> Steps[_Candidates]:
        parts: dict[int, _Candidates] = {}
        highest, bars = [np.empty(0)] * shard.threads, [0.0] * shard.threads

        def visit(first: int, thread: int, weights: Array, labels: Array, distances: Array) -> None:
            coarsen(distances, self.floor)
            kept, chances = np.empty(len(labels), np.int32), np.empty(len(labels))
            kept = kept[
                : draw_by_priority(self.seed, first, self.share, max(bars), weights, distances, kept, chances)
            ]
            weights, chances = weights[kept] if len(weights) else np.ones(len(kept)), chances[: len(kept)]
            with np.errstate(over="ignore"):
                priorities = np.minimum(distances[kept] * weights / chances, sys.float_info.max)
            found = _Candidates(kept + np.int64(first), labels[kept], weights, chances, priorities)
            highest[thread] = self._highest(np.concatenate([highest[thread], priorities]))
            bars[thread] = self._least(highest[thread])
            parts[first] = self._above(found, max(bars))

        yield from _measured(shard, self.metric, self.centroids, visit)
        return self.merge(*(parts[first] for first in sorted(parts)))

    def merge(self, *parts: _Candidates) -> _Candidates:
        both = _joined(*parts)
        return self._above(both, self.bar(both))

    def bar(self, found: _Candidates) -> float:
        """The priority that a row must exceed to be among the `far` highest."""
        return self._least(self._highest(found.priorities))

    def _highest(self, priorities: Array) -> Array:
        surplus = len(priorities) - self.far - 1
        return np.partition(priorities, surplus)[surplus:] if surplus > 0 else priorities

    def _least(self, highest: Array) -> float:
        return float(highest.min()) if len(highest) > self.far else 0.0

    def _above(self, found: _Candidates, bar: float) -> _Candidates:
        return found.chosen((found.chances < self.share) | (found.priorities >= bar))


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
                start = 0
                while start < count:  # in growing pieces, as little is kept once the bar has risen
                    some = slice(start, start + min(start + PIECE_ROWS, LARGEST_PIECE))
                    visit(shard.first_row + start, 0, UNWEIGHTED, labels[some], distances[some])
                    start = some.stop
                    yield None
            finally:
                budget.give(count * MEASURED_BYTES)
            return

        def measure(block: Block, start: int, thread: int) -> None:
            for at in range(0, len(block), PIECE_ROWS):
                piece, first = block[at : at + PIECE_ROWS], start + at
                labels = assigner.labels(first, first + len(piece))
                visit(shard.first_row + first, thread, weights_of(piece), labels, exact.own(piece, labels))

        exact = metric.exact_distances(centroids, shard.whole)
        yield from assigner.assign(centroids)
        yield from shard.scan(measure, DRAW_SECONDS + exact.row_seconds)


@dataclass(frozen=True, slots=True)
class _Labels:
    metric: Metric
    centroids: Array

    def run(self, shard: Shard) -> Steps[Array]:
        with closing(assigner_for(self.metric, shard, self.centroids, repeated=False)) as assigner:
            yield from assigner.assign(self.centroids)
            return assigner.labels(0, shard.info.rows)

    def merge(self, first: Array, second: Array) -> Array:
        return np.concatenate([first, second])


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
