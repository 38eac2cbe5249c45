"""Keeping up with the centroids: which slot each takes, how far it has moved, and whether it is a copy."""

from typing import Any

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.memory import aligned
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.devices.cpu.vector import F32, F64, I32, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.dense.records import (
    INFINITE,
    MOVERS,
    PANEL,
    SHOWN,
    SIDE,
    Centroids,
)
from chimod_server.modules.ml_kmeans.kernels.error import FLOOR, UP
from chimod_server.numerics.norms import Norm
from clio_client.contract.blocks import Array

MOST_MOVERS = 0.6  # of a group; if more have moved, it is quicker to treat all alike


def new_centroids(first: Array, order: Array, width: int) -> Centroids:
    """With slots in this `order`. `move_to` fills in the rest."""
    k = len(first)
    slots = -(-k // PANEL) * PANEL
    ids = np.full(slots, -1, np.int32)
    ids[:k] = order
    return Centroids(
        exact=aligned(first.shape, first.dtype),
        ids=ids,
        hidden=np.ones(slots, np.bool_),
        stale=np.zeros(slots, np.bool_),
        drift=np.zeros(slots, np.float32),
        group_drift=np.zeros(-(-k // width), np.float32),
        members=np.empty((2, slots), np.int32),
        sizes=np.empty((2, -(-k // width)), np.int32),
        slot_of=ids[:k].argsort(),
        hashes=np.zeros(k, np.uint32),
        table=np.empty(1 << (2 * k).bit_length(), np.int32),
        width=np.array(width),
    )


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


@kernel
def move_to(team: Team, norm: Any, new: Array, to: Centroids) -> None:
    hashes, table = to.hashes, to.table
    for first in parallel_for(team, len(new), PANEL):
        for slot in range(first, min(first + PANEL, len(new))):
            index = to.ids[slot]
            to.drift[slot] = _replace(norm, to.exact[index], new[index])
            if to.drift[slot] > 0 or to.hidden[slot]:
                hashes[index] = _hash(to.exact[index])
    if team.call:
        return

    for entry in range(len(table)):
        table[entry] = -1
    for index in range(len(new)):
        slot = to.slot_of[index]
        # A copy of an earlier centroid loses every tie. Left in, it would make all its twin's rows ambiguous.
        entry = hashes[index] & (len(table) - 1)
        while table[entry] >= 0 and not (
            hashes[table[entry]] == hashes[index] and _equal(to.exact[table[entry]], to.exact[index])
        ):
            entry = (entry + 1) & (len(table) - 1)
        hidden = table[entry] >= 0
        if not hidden:
            table[entry] = index
        to.stale[slot] = to.drift[slot] > 0 or hidden != to.hidden[slot]
        if to.hidden[slot] and not hidden:
            to.drift[slot] = np.inf  # no lower bound has taken it into account
        to.hidden[slot] = hidden
    _list_members(to)


@vector_code()
def _list_members(code: Code, to: Any) -> None:
    groups = to.group_drift.shape[0]
    with code.loop(0, groups) as group:
        first = group * to.width
        places = (to.exact.shape[0] - first).min(to.width)
        drift, shown, movers = (
            Variable(code.constant(F32, 0)),
            Variable(code.index(0)),
            Variable(code.index(0)),
        )
        with code.loop(first, first + places) as slot, code.when(to.hidden.load(slot).equals(0)):
            drift.value = drift.value.max(to.drift.load(slot))
            for which, size, joins in (
                (SHOWN, shown, 1),
                (MOVERS, movers, code.index(~to.drift.load(slot).equals(0))),
            ):
                to.members[which].store(first + size.value, (slot - first).to(I32))
                size.value += joins
        to.group_drift.store(group, drift.value)
        most = groups.equals(1).where(drift.value.like(0), shown.value.to(F32) * MOST_MOVERS)
        with code.when(most < movers.value.to(F32)):
            movers.value = shown.value
            with code.loop(first, first + places) as slot:
                to.drift.store(slot, to.drift.load(slot).max(FLOOR))
        for which, count in (SHOWN, shown.value), (MOVERS, movers.value):
            to.sizes[which].store(group, count.to(I32))
            with code.loop(count, count + SIDE - 1 & -SIDE) as place:
                to.members[which].store(first + place, code.constant(I32, INFINITE))
