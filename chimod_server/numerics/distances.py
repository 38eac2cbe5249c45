"""Distances as the numerical contract defines them."""

import math
from typing import Any

from numba import types

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.lanes import transposed
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.devices.cpu.vector import F64, I32, Buffer, Code, Value, Variable, vector_code
from chimod_server.numerics.norms import Norm
from clio_client.contract.blocks import Array

SIDE = 8  # rows, and columns, in a square of terms


@vector_code(types.float64)
def exact_distance(code: Code, norm: Norm, row: Buffer, centroid: Buffer) -> Value:
    total = Variable(code.constant(F64, 0))
    with code.loop(0, row.shape[0]) as column:
        total.value += norm.term(row.load(column).to(F64) - centroid.load(column).to(F64))
    return total.value


def _side_by_side(norm: Norm, pairs: list[tuple[Buffer, Buffer]], ahead: Buffer) -> Value:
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
        out.store(at, _side_by_side(norm, pairs, rows[at + 2 * SIDE]), live)


_exact_distances = vector_code()(write_distances)


@kernel
def exact_distances(norm: Any, rows: Array, centroids: Array, labels: Array, out: Array) -> None:
    """Each row's distance to the centroid of its label."""
    _exact_distances(norm, rows, centroids, labels, out)


@vector_code()
def _nearest(code: Code, norm: Norm, row: Buffer, centroids: Buffer, label: Buffer, distance: Buffer) -> None:
    """Lanes past the last centroid repeat it, under higher numbers that lose the tie."""
    k = centroids.shape[0]
    least, first = Variable(code.constant(F64, math.inf, SIDE)), Variable(code.constant(I32, 0, SIDE))
    with code.loop(0, k, SIDE) as at:
        pairs = [(row, centroids[(at + i).min(k - 1)]) for i in range(SIDE)]
        found = _side_by_side(norm, pairs, centroids[at + 2 * SIDE])
        first.value = (found < least.value).where(at.to(I32), first.value)
        least.value = found.min(least.value)
    distance.store(0, best := least.value.folded(Value.min))
    numbers = least.value.equals(best).where(first.value + code.counting(SIDE), k.to(I32))
    label.store(0, numbers.folded(Value.min))


@kernel
def write_nearest(team: Team, norm: Any, rows: Array, centroids: Array, labels: Array, out: Array) -> None:
    """Each row's label and distance, from all its distances and with no filter."""
    for start in parallel_for(team, len(rows), 2 * SIDE):
        for at in range(start, min(start + 2 * SIDE, len(rows))):
            _nearest(norm, rows[at], centroids, labels[at:], out[at:])
