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

    def __init__(self, norm: Norm, rows: Buffer, centroids: Any, panels: Buffer) -> None:
        self._norm, self.rows, self._centroids, self.panels = norm, rows, centroids, panels

    def vector(self, slot: Value) -> Buffer:
        """A centroid, laid out as a row is."""
        vector: Buffer = self._centroids.exact[self._centroids.ids.load(slot)]
        return vector

    def in_lanes(self, columns: Buffer, lanes: int) -> tuple[Buffer, Bundle]:
        """From transposed rows: the columns to score, and what `score` needs to know of the rows."""
        return columns, ()

    def first_total(self, row: Bundle, word: Callable[[int], Value], lanes: int) -> Value:
        """For transposed rows, and the centroid with these words."""
        return self.zero(lanes)

    def add_columns(self, total: Value, centroid: Value, row: Value) -> Value:
        """With a piece of each vector in the lanes."""
        return self.add(total, centroid, row)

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
        self._centroids = panels.quantized

    def vector(self, slot: Value) -> Buffer:
        vector: Buffer = self._centroids.words[slot]
        return vector

    def in_lanes(self, columns: Buffer, lanes: int) -> tuple[Buffer, Bundle]:
        return columns, self.of_rows(lambda word: columns[word].load(0, lanes))

    def first_total(self, row: Bundle, word: Callable[[int], Value], lanes: int) -> Value:
        return self.zero(lanes)

    def add_columns(self, total: Value, centroid: Value, row: Value) -> Value:
        return self._quantizer.add_products(total, [(row, self._quantizer.as_in_panels(centroid))])

    def of_rows(self, word: Callable[[int], Value]) -> Bundle:
        """What `score` needs to know of one vector, or of a row a lane, given the way to their words."""
        return _doubled_once(word(UNIT).view(F32)), word(NORM).view(F32)

    def of_slots(self, slot: Value, lanes: int) -> Bundle:
        unit, norm, offset = (self._scales[which].load(slot, lanes) for which in (UNIT, NORM, OFFSET))
        return _doubled_once(unit), norm, offset

    def zero(self, lanes: int = PANEL) -> Value:
        return self.rows.code.constant(I32, 0, lanes)

    def start(self, centroid: Bundle) -> Value:
        return self.zero() + self.offset(centroid)

    def offset(self, centroid: Bundle) -> Value | int:
        return centroid[2].to(I32) if isinstance(self._quantizer, Int8) else 0

    def add(self, total: Value, centroid: Value, row: Value) -> Value:
        return self.add_all(total, [(row, centroid)])

    def add_all(self, total: Value, pairs: Pairs) -> Value:
        spread = [(row.spread(total.lanes), centroid.spread(total.lanes)) for row, centroid in pairs]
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
        return Differences(view.norm, view.rows, view.centroids, view.panels.values)
    return Products(view.quantizer, view.quantized, view.panels)
