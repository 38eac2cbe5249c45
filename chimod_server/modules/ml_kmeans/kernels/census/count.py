"""Figures about clusters and centroids that come out the same on every machine."""

from __future__ import annotations

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.vector import F64, Buffer, Code, Value, Variable, vector_code
from clio_client.contract.blocks import Array

COST, MASS, REACH, ROW = range(4)  # the columns of a census
LANES = 16


@kernel
def count_in(
    labels: Array, distances: Array, weights: Array, first: int, scales: tuple[float, float], out: Array
) -> None:
    """REACH is a distance's bits, which order as it does. Of equally far rows, the first is kept."""
    for row in range(len(labels)):
        cluster, weight = labels[row], weights[row] if len(weights) else 1.0
        out[cluster, COST] += np.int64(distances[row] * weight * scales[0])
        out[cluster, MASS] += np.int64(weight * scales[1])
        reach, known = np.float64(distances[row]).view(np.int64), out[cluster, REACH]
        if weight and (reach > known or (reach == known and first + row < out[cluster, ROW])):
            out[cluster, REACH], out[cluster, ROW] = reach, first + row


@vector_code(types.float64)
def _squared_shift(code: Code, old: Buffer, new: Buffer) -> Value:
    total = Variable(code.constant(F64, 0, LANES))
    for at, mask in code.masked_strips(old.shape[0] * old.shape[1], LANES):
        gap = new.load(at, LANES, mask).to(F64) - old.load(at, LANES, mask).to(F64)
        total.value += gap * gap
    return total.value.total()


@kernel
def squared_shift(old: Array, new: Array) -> float:
    """The sum of the squared differences of two C-contiguous tables."""
    shift: float = _squared_shift(old, new)
    return shift
