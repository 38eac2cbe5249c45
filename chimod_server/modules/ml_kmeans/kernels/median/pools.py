"""A cluster's medians, a strip of sixteen columns at a time.

A large cluster keeps a *pool* for each column: its values within a bracket around the median, and the weight
on either side. A row that leaves is entered again with its weight negated. While the median stays within
the bracket, only the moved rows are read. A small cluster is searched where its rows lie.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.devices.cpu.lanes import LANES
from chimod_server.devices.cpu.vector import I8, I32, I64, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.median.search import Bracket, any_lane, search
from clio_client.contract.blocks import Array

AHEAD = 24  # rows that are asked for before they are needed
UNDER, UPTO_LOW, UPTO_HIGH, FILLED = range(4)  # the items of `Pools.totals`


class Members(NamedTuple):
    """Rows by cluster."""

    rows: Array  # int32, with AHEAD to spare
    starts: Array  # (k + 1,) int64


class Data(NamedTuple):
    rows: Array
    weights: Array  # (rows,) int64; or empty int8, if each is one
    masses: Array  # (k,) int64: the clusters' weights
    slacks: Array  # (k,) int64: twice the most that rounding the weights can have changed any sum of them


class Pools(NamedTuple):
    values: Array  # (strips, entries, LANES)
    weights: Array  # the same shape, in the type of `Data.weights`
    starts: Array  # (k + 1,) int64: each cluster's entries; none for a small one
    samples: Array  # (k,) int64: the rows to look at for a bracket
    shares: Array  # (k,) float64: how much of the weight it should hold on each side
    ends: Array  # (k * strips, 2, LANES): the brackets
    totals: Array  # (k * strips, 4, LANES) int32, or int64 if there are weights
    ready: Array  # (k * strips,) bool


class _Strip:
    """Some columns of the listed rows."""

    def __init__(self, code: Code, data: Any, members: Buffer, strip: Value) -> None:
        self._code, self._data, self._members, self._first = code, data, members, strip * LANES
        self._mask = code.counting(LANES) < (data.rows.shape[1] - self._first).to(I32)
        self.plain = bool(data.weights.kind == I8)
        self.kind = I32 if self.plain else I64

    def values(self, at: Value) -> Value:
        values: Value = self._row(at).load(self._first, LANES, self._mask)
        return values

    def value(self, at: Value, lane: Value) -> Value:
        return self._row(at).load(self._first + lane)

    def weight(self, at: Value) -> Value:
        return self._code.constant(I32, 1) if self.plain else self._data.weights.load(self._members.load(at))

    def prefetch(self, at: Value) -> None:
        self._row(at).prefetch(self._first, LANES)
        self._row(at).prefetch(self._first + (LANES - 1))  # a strip need not start on a cache line

    def _row(self, at: Value) -> Buffer:
        row: Buffer = self._data.rows[self._members.load(at)]
        return row


@vector_code()
def _search_rows(
    code: Code, data: Any, members: Buffer, step: Value, strip: Value, targets: Buffer, out: Buffer
) -> None:
    """Search every `step`-th member. `out[0]` comes in as a guess."""
    rows, count = _Strip(code, data, members, strip), members.shape[0]
    low, high = (Variable(rows.values(code.index(0))) for _ in range(2))
    total = Variable(code.constant(rows.kind, 0))

    def places() -> Iterator[Value]:
        with code.loop(0, (count + step - 1) / step) as number:
            yield number * step

    for at in places():
        rows.prefetch((at + step * AHEAD).min(count - 1))
        low.value, high.value = rows.values(at).min(low.value), rows.values(at).max(high.value)
        total.value += rows.weight(at)
    none = code.constant(rows.kind, 0, LANES)
    pair = [Bracket(targets.load(i), low.value, high.value, none, none + total.value) for i in range(2)]
    entries = lambda: ((rows.values(at), rows.weight(at)) for at in places())  # noqa: E731
    search(code, entries, pair, none, out[0].load(0, LANES), rows.plain, out)


@vector_code(types.boolean)
def _search_pool(
    code: Code, values: Buffer, weights: Buffer, ends: Buffer, totals: Buffer, targets: Buffer, out: Buffer
) -> Value:
    """False if an answer lies outside its bracket."""
    low, high = (ends[i].load(0, LANES) for i in range(2))
    under, base, upto, filled = (totals[i].load(0, LANES) for i in range(4))
    pair = [Bracket(targets.load(i), low, high, under, upto) for i in range(2)]

    def entries() -> Iterator[tuple[Value, Value]]:
        with code.loop(0, filled.folded(Value.max)) as at:
            value = (at.to(filled.kind) < filled).where(values[at].load(0, LANES), high)
            yield value, weights[at].load(0, LANES).to(base.kind)

    inside = ~any_lane((pair[0].target <= under) | (upto < pair[1].target))
    with code.when(inside):
        search(code, entries, pair, base, out[0].load(0, LANES), False, out)
    return inside


@vector_code(types.boolean)
def _enter(
    code: Code,
    data: Any,
    members: Buffer,
    sign: Value,
    strip: Value,
    values: Buffer,
    weights: Buffer,
    ends: Buffer,
    totals: Buffer,
    marks: Buffer,
) -> Value:
    """Enter rows in a pool. False if it has no room for them."""
    rows, count, sign = _Strip(code, data, members, strip), members.shape[0], sign.to(totals.kind)
    low, high = (ends[i].load(0, LANES) for i in range(2))
    sums = [Variable(totals[i].load(0, LANES)) for i in (UNDER, UPTO_LOW, UPTO_HIGH)]
    longest = Variable(code.index(0))
    # A bit for each of 64 rows marks the values to keep, so that copying them takes few branches.
    with code.loop(0, count, 64) as first:
        bits = Variable(code.constant(I64, 0, LANES))
        with code.loop(first, (first + 64).min(count)) as at:
            rows.prefetch(at + AHEAD)
            value, weight = rows.values(at), rows.weight(at) * sign
            for total, counted in zip(sums, (value < low, value <= low, value <= high), strict=True):
                total.value += counted.where(weight, 0)
            bits.value |= ((low < value) & (value < high)).where(code.index(1) << at - first, 0)
        marks.store(0, bits.value)
        with code.loop(0, (data.rows.shape[1] - strip * LANES).min(LANES)) as lane:
            left, start = Variable(marks.load(lane)), code.index(totals[FILLED].load(lane))
            stop = start + left.value.call("ctpop")
            totals[FILLED].store(lane, stop.to(totals.kind))
            longest.value = longest.value.max(stop)
            with code.loop(start, stop.min(values.shape[0])) as entry:
                at = first + (~left.value & left.value - 1).call("ctpop")
                left.value &= left.value - 1
                values[entry].store(lane, rows.value(at, lane))
                weights[entry].store(lane, (rows.weight(at) * sign).to(weights.kind))
    for item, total in enumerate(sums):
        totals[item].store(0, total.value)
    return longest.value <= values.shape[0]


@part
def _select(data: Data, members: Array, step: int, strip: int, targets: Array, out: Array) -> None:
    _search_rows(data, members, step, strip, targets, out)


@part
def _restart(
    data: Data,
    members: Array,
    pools: Pools,
    item: int,
    cluster: int,
    strip: int,
    targets: Array,
    guess: Array,
) -> bool:
    """Empty a pool, and take its bracket from a sample."""
    step, mass = max(1, len(members) // pools.samples[cluster]), 0
    for at in range(0, len(members), step):
        mass += data.weights[members[at]] if len(data.weights) else 1
    targets[0] = int(mass * (0.5 - pools.shares[cluster])) + 1
    targets[1] = int(mass * (0.5 + pools.shares[cluster])) + 1
    for lane in range(LANES):
        pools.ends[item, 0, lane] = guess[lane]
        for total in range(4):
            pools.totals[item, total, lane] = 0
    if mass:
        _select(data, members, step, strip, targets, pools.ends[item])
    return mass > 0


@kernel
def update_strips(
    data: Data,
    pools: Pools,
    items: Array,
    joined: Members,
    left: Members,
    afresh: bool,
    scratch: Array,
    found: Array,
    medians: Array,
) -> None:
    """Find the medians of some items, each `cluster * strips + strip`. `medians` come in as guesses.

    If `afresh`, then `joined` lists all of each cluster's rows, and a median that rounded weights leave
    undecided becomes NaN. Otherwise a pool that cannot answer is marked as not ready.
    """
    strips, targets, sample_targets, marks = len(pools.values), scratch[:2], scratch[2:4], scratch[4:]
    for item in items:
        cluster, strip = item // strips, item % strips
        out = medians[cluster, strip * LANES : (strip + 1) * LANES]
        members = joined.rows[joined.starts[cluster] : joined.starts[cluster + 1]]
        mass, slack = data.masses[cluster], data.slacks[cluster]
        targets[0], targets[1] = (mass - slack + 1) // 2, (mass + slack) // 2 + 1
        for lane in range(len(out)):
            found[0, lane] = out[lane]

        first, last = pools.starts[cluster], pools.starts[cluster + 1]
        values, weights = pools.values[strip, first:last], pools.weights[strip, first:last]
        ends, totals = pools.ends[item], pools.totals[item]
        pooled = mass > slack and first < last
        if pooled and afresh:
            pooled = _restart(data, members, pools, item, cluster, strip, sample_targets, found[0])
        for sign in range(1, -1 if afresh else -2, -2):
            rows = members if sign > 0 else left.rows[left.starts[cluster] : left.starts[cluster + 1]]
            pooled = pooled and _enter(data, rows, sign, strip, values, weights, ends, totals, marks)
        pooled = pools.ready[item] = pooled and _search_pool(values, weights, ends, totals, targets, found)
        if not pooled and not afresh:
            continue
        if not pooled and mass > slack:
            _select(data, members, np.int64(1), strip, targets, found)  # type: ignore[arg-type]
        for lane in range(len(out)):
            low, high = np.float64(found[0, lane]), np.float64(found[1, lane])
            out[lane] = (low + high) / 2 + 0.0 if mass > slack and (low == high or not slack) else np.nan


@kernel
def group(labels: Array, rows: Array, cursors: Array, steps: Array, out: Array) -> None:
    """Put each of `rows` (every row, if it is empty) at its label's cursor, which moves on by its step."""
    for at in range(len(labels)):
        label = np.uint32(labels[at])
        out[np.uint64(cursors[label])] = rows[at] if len(rows) else at
        cursors[label] += steps[label]
