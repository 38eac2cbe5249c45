"""Distances as the numerical contract defines them, and their exact sum."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.vector import F64, Buffer, Code, Value, Variable, transposed, vector_code
from chimod_server.modules.ml_kmeans.kernels.cpu.norms import Norm
from chimod_server.modules.ml_kmeans.kernels.limbs import TALLY_BITS
from clio_client.contract.blocks import Array

SIDE = 8  # rows, and columns, in a square of terms


@vector_code(types.float64)
def exact_distance(code: Code, norm: Norm, row: Buffer, centroid: Buffer) -> Value:
    total = Variable(code.constant(F64, 0))
    with code.loop(0, row.shape[0]) as column:
        total.value += norm.term(row.load(column).to(F64) - centroid.load(column).to(F64))
    return total.value


@vector_code()
def _exact_distances(
    code: Code, norm: Norm, rows: Buffer, centroids: Buffer, labels: Buffer, out: Buffer
) -> None:
    """`exact_distance` for eight rows at once. Each must add in column order, so the terms are transposed."""
    count, dims = rows.shape
    with code.loop(0, count, SIDE) as at:
        picks = [(at + i).min(count - 1) for i in range(SIDE)]
        pairs = [(rows[pick], centroids[labels.load(pick)]) for pick in picks]
        totals = Variable(code.constant(F64, 0, SIDE))
        ahead = rows[at + 2 * SIDE]
        for column, mask in code.masked_strips(dims, SIDE):
            ahead.prefetch(column * SIDE, SIDE * SIDE)
            gaps = [x.load(column, SIDE, mask).to(F64) - c.load(column, SIDE, mask).to(F64) for x, c in pairs]
            for terms in transposed([norm.term(gap) for gap in gaps]):
                totals.value += terms
        for lane, pick in enumerate(picks):
            out.store(pick, totals.value.lane(lane))


@kernel
def exact_distances(norm: Any, rows: Array, centroids: Array, labels: Array, out: Array) -> None:
    """Each row's distance to the centroid of its label."""
    _exact_distances(norm, rows, centroids, labels, out)


@kernel
def add_to_tally(values: Array, weights: Array, tally: Array) -> None:
    """Add fewer than 2**30 values, none negative, each times its weight unless `weights` is empty."""
    for i in range(len(values)):
        bits: Any = np.float64(values[i] * weights[i] if len(weights) else values[i]).view(np.int64)
        place = max((bits >> 52 & 2047) - 1, 0)
        mantissa = (bits & 0x7FFFFFFFFFFFFFFF) - (place << 52)
        digit, shift = np.uint64(place // TALLY_BITS), place % TALLY_BITS
        rest = mantissa >> (TALLY_BITS - shift)
        tally[digit] += mantissa << shift & 0xFFFFFFFF
        tally[digit + np.uint64(1)] += rest & 0xFFFFFFFF
        tally[digit + np.uint64(2)] += rest >> TALLY_BITS
