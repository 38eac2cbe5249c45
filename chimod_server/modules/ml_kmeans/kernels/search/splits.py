"""Splitting clusters in two: try each on a few of its rows, then route all the rows of the best."""

from typing import NamedTuple

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.devices.cpu.references import by_reference
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.devices.cpu.vector import F64, Buffer, Code, Value, vector_code
from chimod_server.modules.ml_kmeans.kernels.search.partition import (
    STRIP,
    Members,
    Window,
    join,
    try_move,
    ward_cost,
    weight_of,
)
from chimod_server.modules.ml_kmeans.kernels.seeding.sides import copy_row, squares_to_both
from chimod_server.numerics.random import uniform
from clio_client.contract.blocks import Array

ROUNDS = 2  # of Hartigan's steps over a trial's rows
LARGEST_PEEL = 8  # rows; a larger group of far ones is left to two-means
AHEAD = 4  # rows from the one in hand to the one that is prefetched
CACHE_LINE = 64  # bytes


@by_reference
class Trials(NamedTuple):
    """Cluster c is tried on the items from `starts[c]` to `starts[c + 1]`."""

    starts: Array
    rows: Array  # int32: places in the sample
    weights: Array  # that each stands for
    sides: Array  # int8
    pivots: Array  # (clusters, 2, dims): the means of the two sides
    masses: Array  # (clusters, 2)
    gains: Array  # (clusters,)


