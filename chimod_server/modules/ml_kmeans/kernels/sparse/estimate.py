"""The filter: a row's score for every centroid at once, from the table's lines for its columns."""

import operator
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
from numba import types

from chimod_server.devices.cpu.lanes import LANES
from chimod_server.devices.cpu.vector import F32, F64, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.sparse.divergences import Divergence, Norm
from chimod_server.modules.ml_kmeans.kernels.sparse.records import (
    CUTOFF,
    LEAST_OWN,
    MARGIN,
    SHORT,
    SIDE,
)
from chimod_server.modules.ml_kmeans.kernels.sparse.row import Row

CHAINS = 4  # independent totals, to hide the latency of an addition


@vector_code(types.int64)
def estimate(code: Code, divergence: Divergence, csr: Any, row: Value, table: Any, scratch: Any) -> Value:
    """Fill in `scratch.lowers` and `scratch.verdict`. Return the nearest centroid, or -1 if ambiguous."""
    width, nearest = table.entries.shape[1], Variable(code.index(0))
    for lanes in SIDE, 2 * SIDE:
        with code.when(width.equals(lanes)):
            scores = _Scores(code, divergence, Row(code, csr, row), table, scratch, lanes)
            scores.sweep(code.index(0), 1)
            nearest.value = scores.conclude(code.index(lanes))
    with code.when(~(width < LANES)):
        scores = _Scores(code, divergence, Row(code, csr, row), table, scratch, LANES)
        with code.loop(0, width & -(4 * LANES), 4 * LANES) as first:
            scores.sweep(first, 4)
        for vectors in 2, 1:
            with code.when(~(width & vectors * LANES).equals(0)):
                scores.sweep(width & -(2 * vectors * LANES), vectors)
        nearest.value = scores.conclude(width)
    return nearest.value


class _Scores:
    def __init__(
        self, code: Code, divergence: Divergence, row: Row, table: Any, scratch: Any, lanes: int
    ) -> None:
        self._code, self._divergence, self._row, self._lanes = code, divergence, row, lanes
        self._table, self._scratch, self._kind = table, scratch, table.entries.kind
        self._size, self._best = self._variable(0, 0), self._variable(np.inf, lanes)
        roundoff, self._underflow = (2.0**-24, 2.0**-100) if self._kind == F32 else (2.0**-53, 2.0**-1000)
        # The filter's own error, and then that of the sums in the offsets and in the contract.
        self._share = (row.count + 16).to(self._kind) * (1.25 * roundoff)
        self._share += (table.entries.shape[0] + SHORT).to(self._kind) * 2.0**-50

    def sweep(self, first: Value, vectors: int) -> None:
        """Score some vectors of centroids, from number `first` on."""
        lanes, divergence = self._lanes, self._divergence
        totals = [[self._variable(0, lanes) for _ in range(CHAINS // vectors)] for _ in range(vectors)]
        sizes = self._variable(0, CHAINS)
        for together, each in self._entries():
            sizes.value += divergence.size(together.to(self._kind))
            for step, (x, column) in enumerate(each):
                for vector, chains in enumerate(totals):
                    total = chains[step % len(chains)]
                    entry = self._table.entries[column].load(first + vector * lanes, lanes)
                    total.value = divergence.step(total.value, x.to(self._kind), entry)
        self._size.value = sizes.value.total()
        for vector, chains in enumerate(totals):
            score = reduce(operator.add, (total.value for total in chains))
            offset = self._table.offsets.load(first + vector * lanes, lanes)
            error = (abs(score) + abs(offset) + self._size.value) * self._share + self._underflow
            self._scratch.lowers.store(first + vector * lanes, score + offset - error)
            self._best.value = (score + offset + error).min(self._best.value)

    def conclude(self, width: Value) -> Value:
        code, divergence = self._code, self._divergence
        cutoff, others = self._best.value.folded(Value.min), self._variable(np.inf, self._lanes)
        candidates, winner = Variable(code.index(0)), Variable(code.index(0))
        with code.loop(0, width, self._lanes) as first:
            lowers = self._scratch.lowers.load(first, self._lanes)
            others.value = (cutoff < lowers).where(lowers, np.inf).min(others.value)
            bits = (lowers <= cutoff).mask_bits()
            candidates.value += bits.call("ctpop")
            winner.value = bits.equals(0).where(winner.value, first + (bits - 1).call("ctpop"))

        margin, least_own = cutoff.like(0), cutoff.like(-np.inf)
        if isinstance(divergence, Norm):
            own = divergence.constant(self._size.value)
            least_own, most_own = own - own * self._share, own + own * self._share
            far, near = others.value.folded(Value.min) + least_own, cutoff + most_own
            far, near = (divergence.root(distance.max(0)) for distance in (far, near))
            margin = (far * (1 - 2.0**-20) - near * (1 + 2.0**-20)).max(0)
        for item, value in ((CUTOFF, cutoff), (MARGIN, margin), (LEAST_OWN, least_own)):
            self._scratch.verdict.store(item, value.to(F64))
        sure: Value = candidates.value.equals(1)
        return sure.where(winner.value, -1)

    def _entries(self) -> Iterator[tuple[Value, list[tuple[Value, Value]]]]:
        """A few values as a vector, and one by one with their columns. The last few end in zeros."""
        row, whole = self._row, self._row.count & -CHAINS
        with self._code.loop(0, whole, CHAINS) as at:
            each = [(row.values.load(at + i), row.columns.load(at + i)) for i in range(CHAINS)]
            yield row.values.load(at, CHAINS), each
        values, columns = row.part(whole, CHAINS)
        yield values, [(values.lane(i), columns.lane(i)) for i in range(CHAINS - 1)]

    def _variable(self, first: float, lanes: int) -> Variable:
        return Variable(self._code.constant(self._kind, first, lanes))
