"""Taking in new centroids: how far each has moved, and the table."""

from typing import Any

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.lanes import WIDE_LANES, transposed
from chimod_server.devices.cpu.vector import F64, I32, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.sparse.divergences import Divergence, Norm
from chimod_server.modules.ml_kmeans.kernels.sparse.records import (
    HIGH,
    NONZEROS,
    SIDE,
    Centroids,
    Table,
)
from clio_client.contract.blocks import Array

STRIP = 64  # lines of the table that are filled while they are in cache


@vector_code(types.float64)
def _describe(code: Code, divergence: Divergence, old: Buffer, to: Any, at: Value) -> Value:
    offset, moved = (Variable(code.constant(F64, 0, 2 * WIDE_LANES)) for _ in range(2))
    nonzeros, changes = Variable(code.index(0)), Variable(code.index(0))
    for column, mask in code.masked_strips(old.shape[0], 2 * WIDE_LANES):
        c, before = (vector.load(column, 2 * WIDE_LANES, mask).to(F64) for vector in (to.exact[at], old))
        offset.value += divergence.offset(c) if mask is None else mask.where(divergence.offset(c), 0)
        nonzeros.value += (~c.equals(0)).mask_bits().call("ctpop")
        changes.value |= (~c.equals(before)).mask_bits()
        if isinstance(divergence, Norm):
            moved.value += divergence.term(c, before)
    to.offsets.store(at, offset.value.total())
    to.summary[at].store(NONZEROS, nonzeros.value)
    to.summary[at].store(HIGH, code.index(0))
    drift = code.constant(F64, np.inf)
    if isinstance(divergence, Norm):
        drift = divergence.root(moved.value.total()) * (1 + 2.0**-20) + 2.0**-500
    return (~changes.value.equals(0)).where(drift, 0)


@kernel
def describe(divergence: Any, old: Array, to: Centroids, drifts: Array, start: int, stop: int) -> None:
    """Describe some centroids, with a bound on each one's move: zero only if there was none."""
    for at in range(start, stop):
        drifts[at] = _describe(divergence, old[at], to, at)


@vector_code()
def _fill(
    code: Code, divergence: Divergence, centroids: Buffer, start: Value, stop: Value, entries: Buffer
) -> None:
    with code.loop(0, centroids.shape[0], SIDE) as first:
        sources = [centroids[(first + i).min(centroids.shape[0] - 1)] for i in range(SIDE)]
        with code.loop(start, stop, SIDE) as column:
            mask = code.counting(SIDE) < (stop - column).to(I32)
            square = [divergence.entry(c.load(column, SIDE, mask).to(F64)).to(entries.kind) for c in sources]
            for line, values in enumerate(transposed(square)):
                entries[column + line].store(first, values)


@kernel
def fill(divergence: Any, centroids: Array, table: Table, first_strip: int, last_strip: int) -> None:
    for strip in range(first_strip, last_strip):
        _fill(
            divergence, centroids, strip * STRIP, min((strip + 1) * STRIP, centroids.shape[1]), table.entries
        )
