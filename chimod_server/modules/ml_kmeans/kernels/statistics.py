"""Figures about clusters and centroids that come out the same on every machine."""

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.lanes import LANES
from chimod_server.devices.cpu.vector import F64, Buffer, Code, Value, Variable, vector_code
from clio_client.contract.blocks import Array

COST, MASS, RADIUS, ROW = range(4)  # the columns of a table of cluster statistics


@kernel
def count_in(
    labels: Array, distances: Array, weights: Array, first: int, scales: tuple[float, float], out: Array
) -> None:
    """RADIUS is a distance's bits, which order as it does. Of equally far rows, the first is kept."""
    for row in range(len(labels)):
        cluster, weight = labels[row], weights[row] if len(weights) else 1.0
        out[cluster, COST] += np.int64(distances[row] * weight * scales[0])
        out[cluster, MASS] += np.int64(weight * scales[1])
        radius, known = np.float64(distances[row]).view(np.int64), out[cluster, RADIUS]
        if weight and (radius > known or (radius == known and first + row < out[cluster, ROW])):
            out[cluster, RADIUS], out[cluster, ROW] = radius, first + row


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
