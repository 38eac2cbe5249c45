"""Arranging the centroids for the filters: which slot each takes, its panels, and how far it has moved."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.vector import (
    F32,
    F64,
    I32,
    Buffer,
    Code,
    Value,
    Variable,
    aligned,
    transposed,
    vector_code,
)
from chimod_server.modules.ml_kmeans.kernels.cpu.norms import Norm
from chimod_server.modules.ml_kmeans.kernels.cpu.records import PANEL, Centroids
from chimod_server.modules.ml_kmeans.kernels.error import FLOOR, UP
from clio_client.contract.blocks import Array

SKETCH_DIMS = 64  # columns that grouping looks at


class Layout:
    """Owns a `Centroids` record, and brings it up to date for each pass."""

    def __init__(self, norm: Norm, first: Array, width: int) -> None:
        k, dims = first.shape
        groups = -(-k // width)
        slots = groups * width
        ids = np.full(slots, -1, np.int32)
        ids[:k] = _neighbours_together(first, width)
        self._norm = norm
        self._hashes = np.zeros(k, np.uint32)
        self._table = np.empty(1 << (2 * k).bit_length(), np.int32)
        self._slot_of = np.argsort(ids[:k])
        self.centroids = Centroids(
            exact=aligned(first.shape, first.dtype),
            ids=ids,
            hidden=np.ones(slots, np.bool_),
            stale=np.ones(slots, np.bool_),
            panels=aligned((-(-k // PANEL), dims, PANEL), first.dtype),
            drift=np.zeros(slots, np.float32),
            group_drift=np.zeros(groups, np.float32),
            width=width,
            place_mask=(1 << (width - 1).bit_length()) - 1,
        )
        self.centroids.panels[k // PANEL :] = np.inf

    def move_to(self, new: Array) -> None:
        _move_to(self._norm, new, self.centroids, self._slot_of, self._hashes, self._table)


def _neighbours_together(points: Array, width: int) -> Array:
    """An order in which each run of `width` points is compact, from splits along the widest direction."""
    if len(points) <= width:
        return np.arange(len(points))
    sketch = points.astype(np.float64) if points.shape[1] <= SKETCH_DIMS else _summed_columns(points)
    sketch -= sketch.mean(axis=0)
    sketch /= np.abs(sketch).max() or 1

    def ordered(index: Array) -> Array:
        if len(index) <= width:
            return index
        centred = sketch[index]
        centred -= centred.mean(axis=0)
        along = np.einsum("ij,ij->i", centred, centred)
        # Power iteration, through einsum: BLAS would leave its threads spinning on our cores.
        axis = centred[along.argmax()]
        for _ in range(3):
            along = np.einsum("ij,j->i", centred, axis / (np.abs(axis).max() or 1))
            axis = np.einsum("ij,i->j", centred, along)
        index, half = index[np.argsort(along)], -(-len(index) // width) // 2 * width
        return np.concatenate([ordered(index[:half]), ordered(index[half:])])

    return ordered(np.arange(len(points)))


def _summed_columns(points: Array) -> Array:
    edges = np.arange(SKETCH_DIMS) * points.shape[1] // SKETCH_DIMS
    return np.add.reduceat(points, edges, axis=1, dtype=np.float64)


@vector_code(types.float32)
def _replace(code: Code, norm: Norm, old: Buffer, new: Buffer) -> Value:
    """Copy `new` over `old`, and return a bound on their distance: zero only if they were equal."""
    total = Variable(code.constant(F64, 0, PANEL))
    largest = Variable(code.constant(F64, 0, PANEL))
    for column, mask in code.masked_strips(old.shape[0], PANEL):
        gap = new.load(column, PANEL, mask).to(F64) - old.load(column, PANEL, mask).to(F64)
        total.value = norm.add_term(total.value, gap)
        largest.value = largest.value.max(abs(gap))
    for column, lanes in code.strips(old.shape[0], PANEL):
        old.store(column, new.load(column, lanes))
    distance = (norm.root(total.value.total()) * UP + FLOOR).to(F32)
    return (~largest.value.total().equals(0)).where(distance, 0)


@vector_code(types.uint32)
def _hash(code: Code, vector: Buffer) -> Value:
    state = Variable(code.counting(PANEL))
    for column, mask in code.masked_strips(vector.shape[0], PANEL):
        mixed = (state.value ^ (vector.load(column, PANEL, mask).to(F32) + 0).view(I32)) * 0x2C1B3C6D
        state.value = mixed ^ mixed >> 15
    mixed = state.value.total() * 0x297A2D39
    return mixed ^ mixed >> 15


@vector_code(types.boolean)
def _equal(code: Code, left: Buffer, right: Buffer) -> Value:
    same = Variable(code.index(2**PANEL - 1))
    for column, mask in code.masked_strips(left.shape[0], PANEL):
        same.value &= left.load(column, PANEL, mask).equals(right.load(column, PANEL, mask)).mask_bits()
    return same.value.equals(2**PANEL - 1)


@vector_code()
def write_panel(code: Code, panel: Buffer, vectors: Buffer, ids: Buffer, hidden: Buffer) -> None:
    """Transpose `vectors[ids]` into a panel. Floats are infinite where `hidden`."""
    depth = panel.shape[0]
    for lane in range(0, PANEL, 8):
        sources = [vectors[ids.load(lane + i).max(0)] for i in range(8)]
        shown = hidden.load(lane, 8).equals(0)
        with code.loop(0, depth, 8) as column:
            mask = code.counting(8) < (depth - column).to(I32)
            for i, lanes in enumerate(transposed([source.load(column, 8, mask) for source in sources])):
                with code.when(column + i < depth):
                    panel[column + i].store(lane, shown.where(lanes, np.inf) if lanes.is_float else lanes)


@vector_code(types.boolean)
def any_of_panel(code: Code, flags: Buffer, slot: Value) -> Value:
    return ~flags.load(slot, PANEL).equals(0).mask_bits().equals(2**PANEL - 1)


@kernel
def _move_to(norm: Any, new: Array, to: Centroids, slot_of: Array, hashes: Array, table: Array) -> None:
    for group in range(len(to.group_drift)):
        to.group_drift[group] = 0
    for entry in range(len(table)):
        table[entry] = -1
    for index in range(len(new)):
        slot, centroid = slot_of[index], to.exact[index]
        drift = to.drift[slot] = _replace(norm, centroid, new[index])
        if drift > 0 or to.hidden[slot]:
            hashes[index] = _hash(centroid)

        # A copy of an earlier centroid loses every tie. Left in, it would put all its twin's rows in doubt.
        entry = hashes[index] & (len(table) - 1)
        while table[entry] >= 0 and not (
            hashes[table[entry]] == hashes[index] and _equal(to.exact[table[entry]], centroid)
        ):
            entry = (entry + 1) & (len(table) - 1)
        hidden = table[entry] >= 0
        if not hidden:
            table[entry] = index
            if to.hidden[slot]:
                drift = np.float32(np.inf)  # no lower bound has taken it into account
            to.group_drift[slot // to.width] = max(to.group_drift[slot // to.width], drift)
        to.stale[slot], to.hidden[slot] = drift > 0 or hidden != to.hidden[slot], hidden

    for slot in range(0, len(new), PANEL):
        if any_of_panel(to.stale, slot):
            write_panel(to.panels[slot // PANEL], to.exact, to.ids[slot:], to.hidden[slot:])
