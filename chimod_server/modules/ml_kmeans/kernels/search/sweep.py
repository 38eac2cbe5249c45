"""A sweep: offer each row the neighbours of its centroid, and move it if Hartigan's rule says so."""

import math
from typing import Any, NamedTuple

import numpy as np

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.lanes import WIDE_LANES, transposed
from chimod_server.devices.cpu.memory import aligned
from chimod_server.devices.cpu.references import by_reference, thread_part
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.devices.cpu.vector import F64, I32, Buffer, Code, Value, Variable, vector_code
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


@by_reference
class Scratch(NamedTuple):
    """The first axis is the threads."""

    panel: Array  # (dims, padded; lanes): a few rows, one in each lane
    own: Array  # each lane's distance to its own centroid
    costs: Array  # the least that a lane would cost in another cluster, for each unit of weight
    targets: Array  # int32: that cluster's place among the neighbours


def new_scratch(threads: int, dims: int, dtype: np.dtype[Any]) -> Scratch:
    lanes = PANEL_BYTES // dtype.itemsize
    own, costs = np.empty((2, threads, GAP), dtype)
    panel = aligned((threads, dims + WIDE_LANES + GAP // lanes, lanes), dtype)
    return Scratch(panel, own, costs, np.empty((threads, GAP), np.int32))


@vector_code(separate=True)
def fill_panel(code: Code, rows: Buffer, picks: Buffer, count: Value, panel: Buffer) -> None:
    """The first `count` picks; the last fills the lanes that are left. Those that follow are prefetched."""
    with code.loop(0, lanes_of(panel), WIDE_LANES) as lane:
        chosen = [rows[picks.load((lane + i).min(count - 1))] for i in range(WIDE_LANES)]
        ahead = [rows[picks.load((count + lane + i).min(picks.shape[0] - 1))] for i in range(WIDE_LANES)]
        for column, mask in code.masked_strips(rows.shape[1], WIDE_LANES):
            for row in ahead:
                row.prefetch(column)
            for i, values in enumerate(transposed([row.load(column, WIDE_LANES, mask) for row in chosen])):
                panel[column + i].store(lane, values)


@vector_code()
def _offer(
    code: Code, centroids: Buffer, masses: Buffer, neighbours: Buffer, own: Value, weight: Value, scratch: Any
) -> None:
    """Measure the panel against the neighbours of cluster `own`, which is among them.

    All its rows count as of one `weight` here; `try_move` has the last word.
    """
    panel, last = scratch.panel, neighbours.shape[0] - 1
    panel.shape[0] = centroids.shape[1]
    never = code.constant(panel.kind, math.inf, lanes_of(panel))
    to_own, least, target = Variable(never), Variable(never), Variable(code.constant(I32, 0, never.lanes))
    with code.loop(0, neighbours.shape[0], HEIGHT) as at:
        others = [neighbours.load((at + i).min(last)) for i in range(HEIGHT)]
        for i, squares in enumerate(panel_squares(code, [centroids[other] for other in others], panel)):
            other = others[i]
            mass, is_own = masses.load(other), other.equals(own)
            cost = squares * is_own.where(code.constant(F64, math.inf), mass / (mass + weight)).to(panel.kind)
            to_own.value = is_own.where(squares, to_own.value)
            target.value = (cost < least.value).where((at + i).to(I32), target.value)
            least.value = cost.min(least.value)
    scratch.own.store(0, to_own.value)
    scratch.costs.store(0, least.value)
    scratch.targets.store(0, target.value)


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
    lanes = scratch.panel.shape[1]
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
            _offer(centroids, masses, neighbours[own, :width], own, mass / size, scratch)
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
