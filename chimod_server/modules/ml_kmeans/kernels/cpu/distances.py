"""Distances as the numerical contract defines them, and their exact sum."""

from __future__ import annotations

import math
from typing import Any

from numba import types

from chimod_server.devices.cpu.crew import Crew, shared
from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.lanes import transposed
from chimod_server.devices.cpu.vector import F64, I32, I64, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.cpu.norms import Norm
from chimod_server.modules.ml_kmeans.kernels.limbs import TALLY_BITS
from clio_client.contract.blocks import Array

SIDE = 8  # rows, and columns, in a square of terms
TALLIED = 1024  # values at a time, so that they stay in cache and an outlier costs few of them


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


def _write_distances(
    code: Code, norm: Norm, rows: Buffer, centroids: Buffer, labels: Buffer, out: Buffer
) -> None:
    count = rows.shape[0]
    with code.loop(0, count, SIDE) as at:
        picks = [(at + i).min(count - 1) for i in range(SIDE)]
        pairs = [(rows[pick], centroids[labels.load(pick)]) for pick in picks]
        live = code.counting(SIDE) < (count - at).min(SIDE).to(I32)
        out.store(at, _side_by_side(norm, pairs, rows[at + 2 * SIDE]), live)


_exact_distances = vector_code()(_write_distances)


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
def write_nearest(crew: Crew, norm: Any, rows: Array, centroids: Array, labels: Array, out: Array) -> None:
    """Each row's label and distance, from all its distances and with no filter."""
    for start in shared(crew, len(rows), 2 * SIDE):
        for at in range(start, min(start + 2 * SIDE, len(rows))):
            _nearest(norm, rows[at], centroids, labels[at:], out[at:])


def _tally(code: Code, values: Buffer, count: Value, weights: Buffer, tally: Buffer) -> None:
    """One digit at a time, from the lowest that any term reaches to the highest: seldom more than four."""

    def terms(at: Value, live: Value) -> tuple[Value, Value]:
        """The place of each term's last bit, and its significant bits."""
        term = Variable(values.load(at, SIDE, live))
        with code.when(~weights.shape[0].equals(0)):
            term.value *= weights.load(at, SIDE, live)
        bits = abs(term.value).view(I64)
        place = ((bits >> 52) - 1).max(0)
        return place, bits - (place << 52)

    lowest, highest = Variable(code.constant(I64, 2047, SIDE)), Variable(code.constant(I64, 0, SIDE))
    for at, live in code.padded_strips(count, SIDE):
        place, bits = terms(at, live)
        lowest.value = bits.equals(0).where(lowest.value, lowest.value.min(place))
        highest.value = highest.value.max(place)
    first, last = lowest.value.folded(Value.min), highest.value.folded(Value.max) + 52
    with code.loop(first / TALLY_BITS, last / TALLY_BITS + 1) as digit:
        total = Variable(code.constant(I64, 0, SIDE))
        for at, live in code.padded_strips(count, SIDE):
            place, bits = terms(at, live)
            shift = place - digit * TALLY_BITS
            total.value += (shift < 0).where(
                bits >> (shift * -1).min(63), bits << shift.min(63)
            ) & 2**TALLY_BITS - 1
        tally.store(digit, tally.load(digit) + total.value.total())


_tally_all = vector_code()(_tally)


@kernel
def add_to_tally(values: Array, weights: Array, tally: Array) -> None:
    """Add fewer than 2**30 values, none negative, each times its weight unless `weights` is empty."""
    for start in range(0, len(values), TALLIED):
        _tally_all(values[start:], min(TALLIED, len(values) - start), weights[start:], tally)


@vector_code()
def read_out(code: Code, view: Any, weights: Buffer, slots: Buffer, answers: Any, tally: Buffer) -> None:
    """Write the labels and distances of a tile, and add up what they cost."""
    count = view.rows.shape[0]
    with code.loop(0, count) as row:
        answers.labels.store(row, view.centroids.ids.load(slots.load(row)))
    _write_distances(code, view.norm, view.rows, view.centroids.exact, answers.labels, answers.distances)
    _tally(code, answers.distances, count, weights, tally)
