"""Distances as the numerical contract defines them."""

from typing import Any

from numba import types

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.lanes import WIDE_LANES, transposed
from chimod_server.devices.cpu.vector import F64, I32, Buffer, Code, Value, Variable, vector_code
from chimod_server.numerics.norms import Norm
from clio_client.contract.blocks import Array

SIDE = WIDE_LANES  # rows, and columns, in a square of terms


@vector_code(types.float64)
def exact_distance(code: Code, norm: Norm, row: Buffer, centroid: Buffer) -> Value:
    total = Variable(code.constant(F64, 0))
    with code.loop(0, row.shape[0]) as column:
        total.value += norm.term(row.load(column).to(F64) - centroid.load(column).to(F64))
    return total.value


def side_by_side(norm: Norm, pairs: list[tuple[Buffer, Buffer]], ahead: Buffer) -> Value:
    """`exact_distance` for eight pairs. Each must add in column order, so the terms are transposed."""
    code = ahead.code
    totals = Variable(code.constant(F64, 0, SIDE))
    for column, mask in code.masked_strips(ahead.shape[0], SIDE):
        ahead.prefetch(column * SIDE, SIDE * SIDE)
        gaps = [x.load(column, SIDE, mask).to(F64) - c.load(column, SIDE, mask).to(F64) for x, c in pairs]
        for terms in transposed([norm.term(gap) for gap in gaps]):
            totals.value += terms
    return totals.value


def write_distances(
    code: Code, norm: Norm, rows: Buffer, centroids: Buffer, labels: Buffer, out: Buffer
) -> None:
    count = rows.shape[0]
    with code.loop(0, count, SIDE) as at:
        picks = [(at + i).min(count - 1) for i in range(SIDE)]
        pairs = [(rows[pick], centroids[labels.load(pick)]) for pick in picks]
        live = code.counting(SIDE) < (count - at).min(SIDE).to(I32)
        out.store(at, side_by_side(norm, pairs, rows[at + 2 * SIDE]), live)


_exact_distances = vector_code()(write_distances)


@kernel
def exact_distances(norm: Any, rows: Array, centroids: Array, labels: Array, out: Array) -> None:
    """Each row's distance to the centroid of its label."""
    _exact_distances(norm, rows, centroids, labels, out)
