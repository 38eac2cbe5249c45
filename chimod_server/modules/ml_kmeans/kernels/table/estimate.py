"""The filter: a row's score for every centroid at once, from the table's lines for its columns."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.vector import F32, F64, I32, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.table.divergences import Divergence, Norm
from chimod_server.modules.ml_kmeans.kernels.table.records import (
    CUTOFF,
    LANES,
    LEAST_OWN,
    MARGIN,
    SHORT,
    Table,
)
from clio_client.contract.blocks import Array

SIDE = 4  # centroids whose entries are written together; the table's width is a multiple of it
CHAINS = 4  # independent totals, to hide the latency of an addition
STRIP = 64  # lines of the table that are filled while they are in cache


@vector_code()
def _fill(
    code: Code, divergence: Divergence, centroids: Buffer, start: Value, stop: Value, entries: Buffer
) -> None:
    with code.loop(0, centroids.shape[0], SIDE) as first:
        sources = [centroids[(first + i).min(centroids.shape[0] - 1)] for i in range(SIDE)]
        with code.loop(start, stop, SIDE) as column:
            mask = code.counting(SIDE) < (stop - column).to(I32)
            a, b, c, d = (source.load(column, SIDE, mask) for source in sources)
            square = a.shuffled(range(2 * SIDE), b).shuffled(range(4 * SIDE), c.shuffled(range(2 * SIDE), d))
            square = divergence.entry(square.to(F64)).to(entries.kind)
            for line in range(SIDE):
                entries[column + line].store(first, square.shuffled(range(line, 4 * SIDE, SIDE)))


@kernel
def fill(divergence: Any, centroids: Array, first_strip: int, last_strip: int, table: Table) -> None:
    for strip in range(first_strip, last_strip):
        _fill(
            divergence, centroids, strip * STRIP, min((strip + 1) * STRIP, centroids.shape[1]), table.entries
        )


def _least(vector: Value) -> Value:
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = vector.shuffled(range(half)).min(vector.shuffled(range(half, 2 * half)))
    return vector.lane(0).to(F64)


@vector_code(types.int64)
def estimate(
    code: Code, divergence: Divergence, row: Buffer, columns: Buffer, table: Any, scratch: Any
) -> Value:
    """Fill in `scratch.lowers` and `scratch.verdict`. Return the nearest centroid, or -1 if in doubt."""
    kind, count, slots = table.entries.kind, row.shape[0], table.offsets.shape[0]
    sizes, best = Variable(code.constant(kind, 0, LANES)), Variable(code.constant(kind, np.inf, LANES))
    with code.loop(0, count, LANES) as at:
        sizes.value += divergence.size(
            row.load(at, LANES, code.counting(LANES) < (count - at).to(I32)).to(kind)
        )
    size = sizes.value.total()
    roundoff, underflow = (2.0**-24, 2.0**-100) if kind == F32 else (2.0**-53, 2.0**-1000)
    # The first part is the filter's own error, the second that of the sums in the offsets and the contract.
    share = (count + 16).to(kind) * (1.25 * roundoff) + (table.entries.shape[0] + SHORT).to(kind) * 2.0**-50

    def sweep(first: Value, vectors: int) -> None:
        totals = [
            [Variable(code.constant(kind, 0, LANES)) for _ in range(vectors)]
            for _ in range(CHAINS // vectors)
        ]
        with code.loop(0, count, len(totals)) as at:
            for step, chain in enumerate(totals):
                place = (at + step).min(count - 1)  # past the end comes a zero, which adds nothing
                x = (at + step < count).where(row.load(place).to(kind), 0)
                line = table.entries[columns.load(place)]
                for vector, total in enumerate(chain):
                    total.value = divergence.step(total.value, x, line.load(first + vector * LANES, LANES))
        for vector, parts in enumerate(zip(*totals, strict=True)):
            score = sum((each.value for each in parts[1:]), parts[0].value)
            offset = table.offsets.load(first + vector * LANES, LANES)
            error = (abs(score) + abs(offset) + size) * share + underflow
            scratch.lowers.store(first + vector * LANES, score + offset - error)
            best.value = (score + offset + error).min(best.value)

    with code.loop(0, slots & -(4 * LANES), 4 * LANES) as first:
        sweep(first, 4)
    for vectors in (2, 1):
        with code.when(~(slots & vectors * LANES).equals(0)):
            sweep(slots & -(2 * vectors * LANES), vectors)

    cutoff, others = _least(best.value), Variable(code.constant(kind, np.inf, LANES))
    candidates, winner = Variable(code.index(0)), Variable(code.index(0))
    with code.loop(0, slots, LANES) as first:
        lowers = scratch.lowers.load(first, LANES)
        within = lowers <= cutoff.to(kind)
        others.value = (~within).where(lowers, np.inf).min(others.value)
        bits = within.mask_bits()
        candidates.value += bits.call("ctpop")
        winner.value = bits.equals(0).where(winner.value, first + (bits - 1).call("ctpop"))

    margin, least_own = code.constant(F64, 0), code.constant(F64, -np.inf)
    if isinstance(divergence, Norm):
        least_own, most_own = (
            divergence.constant(size).to(F64) * (share.to(F64) * sign + 1) for sign in (-1, 1)
        )
        far, near = (divergence.root(d.max(0)) for d in (_least(others.value) + least_own, cutoff + most_own))
        margin = (far * (1 - 2.0**-20) - near * (1 + 2.0**-20)).max(0)
    for item, value in ((CUTOFF, cutoff), (MARGIN, margin), (LEAST_OWN, least_own)):
        scratch.verdict.store(item, value)
    sure: Value = candidates.value.equals(1)
    return sure.where(winner.value, -1)