@vector_code()
def _prefetch(code: Code, row: Buffer) -> None:
    with code.loop(0, row.shape[0], CACHE_LINE // row.item_bytes) as column:
        row.prefetch(column)


@kernel
def draw_trial_rows(seed: int, weights: Array, members: Members, quotas: Array, trials: Trials) -> None:
    """At most its quota from each cluster, evenly along its items: half by weight, and half by cost.

    So a few far rows are not missed.
    """
    count = 0
    for cluster in range(len(quotas)):
        items, first = range(members.starts[cluster], members.starts[cluster + 1]), count
        mass = cost = 0.0
        for item in items:
            weight = weight_of(weights, members.rows[item])
            mass, cost = mass + weight, cost + weight * members.distances[item]
        by_mass, by_cost = quotas[cluster] / 2 / mass, quotas[cluster] / 2 / cost if cost else 0.0
        # Systematic sampling: add up the chances, and take a row whenever the sum passes 1.
        due, everyone = uniform(seed, cluster), len(items) <= quotas[cluster]
        for item in items:
            weight = weight_of(weights, members.rows[item])
            chance = 1.0 if everyone else min(1.0, weight * (by_mass + by_cost * members.distances[item]))
            due += chance
            if due >= 1 and count - first < quotas[cluster]:
                trials.rows[count], trials.weights[count] = members.rows[item], weight / chance
                due, count = due - 1, count + 1
        trials.starts[cluster], trials.starts[cluster + 1] = first, count


@part
def _try_halving(
    seed: int, values: Array, picks: Array, weights: Array, sides: Array, pivots: Array, masses: Array
) -> float:
    """Two-means from two rows that are drawn by their cost. Returns what the split saves."""
    masses[0] = masses[1] = 0.0
    no_residues = pivots[:0]
    for at in range(len(picks)):
        _prefetch(values[picks[min(at + AHEAD, len(picks) - 1)]])
        join(values[picks[at]], weights[at], 0, pivots, no_residues, masses)
    # Two reservoirs of one row each. They read the same random number from opposite ends, so seldom agree.
    left, right, total = 0, 0, 0.0
    for at in range(len(picks)):
        cost = weights[at] * squares_to_both(values[picks[at]], pivots[0], pivots[0])[0]
        total += cost
        chance = uniform(seed, at) * total
        left = at if chance < cost else left
        right = at if total - chance < cost else right
    if not total:
        return 0.0
    one, other = values[picks[left]], values[picks[right]]
    for at in range(len(picks)):  # if the two are equal, any other row will do
        if squares_to_both(one, other, other)[0]:
            break
        one = values[picks[at]]
    masses[0] = 0.0
    for at in range(len(picks)):
        to_one, to_other = squares_to_both(values[picks[at]], one, other)
        sides[at] = to_other < to_one
        join(values[picks[at]], weights[at], sides[at], pivots, no_residues, masses)
    for _ in range(ROUNDS):
        moves = 0
        for at in range(len(picks)):
            if try_move(
                values[picks[at]], weights[at], sides[at], 1 - sides[at], pivots, no_residues, masses
            ):
                sides[at], moves = 1 - sides[at], moves + 1
        if not moves:
            break
    return float(ward_cost(0, 1, pivots, masses))


@part
def _try_peeling(
    values: Array, picks: Array, weights: Array, mean: Array, to_beat: float, pivots: Array
) -> float:
    """Give the costliest row a centroid, if that saves more than `to_beat`. Returns the greater saving.

    Two-means seldom starts from a few far rows, unless they are most of their cluster's cost.
    """
    far, peak = values[picks[0]], 0.0
    for at in range(len(picks)):
        cost = weights[at] * squares_to_both(values[picks[at]], mean, mean)[0]
        if cost > peak:
            far, peak = values[picks[at]], cost
    if peak * LARGEST_PEEL <= to_beat:
        return to_beat
    gain = 0.0
    for at in range(len(picks)):
        to_mean = squares_to_both(values[picks[at]], mean, mean)[0]
        gain += weights[at] * max(to_mean - squares_to_both(values[picks[at]], far, far)[0], 0.0)
    if gain <= to_beat:
        return to_beat
    copy_row(mean, pivots[0])
    copy_row(far, pivots[1])
    return gain


@kernel
def try_splits(
    team: Team, seed: int, window: Window, first: int, last: int, centroids: Array, peel: bool, trials: Trials
) -> None:
    """The clusters from `first` to `last`, whose trials' rows are in the window."""
    for number in parallel_for(team, last - first, 1):
        cluster = first + number
        start, stop = trials.starts[cluster], trials.starts[cluster + 1]
        picks, weights = window.picks[start - window.first : stop - window.first], trials.weights[start:stop]
        sides, pivots, masses = trials.sides[start:stop], trials.pivots[cluster], trials.masses[cluster]
        gain = _try_halving(seed ^ cluster, window.values, picks, weights, sides, pivots, masses)
        if peel and gain:
            gain = _try_peeling(window.values, picks, weights, centroids[cluster], gain, pivots)
        trials.gains[cluster] = gain


@vector_code()
def _add_offset(
    code: Code, weight: Value, point: Buffer, origin: Buffer, sums: Buffer, ahead: Buffer
) -> None:
    for column, lanes in code.strips(point.shape[0], STRIP):
        ahead.prefetch(column)
        offset = point.load(column, lanes).to(F64) - origin.load(column, lanes).to(F64)
        sums.store(column, offset.call("fma", weight, sums.load(column, lanes)))


@kernel
def route(
    team: Team,
    window: Window,
    weights: Array,
    members: Members,
    clusters: Array,
    twinned: bool,
    centroids: Array,
    offsets: Array,
    masses: Array,
) -> None:
    """Make these centroids the means of their rows. `offsets` and `masses` add up from zero over the windows.

    If they are `twinned`, each first gives the next one those of its rows that are nearer to that.
    """
    last = window.first + len(window.picks)
    for number in parallel_for(team, len(clusters), 1):
        cluster = clusters[number]
        begin, end = members.starts[cluster], members.starts[cluster + 1]
        left, right, stop = centroids[cluster], centroids[cluster + twinned], min(end, last)
        if window.first <= begin < stop and not twinned:  # from a row of their own, equal rows have no offset
            copy_row(window.values[window.picks[begin - window.first]], left)
        for item in range(max(begin, window.first), stop):
            ahead = window.values[window.picks[min(item + AHEAD, stop - 1) - window.first]]
            point, label = window.values[window.picks[item - window.first]], cluster
            if twinned:
                to_left, to_right = squares_to_both(point, left, right)
                label += to_right < to_left
                members.labels[item], members.distances[item] = label, min(to_left, to_right)
            weight = weight_of(weights, members.rows[item])
            masses[label] += weight
            _add_offset(weight, point, centroids[label], offsets[label], ahead)
        for label in range(cluster, cluster + twinned + 1):
            for column in range(len(left) if end == stop and masses[label] else 0):
                centroids[label, column] += offsets[label, column] / masses[label]


@kernel
def split_gain(clusters: Array, centroids: Array, masses: Array) -> float:
    gain = 0.0
    for cluster in clusters:
        gain += ward_cost(cluster, cluster + 1, centroids, masses)
    return gain
