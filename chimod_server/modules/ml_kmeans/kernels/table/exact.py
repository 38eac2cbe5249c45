"""The contract's distance from a row's non-zeros alone.

The columns that a row lacks add the centroid's sum over all columns, less that over the row's. Both sums are
exact, so nothing is lost when a column far from zero dominates them.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.devices.cpu.vector import F64, I1, I32, I64, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.runs import Runs
from chimod_server.modules.ml_kmeans.kernels.table.divergences import Divergence, Norm
from chimod_server.modules.ml_kmeans.kernels.table.records import (
    DIGIT_BITS,
    HIGH,
    LOW,
    NONZEROS,
    SHORT,
    WIDE,
    Centroids,
    Scratch,
)
from clio_client.contract.blocks import Array


def _deposit(code: Code, terms: Value, low: Value, high: Value, magic: Buffer, lanes: Buffer) -> None:
    rest = Variable(terms)
    with code.loop(low, high) as done:
        digit = high - 1 - (done - low)
        constant = magic.load(digit)
        shifted = rest.value + constant
        rest.value -= shifted - constant
        lanes[digit].store(0, lanes[digit].load(0, WIDE) + (shifted.view(I64) - constant.view(I64)))


def _withdraw(code: Code, low: Value, high: Value, lanes: Buffer, digits: Buffer) -> None:
    with code.loop(low, high) as digit:
        digits.store(digit, lanes[digit].load(0, WIDE).total())
        lanes[digit].store(0, code.constant(I64, 0, WIDE))


def _fold(vector: Value, pick: Any) -> Value:
    result = vector.lane(0)
    for lane in range(1, vector.lanes):
        result = pick(result, vector.lane(lane))
    return result


@vector_code(types.float64)
def _describe(code: Code, divergence: Divergence, old: Buffer, to: Any, at: Value, scratch: Any) -> Value:
    """Fill in what `to` holds for one centroid. Return a bound on its move: zero only if there was none."""
    new, facts, dims = to.exact[at], to.facts[at], old.shape[0]
    offset, moved, largest = (Variable(code.constant(F64, 0, WIDE)) for _ in range(3))
    smallest = Variable(code.constant(F64, np.inf, WIDE))
    nonzeros, changes = Variable(code.index(0)), Variable(code.index(0))
    for column, mask in code.masked_strips(dims, WIDE):
        c, before = (vector.load(column, WIDE, mask).to(F64) for vector in (new, old))
        offset.value += divergence.offset(c) if mask is None else mask.where(divergence.offset(c), 0)
        absent = divergence.absent(c)
        largest.value = largest.value.max(absent)
        smallest.value = smallest.value.min((~absent.equals(0)).where(absent, np.inf))
        nonzeros.value += (~c.equals(0)).mask_bits().call("ctpop")
        changes.value |= (~c.equals(before)).mask_bits()
        if isinstance(divergence, Norm):
            moved.value += divergence.term(c, before)
    top = _fold(largest.value, Value.max)
    low = ((_fold(smallest.value, Value.min).min(top).view(I64) >> 52).max(1) - 1) / DIGIT_BITS
    high = ((top.view(I64) >> 52) + 52) / DIGIT_BITS + 1
    for item, value in ((LOW, low), (HIGH, high), (NONZEROS, nonzeros.value)):
        facts.store(item, value)
    to.offsets.store(at, offset.value.total())

    listed = Variable(code.index(0))
    for column, mask in code.masked_strips(dims, WIDE):
        c = new.load(column, WIDE, mask).to(F64)
        _deposit(code, divergence.absent(c), low, high, to.magic, scratch.lanes)
        if isinstance(divergence, Norm):
            bits = (~c.equals(0)).mask_bits()
            with code.when((nonzeros.value <= SHORT) & ~bits.equals(0)):
                for lane in range(WIDE):
                    to.supports[at].store(listed.value, (column + lane).to(I32))
                    listed.value += bits >> lane & 1
    _withdraw(code, low, high, scratch.lanes, to.digits[at])

    drift = code.constant(F64, np.inf)
    if isinstance(divergence, Norm):
        drift = divergence.root(moved.value.total()) * (1 + 2.0**-20) + 2.0**-500
    return (~changes.value.equals(0)).where(drift, 0)


@kernel
def describe(
    divergence: Any, old: Array, to: Centroids, start: int, stop: int, scratch: Scratch, drifts: Array
) -> None:
    for at in range(start, stop):
        drifts[at] = _describe(divergence, old[at], to, at, scratch)


@vector_code(types.float64)
def _present(
    code: Code, divergence: Divergence, row: Buffer, columns: Buffer, centroids: Any, at: Value, scratch: Any
) -> Value:
    """The row's terms, added in order. Leaves the sum of `absent` over its columns in `scratch.digits`."""
    low, high = (centroids.facts[at].load(item) for item in (LOW, HIGH))
    total = Variable(code.constant(F64, 0))
    with code.loop(0, row.shape[0], WIDE) as first:
        mask = code.counting(WIDE) < (row.shape[0] - first).to(I32)
        x = row.load(first, WIDE, mask).to(F64)
        c = centroids.exact[at].gather(columns.load(first, WIDE, mask)).to(F64)
        present = ~x.equals(0)  # a stored zero counts as any other
        terms = present.where(divergence.term(x, c), 0)
        for lane in range(WIDE):
            total.value += terms.lane(lane)
        _deposit(code, present.where(divergence.absent(c), 0), low, high, centroids.magic, scratch.lanes)
    _withdraw(code, low, high, scratch.lanes, scratch.digits)
    return total.value


