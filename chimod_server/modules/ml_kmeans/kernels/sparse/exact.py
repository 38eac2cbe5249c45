"""The contract's distance from a row's non-zeros alone.

The columns that a row lacks add the centroid's sum over all columns, less that over the row's. Both sums are
exact, so nothing is lost when a column far from zero dominates them.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.devices.cpu.lanes import WIDE_LANES
from chimod_server.devices.cpu.vector import F64, I1, I32, I64, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.sparse.divergences import Divergence, Norm
from chimod_server.modules.ml_kmeans.kernels.sparse.records import (
    DIGIT_BITS,
    HIGH,
    LOW,
    NONZEROS,
    SHORT,
    Centroids,
    Scratch,
)
from chimod_server.modules.ml_kmeans.kernels.sparse.row import Row
from chimod_server.numerics.csr_view import CsrView
from clio_client.contract.blocks import Array


def split(code: Code, terms: Value, low: Value, high: Value, magic: Buffer) -> Iterator[tuple[Value, Value]]:
    """Yield each limb from `high - 1` down to `low`, with the terms' whole numbers in it. See `Limbs`."""
    rest = Variable(terms)
    with code.loop(low, high) as done:
        limb = high - 1 - (done - low)
        constant = magic.load(limb)
        shifted = rest.value + constant
        rest.value -= shifted - constant
        yield limb, shifted.view(I64) - constant.view(I64)


def _deposit(code: Code, terms: Value, low: Value, high: Value, magic: Buffer, lanes: Buffer) -> None:
    for digit, wholes in split(code, terms, low, high, magic):
        lanes[digit].store(0, lanes[digit].load(0, WIDE_LANES) + wholes)


def _withdrawn(code: Code, low: Value, high: Value, lanes: Buffer) -> Iterator[tuple[Value, Value]]:
    with code.loop(low, high) as digit:
        yield digit, lanes[digit].load(0, WIDE_LANES).total()
        lanes[digit].store(0, code.constant(I64, 0, WIDE_LANES))


def _sum_up(code: Code, divergence: Divergence, centroids: Any, at: Value, scratch: Any) -> None:
    """Work out a centroid's digits and support, unless that has been done. Most passes need few.

    Threads may do this at the same time: they write only final values, and last the one that says so.
    """
    summary, centroid = centroids.summary[at], centroids.exact[at]

    def parts() -> Iterator[tuple[Value, Value]]:
        with code.loop(0, centroid.shape[0], WIDE_LANES) as column:
            mask = code.counting(WIDE_LANES) < (centroid.shape[0] - column).to(I32)
            yield column, centroid.load(column, WIDE_LANES, mask).to(F64)

    with code.when(summary.load(HIGH).equals(0)):
        largest, smallest = (Variable(code.constant(F64, first, WIDE_LANES)) for first in (0, np.inf))
        for _, c in parts():
            absent = divergence.absent(c)
            largest.value = absent.max(largest.value)
            smallest.value = (~absent.equals(0)).where(absent, np.inf).min(smallest.value)
        top = largest.value.folded(Value.max)
        low = ((smallest.value.folded(Value.min).min(top).view(I64) >> 52).max(1) - 1) / DIGIT_BITS
        high = ((top.view(I64) >> 52) + 52) / DIGIT_BITS + 1
        listed = Variable(code.index(0))
        for column, c in parts():
            _deposit(code, divergence.absent(c), low, high, centroids.magic, scratch.lanes)
            bits = Variable((summary.load(NONZEROS) <= SHORT).where((~c.equals(0)).mask_bits(), 0))
            with code.loop(0, bits.value.call("ctpop")):
                lane = (~bits.value & bits.value - 1).call("ctpop")
                centroids.supports[at].store(listed.value, (column + lane).to(I32))
                bits.value &= bits.value - 1
                listed.value += 1
        for digit, deposited in _withdrawn(code, low, high, scratch.lanes):
            centroids.digits[at].store(digit, deposited)
        summary.store(LOW, low)
        code.builder.fence("release")
        summary.store(HIGH, high)
    code.builder.fence("acquire")


@vector_code(types.float64)
def distance(
    code: Code, divergence: Divergence, csr: Any, row: Value, centroids: Any, at: Value, scratch: Any
) -> Value:
    _sum_up(code, divergence, centroids, at, scratch)
    low, high = (centroids.summary[at].load(item) for item in (LOW, HIGH))
    total = Variable(code.constant(F64, 0))
    for x, columns in Row(code, csr, row).parts(WIDE_LANES):
        c = centroids.exact[at].gather(columns).to(F64)
        present = ~x.equals(0)  # a stored zero is like any other
        terms = present.where(divergence.term(x.to(F64), c), 0)
        for lane in range(WIDE_LANES):
            total.value += terms.lane(lane)
        _deposit(code, present.where(divergence.absent(c), 0), low, high, centroids.magic, scratch.lanes)
    carry = Variable(code.index(0))
    for digit, deposited in _withdrawn(code, low, high, scratch.lanes):
        carry.value += centroids.digits[at].load(digit) - deposited
        scratch.digits.store(digit, carry.value & 2**DIGIT_BITS - 1)
        carry.value = (carry.value & -(2**DIGIT_BITS)) / 2**DIGIT_BITS  # a shift that keeps the sign
    return total.value + _rounded(code, carry.value, scratch.digits, low, high, centroids.units)


def _rounded(code: Code, carry: Value, digits: Buffer, low: Value, high: Value, units: Buffer) -> Value:
    """The top 62 bits of a number, made odd if any below are set, round to float64 as the whole would."""
    whole, below, unit = Variable(carry), Variable(code.index(0)), Variable(units.load(high))
    with code.loop(low, high) as done:
        place = high - 1 - (done - low)
        digit = digits.load(place)
        room = (carry.made(code.builder.ctlz(whole.value.ir, I1(0))) - 2).min(DIGIT_BITS)
        left = room.like(DIGIT_BITS) - room
        whole.value = whole.value << room | digit >> left
        below.value |= digit & (left.like(1) << left) - 1
        unit.value = room.equals(0).where(unit.value, units.load(place) * (left.like(1) << left).to(F64))
    return (whole.value | (~below.value.equals(0)).to(I64)).to(F64) * unit.value


@vector_code(types.float64)
def _norm_term(code: Code, divergence: Divergence, x: Value, c: Value) -> Value:
    return divergence.term(x.to(F64), c.to(F64)) if isinstance(divergence, Norm) else code.constant(F64, 0)


@part
def dense_distance(divergence: Any, csr: CsrView, row: int, centroid: Array, support: Array) -> float:
    """What the sparse row's dense form gets from a centroid whose non-zeros are at `support`."""
    total, mine, stop, theirs = 0.0, csr.starts[row], csr.starts[row + 1], 0
    while mine < stop or theirs < len(support):  # columns that both lack add nothing
        ours = csr.columns[mine] if mine < stop else len(centroid)
        other = support[theirs] if theirs < len(support) else len(centroid)
        total += _norm_term(divergence, csr.data[mine] if ours <= other else 0.0, centroid[min(ours, other)])
        mine, theirs = mine + (ours <= other), theirs + (other <= ours)
    return total


@kernel
def distances(
    divergence: Any, csr: CsrView, centroids: Centroids, labels: Array, scratch: Scratch, out: Array
) -> None:
    for row in range(len(out)):
        out[row] = distance(divergence, csr, row, centroids, labels[row], scratch)
