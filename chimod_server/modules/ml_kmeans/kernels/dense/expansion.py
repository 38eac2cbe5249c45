"""Unquantized scores with one multiply-add a column: |x|^2 + |c|^2 - 2 x.c, in float32.

Lengths are measured from the first centroid of the group, so the terms are small where it matters.
docs/numerics.md derives the error.
"""

import math
from collections.abc import Callable

from chimod_server.devices.cpu.lanes import Bundle
from chimod_server.devices.cpu.vector import F32, Buffer, Value, Variable
from chimod_server.modules.ml_kmeans.kernels.dense.records import MOST_TRANSPOSED, SIDE
from chimod_server.modules.ml_kmeans.kernels.error import ROUNDOFF

LONGEST = 2.0**100  # squared; with longer centroids, a term could overflow although the distance does not
COARSEST = 0.02  # the error, as a share of the squared distance between two neighbouring centroids


class Expansion:
    def __init__(self, centroids: Buffer, room: Buffer, dims: Value) -> None:
        """Both arrays are (quads, dims or more, SIDE)."""
        self._code, self._centroids, self.packed, self._dims = room.code, centroids, room, dims
        self._longest = Variable(room.code.constant(F32, 0, SIDE))

    def pack(self, quads: Value) -> Value:
        """Write each centroid as -2 c and then |c|^2. Returns whether the error leaves them well apart."""
        code, closest = self._code, Variable(self._code.constant(F32, math.inf, SIDE))
        with code.loop(0, quads) as quad:
            norm, gap = (Variable(code.constant(F32, 0, SIDE)) for _ in range(2))
            with code.loop(0, self._dims) as column:
                self.packed[quad][column].store(
                    0, self._centred(self._centroids[quad], column, SIDE, norm) * -2
                )
                values = self._centroids[quad][column].load(0, SIDE)
                apart = (values - values.shuffled([*range(1, SIDE), 0])).to(F32)
                gap.value += apart * apart
            self.packed[quad][self._dims].store(0, norm.value)
            self._longest.value = self._longest.value.max(norm.value)
            closest.value = gap.value.equals(0).where(closest.value, closest.value.min(gap.value))  # padding
        squared, _ = self.error()
        return (squared < closest.value.folded(Value.min) * COARSEST) & (squared < LONGEST * ROUNDOFF)

    def error(self) -> list[Value]:
        """The scores' absolute error, and their relative one."""
        share = (self._dims * 2 + 8).to(F32) * (5.5 * ROUNDOFF)
        return [self._longest.value.folded(Value.max) * share, share]

    def _centred(self, columns: Buffer, column: Value, lanes: int, norm: Variable) -> Value:
        values = (columns[column].load(0, lanes) - self._centroids[0][column].load(0)).to(F32)
        norm.value = values.call("fmuladd", values, norm.value)
        return values

    def in_lanes(self, columns: Buffer, lanes: int) -> tuple[Buffer, Bundle]:
        centred, norm = (
            self._code.room(F32, MOST_TRANSPOSED, lanes),
            Variable(self._code.constant(F32, 0, lanes)),
        )
        with self._code.loop(0, self._dims) as column:
            centred[column].store(0, self._centred(columns, column, lanes, norm))
        return centred, (norm.value,)

    def first_total(self, row: Bundle, word: Callable[[Value], Value], lanes: int) -> Value:
        return row[0] + word(self._dims)

    def add(self, total: Value, centroid: Value, row: Value) -> Value:
        return row.call("fmuladd", centroid, total)

    def of_rows(self, word: Callable[[int], Value]) -> Bundle:
        return ()

    def score(self, total: Value, row: Bundle, centroid: Bundle) -> Value:
        return total
