"""Exact sums of the clusters, shared by all threads: a copy for each would cost k x dims a pass to merge."""

import threading
from typing import Any, NamedTuple

import numpy as np

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.lanes import WIDE_LANES
from chimod_server.devices.cpu.vector import F64, Buffer, Code, Value, vector_code
from chimod_server.modules.ml_kmeans.kernels.assigner import ClusterSums
from chimod_server.modules.ml_kmeans.kernels.sparse.exact import split
from chimod_server.modules.ml_kmeans.kernels.sparse.row import Row
from chimod_server.numerics.csr_view import CsrView
from chimod_server.numerics.limbs import limbs_for
from chimod_server.passes.source import RowsInfo
from clio_client.contract.blocks import Array


class _Sums(NamedTuple):
    counts: Array
    changed: Array
    sums: Array
    mass: Array
    magic: Array
    mass_magic: Array


class SharedSums:
    """Clusters are dealt into stripes, each with a lock, so that threads seldom wait for one another."""

    def __init__(self, info: RowsInfo, k: int, summing: bool, threads: int) -> None:
        magic, mass_magic = (limbs.magic for limbs in limbs_for(info))
        sums = np.zeros((k, len(magic) * summing, info.dims), np.int64)
        mass = np.zeros((k, len(mass_magic) * (summing and info.weights is not None), 1), np.int64)
        self._all = _Sums(np.zeros(k, np.int64), np.zeros(k, np.bool_), sums, mass, magic, mass_magic)
        self.changed = self._all.changed
        self._locks = [threading.Lock() for _ in range(min(threads, k))]

    def move(self, csr: CsrView, weights: Array, moves: Array, count: int, thread: int) -> None:
        """Carry out the first `count` of `assign_block`'s moves."""
        k, stripes, picks = len(self.changed), len(self._locks), np.empty(count, np.int32)
        for turn in range(stripes if count else 0):
            stripe = (thread + turn) % stripes
            with self._locks[stripe]:
                _move(
                    csr, weights, moves, stripe * k // stripes, (stripe + 1) * k // stripes, picks, self._all
                )

    def totals(self, moved: int, scored: int, rechecked: int) -> ClusterSums:
        counts, changed, sums, mass, *_ = self._all
        return ClusterSums(
            counts, sums, mass if mass.size else None, changed, moved, "cpu", scored, rechecked
        )


def _add(code: Code, terms: Value, columns: Value, magic: Buffer, sums: Buffer) -> None:
    for limb, wholes in split(code, terms, code.index(0), sums.shape[0], magic):
        with code.when(~(~wholes.equals(0)).mask_bits().equals(0)):  # counts leave whole limbs empty
            for lane in range(terms.lanes):
                column = columns.lane(lane)
                sums[limb].store(column, sums[limb].load(column) + wholes.lane(lane))


@vector_code()
def _add_row(code: Code, csr: Any, row: Value, weight: Value, cluster: Value, to: Any) -> None:
    """Splitting is symmetric, so a negative weight takes away exactly what its opposite added."""
    for values, columns in Row(code, csr, row).parts(WIDE_LANES):
        _add(code, values.to(F64) * weight, columns, to.magic, to.sums[cluster])
    _add(code, weight.spread(1), code.counting(1), to.mass_magic, to.mass[cluster])


@kernel
def _move(csr: CsrView, weights: Array, moves: Array, first: int, last: int, picks: Array, to: _Sums) -> None:
    for side in range(1, 3):
        sign, picked = 2 * side - 3, 0
        for at in range(len(picks)):
            picks[picked] = at
            picked += (first <= moves[side, at]) & (moves[side, at] < last)
        for at in picks[:picked]:
            row, cluster = moves[0, at], moves[side, at]
            to.counts[cluster] += sign
            to.changed[cluster] = True
            _add_row(csr, row, sign * (weights[row] if len(weights) else 1.0), cluster, to)
