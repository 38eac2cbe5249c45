"""The bookkeeping around a scan, with rows in the vector lanes. docs/numerics.md derives the bounds.

`at` is where the tile starts in `bounds`, and `count` is its number of rows.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from numba import types

from chimod_server.devices.cpu.vector import F32, I32, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.cpu.codings import Direct
from chimod_server.modules.ml_kmeans.kernels.cpu.encode import length_error
from chimod_server.modules.ml_kmeans.kernels.cpu.norms import Euclidean, Norm
from chimod_server.modules.ml_kmeans.kernels.cpu.records import (
    BATCH,
    NORM,
    REACH,
    RESIDUAL,
    UNSCANNED,
    WORST_RESIDUAL,
    WORST_SHARE,
)
from chimod_server.modules.ml_kmeans.kernels.error import CEILING, DOWN, FLOOR, ROUNDOFF, UP

LANES = 16


@dataclass
class _Error:
    """The true distance of a score s lies within `root(s -+ squared) -+ linear`, give or take `stretch`."""

    norm: Norm
    squared: Value
    linear: Value
    stretch: Value

    @classmethod
    def of(cls, norm: Norm, tile: Any, row: Value, lanes: int) -> _Error:
        return cls(
            norm, *(term.load(row, lanes) for term in (tile.squared_error, tile.linear_error, tile.stretch))
        )

    def above(self, score: Value) -> Value:
        return (self.norm.root(score + self.squared) + self.linear) * self.stretch

    def below(self, score: Value) -> Value:
        root = self.norm.root((score.min(CEILING) - self.squared).max(0))
        return root / self.stretch - self.linear

    def cutoff(self, distance: Value) -> Value:
        """The greatest score that a centroid within `distance` can have."""
        return self.norm.term((distance + self.linear) * self.stretch) + self.squared


class _Picker:
    """Lists rows in `tile.picks` without a branch."""

    def __init__(self, code: Code, tile: Any) -> None:
        self._tile, self.count = tile, Variable(code.index(0))

    def add(self, row: Value, wanted: Value) -> None:
        bits = wanted.mask_bits()
        for lane in range(0, wanted.lanes, 8):
            byte = bits >> lane & 255
            self._tile.picks.store(
                self.count.value, self._tile.bit_places[byte].load(0, 8) + (row + lane).to(I32)
            )
            self.count.value += byte.call("ctpop")

    def finish(self) -> Value:
        """Pad with the first row, which is harmless to score twice, and return the count."""
        self._tile.picks.store(self.count.value, self._tile.picks.load(0).spread(BATCH))
        return self.count.value


@vector_code(types.int64)
def loosen(code: Code, bounds: Any, at: Value, count: Value, centroids: Any, tile: Any) -> Value:
    """Allow for the centroids' moves, and pick the rows that their bounds no longer settle."""
    with code.loop(0, bounds.lower.shape[0]) as group:
        lowers, drift = bounds.lower[group], centroids.group_drift.load(group)
        for row, lanes in code.strips(count, LANES):
            lower = (lowers.load(at + row, lanes) - drift) * DOWN
            lowers.store(at + row, lower)
            tile.least.store(row, group.equals(0).where(lower, lower.min(tile.least.load(row, lanes))))
    picker = _Picker(code, tile)
    for row, lanes in code.strips(count, LANES):
        drift = centroids.drift.gather(bounds.slot.load(at + row, lanes))
        upper = (bounds.upper.load(at + row, lanes) + drift) * UP
        bounds.upper.store(at + row, upper)
        picker.add(row, tile.least.load(row, lanes) <= upper)
    return picker.finish()


@vector_code(types.int64)
def pick(code: Code, bounds: Any, at: Value, count: Value, centroids: Any, group: Value, tile: Any) -> Value:
    """Pick the unsettled rows that this group might win, or that it holds now."""
    picker, lowers = _Picker(code, tile), bounds.lower[group]
    for row, lanes in code.strips(count, LANES):
        upper = bounds.upper.load(at + row, lanes)
        place = bounds.slot.load(at + row, lanes) - (group * centroids.width).to(I32)
        home = ~(place < 0) & (place < centroids.width.to(I32))
        unsettled = tile.least.load(row, lanes) <= upper
        picker.add(row, (lowers.load(at + row, lanes) <= upper) | home & unsettled)
        tile.firsts[group].store(row, code.constant(I32, UNSCANNED, lanes))
    return picker.finish()


@vector_code()
def merge(code: Code, count: Value, centroids: Any, group: Value, tile: Any) -> None:
    """Fold a group's scores into each row's best two. Group 0 starts them afresh."""
    for row, lanes in code.strips(count, LANES):
        best, runner_up = (
            (code.index(0) < group).where(kept.load(row, lanes), UNSCANNED)
            for kept in (tile.best, tile.runner_up)
        )
        one = tile.firsts[group].load(row, lanes)
        two = tile.seconds[group].load(row, lanes).max(one)  # stale where the row was not scanned
        slot = (one & centroids.place_mask.to(I32)) + (group * centroids.width).to(I32)
        tile.winner.store(row, (one < best).where(slot, tile.winner.load(row, lanes)))
        tile.runner_up.store(row, runner_up.min(two).min(one.max(best)))
        tile.best.store(row, best.min(one))


