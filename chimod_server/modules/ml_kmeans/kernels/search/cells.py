"""The best k groups of a few weighted points, by Fränti's random swaps and Hartigan's steps.

With `totals[g, p]` the weighted sum of the squared distances from point p to the points of group g, and
`costs[g]` that group's objective, p is `(totals[g, p] - costs[g]) / masses[g]` from the group's mean.
So a swap takes the same time in any number of dimensions.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.devices.cpu.references import by_reference, thread_part
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.devices.cpu.vector import F64, VECTOR_BYTES, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.search.partition import HEAVIEST_MOVER, STRIP
from chimod_server.modules.ml_kmeans.kernels.seeding.sides import copy_row
from chimod_server.numerics.random import derived, uniform
from clio_client.contract.blocks import Array

MOST_SWEEPS, HOPE = 8, 2  # the sweeps to come may gain this many times as much as the last
ROUNDING = 1e-6  # of the objective
PAIRS = 2  # of runs; no more are made once two agree on the best


@by_reference
class _Groups(NamedTuple):
    """The state of a run. The first axis is the two runs of a pair. The last has room for whole strips."""

    squares: Array  # (points, points)
    weights: Array
    labels: Array  # of the points, as `totals`, `masses` and `costs` know them
    wanted: Array  # the labels that they are to get
    best: Array  # the labels with the lowest objective so far
    rivals: Array  # the other group that each would cost least in
    offers: Array  # that cost, for each unit of weight
    nearest: Array  # each point's squared distance to the centre of its `wanted` group
    masses: Array
    costs: Array
    losses: Array  # what the objective would rise by without each group
    totals: Array  # (k, points)
    best_totals: Array


def best_groups(team: Team, squares: Array, weights: Array, k: int, swaps: int, seed: int) -> Array:
    """Each point's label, from the best of a few runs of k-means++ and so many `swaps`."""
    count = len(weights)
    room = -(-count // STRIP) * STRIP
    groups = _Groups(
        np.zeros((2, count, room)),
        np.zeros((2, room)),
        *np.zeros((4, 2, room), np.int64),
        *np.empty((5, 2, room)),
        *np.empty((2, 2, k, room)),
    )
    groups.squares[:, :, :count], groups.weights[:, :count] = squares, weights
    objectives, found = np.full((PAIRS, 2), math.inf), np.empty((PAIRS, 2, count), np.int32)
    for pair in range(PAIRS):
        _run_pair(team, derived(seed, pair), swaps, groups, objectives[pair])
        found[pair] = groups.best[:, :count]
        if abs(objectives[pair, 0] - objectives[pair, 1]) <= ROUNDING * objectives[pair, 0]:
            break
    return found.reshape(-1, count).take(objectives.argmin(), axis=0)


@kernel
def _run_pair(team: Team, seed: int, swaps: int, pair: _Groups, objectives: Array) -> None:
    for run in parallel_for(team, len(objectives), 1):
        groups, lowest = thread_part(pair, run), math.inf
        # The first step opens every group. Each of the others closes one, and opens it elsewhere.
        for step in range(swaps + 1):
            chances = derived(seed + run, step)
            for point in range(0 if step else len(groups.nearest)):
                groups.nearest[point] = math.inf
            first = _close(groups, chances) if step else 0
            for group in range(first, first + 1 if step else len(groups.totals)):
                _open(groups, group, uniform(chances, -1 - group))
            cost = _settle(groups, _relabel(groups, groups.wanted, not step), lowest)
            # Taking a far point out of a sum leaves mostly rounding, so a gain is worked out afresh.
            if not step or cost < lowest * (1 - ROUNDING):
                cost = _relabel(groups, groups.labels, True)
            if not step or cost < lowest * (1 - ROUNDING):
                lowest = cost
                _copy(groups.labels, groups.totals, groups.best, groups.best_totals)
            else:
                _copy(groups.best, groups.best_totals, groups.labels, groups.totals)
                _relabel(groups, groups.best, False)
        objectives[run] = lowest


@part
def _copy(labels: Array, totals: Array, to_labels: Array, to_totals: Array) -> None:
    copy_row(labels, to_labels)
    for group in range(len(totals)):
        copy_row(totals[group], to_totals[group])


@part
def _close(groups: _Groups, seed: int) -> int:
    """Hand the points of one group, likely one that is little missed, to their rivals. Returns that group."""
    _offer(groups)
    for group in range(len(groups.totals)):
        groups.losses[group] = 0.0
    for point, own in enumerate(groups.labels[: len(groups.squares)]):
        groups.nearest[point] = max(groups.totals[own, point] - groups.costs[own], 0.0) / groups.masses[own]
        groups.losses[own] += groups.weights[point] * (groups.offers[point] - groups.nearest[point])
    closed, least = 0, math.inf
    for group, loss in enumerate(groups.losses[: len(groups.totals)]):
        score = loss * uniform(seed, group)
        if score < least:
            closed, least = group, score
    for point, own in enumerate(groups.labels[: len(groups.squares)]):
        groups.wanted[point] = groups.rivals[point] if own == closed else own
        groups.nearest[point] = groups.offers[point] if own == closed else groups.nearest[point]
    return closed


@part
def _open(groups: _Groups, group: int, chance: float) -> None:
    """Draw a point by its cost, and give the group all that are nearer to it than to their centre."""
    weights, nearest, total = groups.weights[: len(groups.squares)], groups.nearest, 0.0
    first = nearest[0] == math.inf
    for point in range(len(weights)):
        total += weights[point] * (1.0 if first else nearest[point])
    target, drawn = total * chance, -1
    while target >= 0 and drawn + 1 < len(weights):
        drawn += 1
        target -= weights[drawn] * (1.0 if first else nearest[drawn])
    for point, square in enumerate(groups.squares[drawn]):
        groups.wanted[point] = group if square < nearest[point] else groups.wanted[point]
        nearest[point] = min(square, nearest[point])


@part
def _relabel(groups: _Groups, labels: Array, afresh: bool) -> float:
    """Returns the objective."""
    for group in range(len(groups.totals)):
        groups.masses[group] = groups.costs[group] = 0.0
        for point in range(groups.totals.shape[1] if afresh else 0):
            groups.totals[group, point] = 0.0
    for point, label in enumerate(labels[: len(groups.squares)]):
        groups.masses[label] += groups.weights[point]
        own, squares = groups.labels[point], groups.squares[point]
        if label != own and not afresh:
            _add(-groups.weights[point], squares, groups.totals[own])
        if label != own or afresh:
            _add(groups.weights[point], squares, groups.totals[label])
        groups.labels[point] = label
    for point, label in enumerate(labels[: len(groups.squares)]):
        groups.costs[label] += groups.weights[point] * groups.totals[label, point]
    objective = 0.0
    for group, mass in enumerate(groups.masses[: len(groups.totals)]):
        groups.costs[group] = groups.costs[group] / (2 * mass) if mass else 0.0
        objective += groups.costs[group]
    return objective


@vector_code()
def _add(code: Code, weight: Value, squares: Buffer, totals: Buffer) -> None:
    with code.loop(0, totals.shape[0], STRIP) as at:
        totals.store(at, squares.load(at, STRIP).call("fma", weight, totals.load(at, STRIP)))


@vector_code(separate=True)
def _offer(code: Code, groups: Any) -> None:
    """Find the `rivals` and `offers`. An offer is a quotient, which is compared without dividing."""
    lanes = VECTOR_BYTES // 8
    with code.loop(0, groups.labels.shape[0], STRIP) as first:
        places = [first + lane for lane in range(0, STRIP, lanes)]
        own = [(groups.weights.load(at, lanes), groups.labels.load(at, lanes)) for at in places]
        never, one = (code.constant(F64, number, lanes) for number in (math.inf, 1))
        bests = [(Variable(never), Variable(one), Variable(labels)) for _, labels in own]
        with code.loop(0, groups.totals.shape[0]) as group:
            for at, (weights, labels), (above, below, rivals) in zip(places, own, bests, strict=True):
                total = groups.totals[group].load(at, lanes) - groups.costs.load(group)
                mass = weights + groups.masses.load(group)
                better = (total * below.value < above.value * mass) & ~labels.equals(group)
                for variable, new in (above, total), (below, mass), (rivals, group):
                    variable.value = better.where(new, variable.value)
        for at, (above, below, rivals) in zip(places, bests, strict=True):
            groups.offers.store(at, above.value / below.value)
            groups.rivals.store(at, rivals.value)


@part
def _settle(groups: _Groups, objective: float, to_beat: float) -> float:
    """Sweep while points move, and the objective may yet get below `to_beat`. Returns the objective."""
    totals, masses, costs = groups.totals, groups.masses, groups.costs
    for _ in range(MOST_SWEEPS):
        _offer(groups)
        gain = 0.0
        for point, own in enumerate(groups.labels[: len(groups.squares)]):
            rival, weight = groups.rivals[point], groups.weights[point]
            spread, left = totals[own, point] - costs[own], masses[own] - weight
            if groups.offers[point] * left >= spread or weight > masses[own] * HEAVIEST_MOVER:
                continue
            saved, added = spread / left, (totals[rival, point] - costs[rival]) / (masses[rival] + weight)
            if added < saved and rival != own:
                _add(-weight, groups.squares[point], totals[own])
                _add(weight, groups.squares[point], totals[rival])
                masses[own], masses[rival] = left, masses[rival] + weight
                costs[own], costs[rival] = costs[own] - weight * saved, costs[rival] + weight * added
                groups.labels[point], gain = rival, gain + weight * (saved - added)
        objective -= gain
        if not gain or objective - HOPE * gain > to_beat:
            break
    return objective
