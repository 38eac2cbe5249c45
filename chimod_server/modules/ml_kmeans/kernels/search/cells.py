"""The best k groups of a few weighted points, by Fränti's random swaps and Hartigan's steps.

With `totals[g, p]` the weighted sum of the squared distances from point p to the points of group g, and
`costs[g]` that group's objective, p is `(totals[g, p] - costs[g]) / masses[g]` from the group's mean.
So a swap takes the same time in any number of dimensions.
"""

import math
from typing import Any, NamedTuple, cast

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.references import by_reference, thread_part
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.devices.cpu.vector import (
    F64,
    I64,
    VECTOR_BYTES,
    Buffer,
    Code,
    Value,
    Variable,
    vector_code,
)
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
    chances: Array  # a random number for each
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
        *np.zeros((6, 2, room)),
        *np.empty((2, 2, k, room)),
    )
    groups.squares[:, :, :count], groups.weights[:, :count] = squares, weights
    objectives, found = np.full((PAIRS, 2), math.inf), np.empty((PAIRS, 2, count), np.int32)
    for pair in range(PAIRS):
        _run_pair(team, derived(seed, pair), swaps, groups, objectives[pair])
        found[pair] = groups.best[:, :count]
        if abs(objectives[pair, 0] - objectives[pair, 1]) <= ROUNDING * objectives[pair, 0]:
            break
    best: Array = found.reshape(-1, count)[objectives.argmin()]
    return best


@kernel
def _run_pair(team: Team, seed: int, swaps: int, pair: _Groups, objectives: Array) -> None:
    for run in parallel_for(team, len(objectives), 1):
        groups, lowest = thread_part(pair, run), math.inf
        for step in range(swaps + 1):
            # The first step opens every group. Each of the others closes one, and opens it elsewhere.
            chances, first, last = derived(seed + run, step), 0, len(groups.totals)
            if step:
                for group in range(last):
                    groups.chances[group] = uniform(chances, group)
                _offer(groups)
                first = _close(groups)
                last = first + 1
            for group in range(first, last):
                _open(groups, group, not (step or group), uniform(chances, -1 - group))
            cost = _relabel(groups, groups.wanted, not step)
            for _ in range(MOST_SWEEPS):
                _offer(groups)
                gain = _sweep(groups)
                cost -= gain
                if not gain or cost - HOPE * gain > lowest:
                    break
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


def _points(code: Code, groups: Any) -> Any:
    return code.loop(0, groups.squares.shape[0])


def _add_to(items: Buffer, at: Value, more: Value) -> None:
    items.store(at, items.load(at) + more)


def _add_point(code: Code, groups: Any, point: Value, weight: Value, group: Value) -> None:
    """To the group's totals. A negative weight takes it out."""
    squares, totals = groups.squares[point], groups.totals[group]
    with code.loop(0, totals.shape[0], STRIP) as at:
        totals.store(at, squares.load(at, STRIP).call("fma", weight, totals.load(at, STRIP)))


def _spread(groups: Any, point: Value, group: Value) -> Value:
    """The point's squared distance to the group's mean, times the group's mass."""
    spread: Value = groups.totals[group].load(point) - groups.costs.load(group)
    return spread


@vector_code()
def _copy(code: Code, labels: Buffer, totals: Buffer, to_labels: Buffer, to_totals: Buffer) -> None:
    copy_row.emit(code, labels, to_labels)
    with code.loop(0, totals.shape[0]) as group:
        copy_row.emit(code, totals[group], to_totals[group])


