"""A sweep: offer each row the neighbours of its centroid, and move it if Hartigan's rule says so."""

import math
from typing import Any, NamedTuple

import numpy as np

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.lanes import WIDE_LANES, joined, transposed
from chimod_server.devices.cpu.memory import aligned
from chimod_server.devices.cpu.references import by_reference, thread_part
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.devices.cpu.vector import I32, I64, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.search.partition import Members, Window, try_move, weight_of
from chimod_server.modules.ml_kmeans.kernels.seeding.panels import (
    HEIGHT,
    PANEL_BYTES,
    lanes_of,
    panel_squares,
)
from clio_client.contract.blocks import Array

STRETCH = 64  # items that a thread takes at a time
STAYS = -1
GAP = 1024  # items between two threads' scratch space
MOST_OFFERED = 256  # centroids at once: a centroid's place takes the last eight bits of its cost


@by_reference
class Scratch(NamedTuple):
    """The first axis is the threads."""

    panel: Array  # (dims, padded; lanes): a few rows, one in each lane
    factors: Array  # by which the distance to each offered centroid counts
    own: Array  # each lane's distance to the first centroid
    costs: Array  # the least of its distances times their factors
    targets: Array  # int32: the place of that centroid among those offered


def new_scratch(threads: int, dims: int, dtype: np.dtype[Any]) -> Scratch:
    lanes = PANEL_BYTES // dtype.itemsize
    factors, own, costs = np.empty((3, threads, GAP), dtype)
    panel = aligned((threads, dims + GAP // lanes, lanes), dtype)
    return Scratch(panel, factors, own, costs, np.empty((threads, GAP), np.int32))


@vector_code(separate=True)
def fill_panel(code: Code, rows: Buffer, picks: Buffer, count: Value, panel: Buffer) -> None:
    """The first `count` picks; the last fills the lanes that are left. Those that follow are prefetched."""
    dims = rows.shape[1]
    with code.loop(0, lanes_of(panel), WIDE_LANES) as lane:
        chosen = [rows[picks.load((lane + i).min(count - 1))] for i in range(WIDE_LANES)]
        with code.when(~(dims < WIDE_LANES)):
            ahead = [rows[picks.load((count + lane + i).min(picks.shape[0] - 1))] for i in range(WIDE_LANES)]
            with code.loop(0, dims, WIDE_LANES) as start:
                column = start.min(dims - WIDE_LANES)  # the last square overlaps the one before
                for row in ahead:
                    row.prefetch(column)
                for i, values in enumerate(transposed([row.load(column, WIDE_LANES) for row in chosen])):
                    panel[column + i].store(lane, values)
        with code.when(dims < WIDE_LANES), code.loop(0, dims) as column:
            panel[column].store(lane, joined([row.load(column, 1) for row in chosen]))


@vector_code(separate=True)
def _offer(code: Code, centroids: Buffer, offered: Buffer, scratch: Any) -> None:
    """Measure the panel against these centroids."""
    panel, last = scratch.panel, offered.shape[0] - 1
    panel.shape[0], bits = centroids.shape[1], I32 if panel.item_bytes == 4 else I64
    least = Variable(code.constant(panel.kind, math.inf, lanes_of(panel)))
    with code.loop(0, offered.shape[0], HEIGHT) as at:
        places = [(at + i).min(last) for i in range(HEIGHT)]
        squares = list(panel_squares(code, [centroids[offered.load(place)] for place in places], panel))
        with code.when(at.equals(0)):
            scratch.own.store(0, squares[0])
        for place, each in zip(places, squares, strict=True):
            cost = (each * scratch.factors.load(place)).view(bits) & -MOST_OFFERED | place.to(bits)
            least.value = cost.view(panel.kind).min(least.value)
    scratch.costs.store(0, (least.value.view(bits) & -MOST_OFFERED).view(panel.kind))
    scratch.targets.store(0, (least.value.view(bits) & MOST_OFFERED - 1).to(I32))


@kernel
def take_nearer(
    team: Team, window: Window, centres: Array, offered: Array, members: Members, scratches: Scratch
) -> None:
    """Give each row the nearest of the `offered` centres, if that is nearer than its own."""
    scratch, count = thread_part(scratches, team.thread), len(window.picks)
    lanes, labels, distances = scratch.panel.shape[1], members.labels, members.distances
    for place in range(len(offered)):
        scratch.factors[place] = 1
    for start in parallel_for(team, count, STRETCH):
        for at in range(start, min(start + STRETCH, count), lanes):
            filled = min(lanes, count - at)
            fill_panel(window.values, window.picks[at:], filled, scratch.panel)
            _offer(centres, offered, scratch)
            for lane, item in enumerate(range(window.first + at, window.first + at + filled)):
                label, cost = offered[scratch.targets[lane]], scratch.costs[lane]
                labels[item] += (label - labels[item]) * (cost < distances[item])  # with no branch
                distances[item] = min(cost, distances[item])


@kernel
def sweep(
    team: Team,
    window: Window,
    weights: Array,
    members: Members,
    centroids: Array,
    residues: Array,
    masses: Array,
    neighbours: Array,
    width: int,
    targets: Array,
    scratches: Scratch,
) -> tuple[float, float, float]:
    """All threads propose `targets` among the first `width` neighbours; then one makes the moves.

    Returns their gain, the part of it that is owed to the farther half of the neighbours, and the rows' cost.
    """
    scratch, first, count = thread_part(scratches, team.thread), window.first, len(window.picks)
    lanes, prepared = scratch.panel.shape[1], -1
    for start in parallel_for(team, count, STRETCH):
        # Panels count from a cluster's first item, and belong to the stretch in which they begin.
        own = members.labels[first + start]
        begin, end = max(members.starts[own] - first, 0), members.starts[own + 1] - first
        at = min(start + (begin - start) % lanes, end)
        while at < min(start + STRETCH, count):
            own = members.labels[first + at]
            size, mass = members.starts[own + 1] - members.starts[own], masses[own]
            filled = min(lanes, members.starts[own + 1] - first - at, count - at)
            fill_panel(window.values, window.picks[at:], filled, scratch.panel)
            if own != prepared:  # every row counts as of the mean weight here; `try_move` has the last word
                for place, other in enumerate(neighbours[own, :width]):
                    share = masses[other] / (masses[other] + mass / size)
                    scratch.factors[place] = math.inf if other == own else share
                prepared = own
            _offer(centroids, neighbours[own, :width], scratch)
            for lane in range(filled):
                weight = weight_of(weights, members.rows[first + at])
                pays = scratch.costs[lane] * (mass - weight) < scratch.own[lane] * mass
                targets[at] = scratch.targets[lane] if pays else STAYS
                members.distances[first + at] = scratch.own[lane]
                at += 1
    gain = outer_gain = cost = 0.0
    if team.call:  # only the caller's thread goes on, once every proposal is in
        return gain, outer_gain, cost
    for at in range(count):
        own, weight = members.labels[first + at], weight_of(weights, members.rows[first + at])
        cost += weight * members.distances[first + at]
        if targets[at] != STAYS:
            target = neighbours[own, targets[at]]
            saved = try_move(
                window.values[window.picks[at]], weight, own, target, centroids, residues, masses
            )
            if saved:
                members.labels[first + at] = target
                gain += saved
                if 2 * targets[at] >= width:
                    outer_gain += saved
    return gain, outer_gain, cost
