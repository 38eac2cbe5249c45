"""How far a score can be from the truth. docs/numerics.md derives the bounds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from chimod_server.devices.cpu.lanes import LANES, gathered
from chimod_server.devices.cpu.vector import F32, Buffer, Value, Variable
from chimod_server.modules.ml_kmeans.kernels.dense.quantize import length_error
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import Direct, Int16
from chimod_server.modules.ml_kmeans.kernels.dense.records import (
    LONGEST,
    NORM,
    RESIDUAL,
    TAIL,
    WORST_RESIDUAL,
    WORST_SHARE,
    WORST_TAIL,
)
from chimod_server.modules.ml_kmeans.kernels.error import CEILING, FLOOR, ROUNDOFF
from chimod_server.numerics.norms import Norm


@dataclass
class Error:
    """The true distance of a score s lies within `root(s -+ squared) -+ linear`, give or take `stretch`."""

    norm: Norm
    squared: Value
    linear: Value
    stretch: Value

    @classmethod
    def load(cls, norm: Norm, tile: Any, row: Value) -> Error:
        return cls(norm, *(term.load(row) for term in (tile.squared_error, tile.linear_error, tile.stretch)))

    def store(self, tile: Any, row: Value, lanes: int = LANES) -> None:
        tile.squared_error.store(row, self.squared.spread(lanes))
        tile.linear_error.store(row, self.linear.spread(lanes))
        tile.stretch.store(row, self.stretch.spread(lanes))

    def above(self, score: Value) -> Value:
        return (self.norm.root(score + self.squared) + self.linear) * self.stretch

    def below(self, score: Value) -> Value:
        root = self.norm.root((score.min(CEILING) - self.squared).max(0))
        return root * (self.stretch.like(1) / self.stretch) - self.linear  # the division leaves the loop

    def cutoff(self, distance: Value) -> Value:
        """The greatest score that a centroid within `distance` can have."""
        return self.norm.term((distance + self.linear) * self.stretch) + self.squared


class Errors:
    """What the errors of a tile's rows have in common."""

    def __init__(self, view: Any, expansion: Buffer | None = None) -> None:
        self._view, exact = view, view.centroids.exact
        if isinstance(view.quantizer, Direct):
            relative = exact.shape[1].to(F32) * (1.1 * ROUNDOFF if exact.kind == F32 else 0)
            self._squared = expansion.load(0) if expansion else relative.like(0)
            self._plain = self._stretch(relative + expansion.load(1) if expansion else relative)
        else:
            items = LONGEST, WORST_RESIDUAL, WORST_SHARE, WORST_TAIL
            self._limits = [view.panels.limits.load(item) for item in items]
            self._rounding = length_error(exact.shape[1])
            self._plain, self._stretched = (
                self._stretch(self._rounding * 0),
                self._stretch(self._rounding * 2.1),
            )

    def of_strip(self, row: Value, live: Value, best: Value) -> Error:
        """For neighbouring rows, given their best scores."""
        return self._of(lambda facts: facts.load(row, live.lanes, live), best.call("sqrt"))

    def of_rows(self, rows: list[Value], distance: Value) -> Error:
        return self._of(lambda facts: gathered(facts, rows), distance)

    def _of(self, read: Callable[[Buffer], Value], distance: Value) -> Error:
        """Two bounds hold for quantized rows. Each row takes the one that is tighter at this distance."""
        view, plain = self._view, self._plain
        if isinstance(view.quantizer, Direct):
            return Error(view.norm, self._squared, plain.like(FLOOR), plain)
        (longest, worst, share, tail), rounding = self._limits, self._rounding
        norm, residual = (read(view.quantized.scales[fact]) for fact in (NORM, RESIDUAL))
        length = norm.call("sqrt")
        # Tight when centroids are near the origin, as on noise.
        by_products = (residual * longest + length * worst) * 2.1 + (norm + longest * longest) * rounding
        # Tight when rows are near their centroids, and untouched by a far centroid.
        squared, linear = norm * rounding * 3.2, residual + length * share * 1.1 + 4 * FLOOR
        products_win = by_products < squared + distance * (linear + distance * share) * 2
        if isinstance(view.quantizer, Int16):  # only the first bound holds for coordinates along axes
            with_tails, projected = Variable(by_products), ~view.panels.axes.shape[1].equals(0)
            with view.rows.code.when(projected):
                with_tails.value += read(view.quantized.scales[TAIL]) * tail * 2.1
            by_products, products_win = with_tails.value, products_win | projected
        return Error(
            view.norm,
            products_win.where(by_products, squared),
            (~products_win).where(linear, 4 * FLOOR),
            products_win.where(plain, self._stretched + share * 1.1),
        )

    def _stretch(self, relative: Value) -> Value:
        """From a score's relative error; adds what the place bits cost, and the roundings in `Error`."""
        packing = (self._view.centroids.width + 3).to(F32) * (2.1 * ROUNDOFF)
        stretch: Value = self._view.norm.root((relative + 1) * (packing + 1))
        return stretch * (1 + 14 * ROUNDOFF)