@vector_code(types.int64)
def _close(code: Code, groups: Any) -> Value:
    """Hand the points of one group, likely one that is little missed, to their rivals. Returns that group."""
    with code.loop(0, groups.totals.shape[0]) as group:
        groups.losses.store(group, code.constant(F64, 0))
    with _points(code, groups) as point:
        own = groups.labels.load(point)
        groups.nearest.store(point, square := _spread(groups, point, own).max(0) / groups.masses.load(own))
        _add_to(groups.losses, own, groups.weights.load(point) * (groups.offers.load(point) - square))
    closed, least = Variable(code.index(0)), Variable(code.constant(F64, math.inf))
    with code.loop(0, groups.totals.shape[0]) as group:
        score = groups.losses.load(group) * groups.chances.load(group)
        closed.value, least.value = (score < least.value).where(group, closed.value), score.min(least.value)
    with code.loop(0, groups.labels.shape[0], STRIP) as at:
        own, rivals, offers, nearest = (
            each.load(at, STRIP) for each in (groups.labels, groups.rivals, groups.offers, groups.nearest)
        )
        groups.wanted.store(at, own.equals(closed.value).where(rivals, own))
        groups.nearest.store(at, own.equals(closed.value).where(offers, nearest))
    return cast(Value, closed.value)


@vector_code()
def _open(code: Code, groups: Any, group: Value, alone: Value, chance: Value) -> None:
    """Draw a point by its cost, and give the group all that are nearer to it than to their centre."""
    running, total, drawn = groups.offers, Variable(code.constant(F64, 0)), Variable(code.index(0))
    with _points(code, groups) as point:
        total.value += groups.weights.load(point) * (~alone).where(groups.nearest.load(point), 1)
        running.store(point, total.value)
    with code.loop(0, groups.squares.shape[0] - 1) as point:
        drawn.value += (running.load(point) <= total.value * chance).to(I64)
    with code.loop(0, groups.labels.shape[0], STRIP) as at:
        squares, nearest = groups.squares[drawn.value].load(at, STRIP), groups.nearest.load(at, STRIP)
        taken = (squares < nearest) | alone
        groups.wanted.store(at, taken.where(group, groups.wanted.load(at, STRIP)))
        groups.nearest.store(at, taken.where(squares, nearest))


@vector_code(types.float64, separate=True)
def _relabel(code: Code, groups: Any, labels: Buffer, afresh: Value) -> Value:
    """Returns the objective."""
    zero = code.constant(F64, 0)
    with code.loop(0, groups.totals.shape[0]) as group:
        groups.masses.store(group, zero)
        groups.costs.store(group, zero)
        with code.when(afresh), code.loop(0, groups.totals.shape[1], STRIP) as at:
            groups.totals[group].store(at, zero.spread(STRIP))
    with _points(code, groups) as point:
        label, own, weight = labels.load(point), groups.labels.load(point), groups.weights.load(point)
        _add_to(groups.masses, label, weight)
        with code.when(afresh | ~label.equals(own)):
            groups.labels.store(point, label)
            _add_point(code, groups, point, weight, label)
            with code.when(~afresh):
                _add_point(code, groups, point, weight * -1, own)
    with _points(code, groups) as point:
        label = labels.load(point)
        _add_to(groups.costs, label, groups.weights.load(point) * groups.totals[label].load(point))
    objective = Variable(zero)
    with code.loop(0, groups.totals.shape[0]) as group:
        mass = groups.masses.load(group)
        groups.costs.store(group, cost := mass.equals(0).where(zero, groups.costs.load(group) / (mass * 2)))
        objective.value += cost
    return cast(Value, objective.value)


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


@vector_code(types.float64)
def _sweep(code: Code, groups: Any) -> Value:
    """Hartigan's step for each point whose offer is good. Returns the gain."""
    gain = Variable(code.constant(F64, 0))
    with _points(code, groups) as point:
        own, rival, weight = groups.labels.load(point), groups.rivals.load(point), groups.weights.load(point)
        spread, mass = _spread(groups, point, own), groups.masses.load(own)
        with code.when(groups.offers.load(point) * (mass - weight) < spread):
            saved = spread / (mass - weight)
            added = _spread(groups, point, rival) / (groups.masses.load(rival) + weight)
            with code.when((added < saved) & (weight < mass * HEAVIEST_MOVER) & ~rival.equals(own)):
                for group, change, cost in (own, weight * -1, saved), (rival, weight, added):
                    _add_point(code, groups, point, change, group)
                    _add_to(groups.masses, group, change)
                    _add_to(groups.costs, group, change * cost)
                groups.labels.store(point, rival)
                gain.value += weight * (saved - added)
    return cast(Value, gain.value)