def _score(packed: Value, centroids: Any) -> Value:
    mask: Value = centroids.place_mask
    return (packed & ~mask.to(I32)).view(F32)


@vector_code()
def set_errors(code: Code, view: Any, tile: Any) -> None:
    """Set the terms of each row's error bound."""
    norm, centroids, count = view.norm, view.centroids, view.rows.shape[0]
    if not isinstance(view.coding, Direct):
        return _set_code_errors(code, view, tile)
    roundings = centroids.exact.shape[1].to(F32) * (1.1 if centroids.exact.kind == F32 else 0)
    stretch = _stretch(norm, roundings * ROUNDOFF, centroids)
    with code.loop(0, count, LANES) as row:
        tile.squared_error.store(row, code.constant(F32, 0, LANES))
        tile.linear_error.store(row, code.constant(F32, FLOOR, LANES))
        tile.stretch.store(row, stretch.spread(LANES))


def _set_code_errors(code: Code, view: Any, tile: Any) -> None:
    """Two bounds hold. Each row takes the tighter at its best score."""
    codes, first, centroids, count = view.codes, view.first_code, view.centroids, view.rows.shape[0]
    reach, worst, share = (view.coded.limits.load(item) for item in (REACH, WORST_RESIDUAL, WORST_SHARE))
    rounding = length_error(centroids.exact.shape[1])
    plain, stretched = (
        _stretch(Euclidean(), rounding * 0, centroids),
        _stretch(Euclidean(), rounding * 2.1, centroids),
    )
    for row, lanes in code.strips(count, LANES):
        norm, residual = (codes.facts[fact].load(first + row, lanes) for fact in (NORM, RESIDUAL))
        length = norm.call("sqrt")
        # Tight when centroids are near the origin, as on noise.
        by_products = (residual * reach + length * worst) * 2.1 + (norm + reach * reach) * rounding
        # Tight when rows are near their centroids, and untouched by a far centroid.
        squared, linear = norm * rounding * 3.2, residual + length * share * 1.1 + 4 * FLOOR
        distance = _score(tile.best.load(row, lanes), centroids).call("sqrt")
        products_win = by_products < squared + distance * (linear + distance * share) * 2
        tile.squared_error.store(row, products_win.where(by_products, squared))
        tile.linear_error.store(row, (~products_win).where(linear, 4 * FLOOR))
        tile.stretch.store(row, products_win.where(plain, stretched + share * 1.1))


def _stretch(norm: Norm, relative: Value, centroids: Any) -> Value:
    """From a score's relative error; adds what the place bits cost, and the roundings in `_Error`."""
    packing = (centroids.place_mask + 4).to(F32) * (2.1 * ROUNDOFF)
    return norm.root((relative + 1) * (packing + 1)) * (1 + 12 * ROUNDOFF)


@vector_code(types.int64)
def conclude(
    code: Code, norm: Norm, bounds: Any, at: Value, count: Value, centroids: Any, tile: Any
) -> Value:
    """Turn scores into bounds. Pick the rows that have a new winner, or no clear one."""
    picker = _Picker(code, tile)
    for row, lanes in code.strips(count, LANES):
        best, bound = tile.best.load(row, lanes), _Error.of(norm, tile, row, lanes)
        scanned, upper = best < UNSCANNED, bound.above(_score(best, centroids))
        cutoff = bound.cutoff(upper).view(I32) | centroids.place_mask.to(I32)
        tile.cutoff.store(row, cutoff)
        bounds.upper.prefetch(at + count + row)
        bounds.slot.prefetch(at + count + row)
        bounds.upper.store(at + row, scanned.where(upper, bounds.upper.load(at + row, lanes)))
        stays = tile.winner.load(row, lanes).equals(bounds.slot.load(at + row, lanes))
        picker.add(row, scanned & (~stays | (tile.runner_up.load(row, lanes) <= cutoff)))
    with code.loop(0, bounds.lower.shape[0]) as group:
        lowers = bounds.lower[group]
        for row, lanes in code.strips(count, LANES):
            one, cutoff = tile.firsts[group].load(row, lanes), tile.cutoff.load(row, lanes)
            holds_winner = (one <= cutoff) & (cutoff < tile.runner_up.load(row, lanes))
            other = holds_winner.where(tile.seconds[group].load(row, lanes), one)
            lower = _Error.of(norm, tile, row, lanes).below(_score(other, centroids))
            lowers.prefetch(at + count + row)  # for the next tile
            lowers.store(at + row, (one < UNSCANNED).where(lower, lowers.load(at + row, lanes)))
    return picker.finish()


@vector_code(types.int32)
def cutoff_at(code: Code, norm: Norm, tile: Any, row: Value, distance: Value) -> Value:
    """The greatest packed score, but for its place bits, of a centroid within `distance` of a row."""
    return _Error.of(norm, tile, row, 0).cutoff(distance).view(I32)
