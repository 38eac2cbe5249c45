"""Keeping up with the centroids: which slot each takes, how far it has moved, and whether it is a copy."""

import math
from typing import Any

import numpy as np

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.memory import aligned
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.devices.cpu.vector import F32, F64, I1, I32, Buffer, Code, Value, Variable, vector_code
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


def _hash(code: Code, vector: Buffer) -> Value:
    state = Variable(code.counting(PANEL))
    for column, mask in code.masked_strips(vector.shape[0], PANEL):
        mixed = (state.value ^ (vector.load(column, PANEL, mask).to(F32) + 0).view(I32)) * 0x2C1B3C6D
        state.value = mixed ^ mixed >> 15
    mixed = state.value.total() * 0x297A2D39
    return mixed ^ mixed >> 15


def _equal(code: Code, left: Buffer, right: Buffer) -> Value:
    same = Variable(code.index(2**PANEL - 1))
    for column, mask in code.masked_strips(left.shape[0], PANEL):
        same.value &= left.load(column, PANEL, mask).equals(right.load(column, PANEL, mask)).mask_bits()
    return same.value.equals(2**PANEL - 1)


@kernel
def move_to(team: Team, norm: Any, new: Array, to: Centroids) -> None:
    for first in parallel_for(team, len(new), PANEL):
        _move_panel(norm, new, to, first)
    if not team.call:
        _hide_copies(to)
        _list_members(to)


@vector_code()
def _move_panel(code: Code, norm: Norm, new: Buffer, to: Any, first: Value) -> None:
    with code.loop(first, (first + PANEL).min(new.shape[0])) as slot:
        index = to.ids.load(slot)
        to.drift.store(slot, drift := _replace(code, norm, to.exact[index], new[index]))
        with code.when(~(drift.equals(0) & to.hidden.load(slot).equals(0))):
            to.hashes.store(index, _hash(code, to.exact[index]))


@vector_code()
def _hide_copies(code: Code, to: Any) -> None:
    """A copy of an earlier centroid loses every tie. Left in, it would put all its twin's rows in doubt."""
    table, last = to.table, to.table.shape[0] - 1
    with code.loop(0, table.shape[0]) as place:
        table.store(place, code.constant(I32, -1))
    with code.loop(0, to.exact.shape[0]) as index:
        hashed = to.hashes.load(index)
        entry, copy = Variable(code.index(hashed) & last), Variable(code.constant(I1, 0))
        with code.while_(taken := Variable(~(table.load(entry.value) < 0))):
            other = table.load(entry.value)
            with code.when(to.hashes.load(other).equals(hashed)):
                copy.value = _equal(code, to.exact[other], to.exact[index])
            entry.value = entry.value + 1 & last
            taken.value = ~copy.value & ~(table.load(entry.value) < 0)
        with code.when(~copy.value):
            table.store(entry.value, index.to(I32))

        slot, flag = to.slot_of.load(index), to.hidden.kind
        was_copy = ~to.hidden.load(slot).equals(0)
        to.stale.store(slot, (~to.drift.load(slot).equals(0) | copy.value ^ was_copy).to(flag))
        to.hidden.store(slot, copy.value.to(flag))
        with code.when(was_copy & ~copy.value):  # no lower bound has taken it into account
            to.drift.store(slot, code.constant(F32, math.inf))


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
