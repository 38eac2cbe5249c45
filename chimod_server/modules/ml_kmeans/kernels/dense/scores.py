"""How each filter estimates a distance. Either the rows or the centroids may be in the lanes."""

from collections.abc import Callable
from typing import Any

from chimod_server.devices.cpu.lanes import Bundle
from chimod_server.devices.cpu.vector import F32, I32, Buffer, Value
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import Direct, Int8, Integers, Pairs
from chimod_server.modules.ml_kmeans.kernels.dense.records import HEADER, NORM, OFFSET, PANEL, UNIT
from chimod_server.numerics.norms import Norm


class Differences:
    """A sum over the columns' differences, in the rows' own type."""

    header = 0  # items of a row before its first column

    def __init__(self, norm: Norm, rows: Buffer, panels: Buffer) -> None:
        self._norm, self.rows, self.panels = norm, rows, panels

    def of_rows(self, word: Callable[[int], Value]) -> Bundle:
        return ()

    def of_slots(self, slot: Value, lanes: int) -> Bundle:
        return ()

    def zero(self, lanes: int = PANEL) -> Value:
        return self.rows.code.constant(self.rows.kind, 0, lanes)

    def start(self, centroid: Bundle) -> Value:
        return self.zero()

    def add(self, total: Value, centroid: Value, row: Value) -> Value:
        return self._norm.add_term(total, row - centroid)

    def score(self, total: Value, row: Bundle, centroid: Bundle) -> Value:
        return total.to(F32)


class Products:
    """|x|^2 + |c|^2 - 2 x.c, from the exact product of two quantized vectors."""

    header = HEADER

    def __init__(self, quantizer: Integers, quantized: Any, panels: Any) -> None:
        self._quantizer, self._scales = quantizer, panels.quantized.scales
        self.step = quantizer.words_a_step()
        self.rows: Buffer = quantized.words
        self.panels: Buffer = panels.values

    def of_rows(self, word: Callable[[int], Value]) -> Bundle:
        """What `score` needs to know of one row, or of a row a lane, given the way to their words."""
        return _doubled_once(word(UNIT).view(F32)), word(NORM).view(F32)

    def of_slots(self, slot: Value, lanes: int) -> Bundle:
        unit, norm, offset = (self._scales[which].load(slot, lanes) for which in (UNIT, NORM, OFFSET))
        return _doubled_once(unit), norm, offset

    def zero(self) -> Value:
        return self.rows.code.constant(I32, 0, PANEL)

    def start(self, centroid: Bundle) -> Value:
        return centroid[2].to(I32).spread(PANEL) if isinstance(self._quantizer, Int8) else self.zero()

    def add(self, total: Value, centroid: Value, row: Value) -> Value:
        return self.add_all(total, [(row, centroid)])

    def add_all(self, total: Value, pairs: Pairs) -> Value:
        spread = [(row.spread(PANEL), centroid.spread(PANEL)) for row, centroid in pairs]
        return self._quantizer.add_products(total, spread)

    def score(self, total: Value, row: Bundle, centroid: Bundle) -> Value:
        return (total.to(F32) * centroid[0]).call("fmuladd", row[0], centroid[1] + row[1])


def _doubled_once(unit: Value) -> Value:
    """The factor -2 goes with the side that is in the lanes, where it is cheapest."""
    return unit * -2 if unit.lanes else unit


Scores = Differences | Products


def scores_of(view: Any) -> Scores:
    """For a `View`, inside vector code."""
    if isinstance(view.quantizer, Direct):
        return Differences(view.norm, view.rows, view.panels.values)
    return Products(view.quantizer, view.quantized, view.panels)
