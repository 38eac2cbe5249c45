"""Exact sums of the clusters, shared by all workers: a copy for each would cost k x dims a pass to merge."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.modules.ml_kmeans.kernels.assigner import Totals
from chimod_server.modules.ml_kmeans.kernels.limbs import limbs_for
from chimod_server.modules.ml_kmeans.kernels.runs import Runs
from chimod_server.modules.ml_kmeans.kernels.table.exact import row_of
from chimod_server.passes.rows import RowsInfo
from clio_client.contract.blocks import Array


class SharedSums:
    """Clusters are dealt into stripes, each with a lock, so that workers seldom wait for one another."""

    def __init__(self, info: RowsInfo, k: int, summing: bool, workers: int) -> None:
        self._magic = tuple(limbs.magic for limbs in limbs_for(info))
        self._weighted = summing and info.weights is not None
        self.counts, self.changed = np.zeros(k, np.int64), np.zeros(k, np.bool_)
        self._sums = np.zeros((k, len(self._magic[0]) * summing, info.dims), np.int64)
        self._mass = np.zeros((k, len(self._magic[1]) * self._weighted, 1), np.int64)
        self._locks = [threading.Lock() for _ in range(min(workers, k))]

    def move(self, runs: Runs, weights: Array, old: Array, new: Array, worker: int) -> int:
        """Move the rows whose labels differ, and count them. An old label of -1 is no cluster."""
        moved, k, stripes = np.flatnonzero(old != new), len(self.counts), len(self._locks)
        arrays = weights, self.counts, self.changed
        for turn in range(stripes if len(moved) else 0):
            stripe = (worker + turn) % stripes
            span = stripe * k // stripes, (stripe + 1) * k // stripes
            with self._locks[stripe]:
                _move(runs, moved, old, new, *span, *arrays, self._magic, self._sums, self._mass)
        return len(moved)

    def totals(self, moved: int, scored: int, rechecked: int) -> Totals:
        mass = self._mass if self._weighted else None
        return Totals(self.counts, self._sums, mass, self.changed, moved, "cpu", scored, rechecked)


@part
def _add(value: float, sign: int, magic: Array, sums: Array, cluster: int, column: int) -> None:
    for limb in range(sums.shape[1] - 1, -1, -1):
        shifted: Any = np.float64(value + magic[limb])
        value -= shifted - magic[limb]
        sums[cluster, limb, column] += sign * (
            shifted.view(np.int64) - np.float64(magic[limb]).view(np.int64)
        )


@kernel
def _move(
    runs: Runs,
    moved: Array,
    old: Array,
    new: Array,
    first: int,
    last: int,
    weights: Array,
    counts: Array,
    changed: Array,
    magic: tuple[Array, ...],
    sums: Array,
    mass: Array,
) -> None:
    for at in moved:
        row, columns = row_of(runs, at)
        weight = weights[at] if len(weights) else 1.0
        for sign in range(-1, 2, 2):
            cluster = new[at] if sign > 0 else old[at]
            if not first <= cluster < last:
                continue
            counts[cluster] += sign
            changed[cluster] = True
            _add(weight, sign, magic[1], mass, cluster, 0)
            for i in range(len(row) if sums.shape[1] else 0):
                _add(row[i] * weight, sign, magic[0], sums, cluster, np.uint32(columns[i]))  # type: ignore[arg-type]