@vector_code(types.int64)
def _bit_length(code: Code, number: Value) -> Value:
    return code.index(64) - number.made(code.builder.ctlz(number.ir, I1(0)))


@part
def distance(
    divergence: Any, row: Array, columns: Array, centroids: Centroids, at: int, scratch: Scratch
) -> float:
    present: float = _present(divergence, row, columns, centroids, at, scratch)
    digits, low, place = scratch.digits, centroids.facts[at, LOW], centroids.facts[at, HIGH]
    whole = 0
    for digit in range(low, place):
        whole += centroids.digits[at, digit] - digits[digit]
        digits[digit], whole = whole & (2**DIGIT_BITS - 1), whole >> DIGIT_BITS
    # The top 62 bits, made odd if any below are set, round to float64 as the whole number would.
    left = 0
    while place > low and not left:
        place -= 1
        left = max(0, _bit_length(whole) + DIGIT_BITS - 62)
        whole = whole << (DIGIT_BITS - left) | digits[place] >> left
    below = digits[place] & ((1 << left) - 1)
    for digit in range(low, place):
        below |= digits[digit]
    unit: float = centroids.magic[place] / (1.5 * 2.0**52)
    return present + float(whole | (below != 0)) * float(1 << left) * unit


@vector_code(types.float64)
def _norm_term(code: Code, divergence: Divergence, x: Value, c: Value) -> Value:
    return divergence.term(x.to(F64), c.to(F64)) if isinstance(divergence, Norm) else code.constant(F64, 0)


@part
def dense_distance(divergence: Any, row: Array, columns: Array, centroids: Centroids, at: int) -> float:
    """What the dense form of the row would get, from a short centroid. Columns that both lack add nothing."""
    centroid, support = centroids.exact[at], centroids.supports[at, : centroids.facts[at, NONZEROS]]
    total, mine, theirs = 0.0, 0, 0
    while mine < len(row) or theirs < len(support):
        ours = columns[mine] if mine < len(row) else len(centroid)
        other = support[theirs] if theirs < len(support) else len(centroid)
        total += _norm_term(divergence, row[mine] if ours <= other else 0.0, centroid[min(ours, other)])
        mine, theirs = mine + (ours <= other), theirs + (other <= ours)
    return total


@part
def row_of(runs: Runs, at: int) -> tuple[Array, Array]:
    start, stop = runs.starts[at], runs.starts[at + 1]
    return runs.data[start:stop], runs.columns[start * runs.sparse :]


@kernel
def distances(
    divergence: Any, runs: Runs, centroids: Centroids, labels: Array, scratch: Scratch, out: Array
) -> None:
    for at in range(len(out)):
        row, columns = row_of(runs, at)
        out[at] = distance(divergence, row, columns, centroids, np.int64(labels[at]), scratch)  # type: ignore[arg-type]
