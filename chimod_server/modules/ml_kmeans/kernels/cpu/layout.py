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
    vector_code,
)
from chimod_server.modules.ml_kmeans.kernels.cpu.encode import code_words, encode
from chimod_server.modules.ml_kmeans.kernels.cpu.norms import Norm
from chimod_server.modules.ml_kmeans.kernels.cpu.records import (
    NORM,
    PANEL,
    REACH,
    RESIDUAL,
    UNIT,
    WORST_RESIDUAL,
    WORST_SHARE,
    Centroids,
    Codes,
)
from chimod_server.modules.ml_kmeans.kernels.error import FLOOR, UP
from clio_client.contract.blocks import Array

SKETCH_DIMS = 64  # columns that grouping looks at


class Layout:
    """Owns a `Centroids` record, and brings it up to date for each pass."""

    def __init__(self, norm: Norm, first: Array, width: int, origin: Array | None) -> None:
        """With an `origin`, the centroids are encoded for the int16 filter too."""
        (k, dims), coded = first.shape, origin is not None
        groups = -(-k // width)
        slots = groups * width
        ids = np.full(slots, -1, np.int32)
        ids[:k] = _neighbours_together(first, width)
        self._norm = norm
        self._codes = Codes(np.zeros((1, code_words(dims)), np.int32), np.zeros((3, 1), np.float32))
        self._hashes = np.zeros(k, np.uint32)
        self._table = np.empty(1 << (2 * k).bit_length(), np.int32)
        self._slot_of = np.argsort(ids[:k])
        self.centroids = Centroids(
            exact=first.copy(),
            ids=ids,
            hidden=np.ones(slots, np.bool_),
            panels=aligned((slots // PANEL, dims, PANEL), first.dtype),
            word_panels=aligned((slots // PANEL * coded, -(-dims // 2), PANEL), np.int32),
            facts=aligned((3, slots), np.float32),
            origin=np.zeros(dims, first.dtype) if origin is None else origin,
            limits=np.zeros(3, np.float32),
            drift=np.zeros(slots, np.float32),
            group_drift=np.zeros(groups, np.float32),
            width=width,
            place_mask=(1 << (width - 1).bit_length()) - 1,
        )
        self.centroids.panels[k // PANEL :] = self.centroids.facts[NORM] = np.inf

    def move_to(self, new: Array) -> None:
        _move_to(self._norm, new, self.centroids, self._slot_of, self._codes, self._hashes, self._table)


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
def _write_lane(code: Code, panels: Buffer, slot: Value, vector: Buffer, hidden: Value) -> None:
    lane = panels[slot >> 4]
    with code.loop(0, panels.shape[1]) as column:
        value = vector.load(column)
        lane.store(
            column * PANEL + (slot & PANEL - 1), (~hidden).where(value, np.inf) if value.is_float else value
        )


@kernel
def _move_to(
    norm: Any, new: Array, to: Centroids, slot_of: Array, codes: Codes, hashes: Array, table: Array
) -> None:
    for group in range(len(to.group_drift)):
        to.group_drift[group] = 0
    for entry in range(len(table)):
        table[entry] = -1
    for index in range(len(new)):
        slot, centroid = slot_of[index], to.exact[index]
        drift = to.drift[slot] = _replace(norm, centroid, new[index])
        stale = drift > 0 or to.hidden[slot]
        if stale:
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
        if not (stale or hidden):
            continue
        to.hidden[slot] = hidden
        _write_lane(to.panels, slot, centroid, hidden)
        if len(to.word_panels):
            encode(centroid, to.origin, codes, 0)
            _write_lane(to.word_panels, slot, codes.words[0], hidden)
            to.facts[UNIT, slot] = -2 * codes.facts[UNIT, 0]
            to.facts[NORM, slot] = np.inf if hidden else codes.facts[NORM, 0]
            to.facts[RESIDUAL, slot] = codes.facts[RESIDUAL, 0]

    reach = worst = share = 0.0
    for slot in range(len(new) if len(to.word_panels) else 0):
        if not to.hidden[slot]:
            length, residual = np.sqrt(to.facts[NORM, slot]), to.facts[RESIDUAL, slot]
            reach, worst = max(reach, length), max(worst, residual)
            share = max(share, (residual - 3 * FLOOR) / max(length, FLOOR))
    to.limits[REACH], to.limits[WORST_RESIDUAL], to.limits[WORST_SHARE] = reach, worst, share
