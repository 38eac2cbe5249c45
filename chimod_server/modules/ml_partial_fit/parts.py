"""Arithmetic on the parts of a `Summary`'s clusters, for the kernels."""

import math
from functools import reduce

from numba import types

from chimod_server.devices.cpu.jit import part
from chimod_server.devices.cpu.vector import F64, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_partial_fit.summary import PARTS, RECENT, STRAYS, UNKNOWN, Summary, Workspace
from clio_client.contract.blocks import Array

LANES = 8  # whatever the machine, so that every machine adds the same terms in the same order
CHAINS = 4  # independent totals of one distance, to hide the latency of an addition
RECENT_SHARE, RECENT_ROWS = 1 / 7, 8.0  # of a cluster's rows: those that its guide follows, and the fewest


@vector_code(types.UniTuple(types.float64, PARTS))
def dense_squares(code: Code, row: Buffer, sums: Buffer, masses: Buffer) -> Value:
    """The squared distance to each part's mean."""
    scales = [code.constant(F64, -1) / masses.load(i).max(math.ulp(0.0) * 2**60) for i in range(PARTS)]
    totals = [Variable(code.constant(F64, 0, LANES)) for _ in scales]
    for column, mask in code.masked_strips(row.shape[0], LANES):
        row.prefetch(row.shape[0] + column)  # the next one
        values = row.load(column, LANES, mask).to(F64)
        for i, total in enumerate(totals):
            gap = sums[i].load(column, LANES, mask).call("fma", scales[i], values)
            total.value = gap.call("fma", gap, total.value)
    return code.tuple_of(*(total.value.total() for total in totals))


@vector_code()
def add_dense(code: Code, row: Buffer, weight: Value, first: Buffer, second: Buffer) -> None:
    for column, lanes in code.strips(row.shape[0], LANES // 2):
        values = row.load(column, lanes).to(F64) * weight
        for sums in (first, second):
            sums.store(column, sums.load(column, lanes) + values)


@vector_code(types.float64)
def square_between(code: Code, first: Buffer, scale: Value, second: Buffer, other_scale: Value) -> Value:
    totals = [Variable(code.constant(F64, 0, LANES)) for _ in range(CHAINS)]

    def add(total: Variable, column: Value, mask: Value | None) -> None:
        gap = first.load(column, LANES, mask).to(F64) * scale
        gap -= second.load(column, LANES, mask).to(F64) * other_scale
        total.value = gap.call("fma", gap, total.value)

    unrolled = first.shape[0] & -CHAINS * LANES
    with code.loop(0, unrolled, CHAINS * LANES) as column:
        for i, total in enumerate(totals):
            add(total, column + i * LANES, None)
    for column, mask in code.masked_strips(first.shape[0] - unrolled, LANES):
        add(totals[0], unrolled + column, mask)
    return reduce(Value.__add__, (total.value for total in totals)).total()


@part
def sparse_square(data: Array, columns: Array, point: Array, scale: float, length: float) -> float:
    """The squared distance from `point * scale`, whose squared length is given."""
    for at in range(len(data)):
        length += data[at] * (data[at] - 2 * point[columns[at]] * scale)
    return max(length, 0.0)


@part
def square_to_part(data: Array, columns: Array, sums: Array, masses: Array, lengths: Array, at: int) -> float:
    """For a sparse row. `lengths` are the squared lengths of the parts' means, or UNKNOWN."""
    scale = 1 / masses[at] if masses[at] else 0.0
    if lengths[at] < 0:
        lengths[at] = square_between(sums[at], scale, sums[at], 0.0)
    return sparse_square(data, columns, sums[at], scale, lengths[at])


@part
def add_sparse(data: Array, columns: Array, weight: float, first: Array, second: Array) -> float:
    """Returns the row's squared length."""
    length = 0.0
    for at in range(len(data)):
        first[columns[at]] += data[at] * weight
        second[columns[at]] += data[at] * weight
        length += 1.0 * data[at] * data[at]
    return length


@part
def harmonic(mass: float, other: float) -> float:
    """Joining two groups adds this, times the squared distance between their means, to the objective."""
    return mass * (other / (mass + other)) if mass and other else 0.0


@part
def _joining_cost(sums: Array, masses: Array, a: int, b: int) -> float:
    if not (masses[a] and masses[b]):
        return 0.0
    square: float = square_between(sums[a], 1 / masses[a], sums[b], 1 / masses[b])
    return square * harmonic(masses[a], masses[b])


@part
def odd_part(sums: Array, masses: Array) -> tuple[int, float]:
    """The part that is left when the cheapest two are joined, and the cost of joining it to them as well."""
    costs = (
        _joining_cost(sums, masses, 1, 2),
        _joining_cost(sums, masses, 0, 2),
        _joining_cost(sums, masses, 0, 1),
    )
    odd = STRAYS if costs[2] < min(costs[0], costs[1]) else int(costs[1] <= costs[0])
    mass, cost = whole(masses), 0.0
    for left_out in range(PARTS):
        cost += costs[left_out] * (1 - masses[left_out] / mass)
    return odd, max(cost - costs[odd], 0.0)


@part
def pour(summary: Summary, cluster: int, source: int, to_cluster: int, target: int) -> None:
    """Empty a part of one cluster into a part of that or another."""
    given, gaining = summary.sums[cluster, source], summary.sums[to_cluster, target]
    for column in range(len(given)):
        gaining[column] += given[column]
        given[column] = 0
    summary.masses[to_cluster, target] += summary.masses[cluster, source]
    summary.counts[to_cluster, target] += summary.counts[cluster, source]
    summary.masses[cluster, source] = summary.counts[cluster, source] = 0


@part
def halve(summary: Summary, work: Workspace, cluster: int) -> None:
    """Join the cheapest two parts, so that there are no strays."""
    odd, _ = odd_part(summary.sums[cluster], summary.masses[cluster])
    if odd == STRAYS:
        pour(summary, cluster, 1, cluster, 0)
    pour(summary, cluster, STRAYS, cluster, int(odd != 1))
    forget_parts(summary, work, cluster)


@part
def forget_parts(summary: Summary, work: Workspace, cluster: int) -> None:
    """Call once a cluster's parts have been rearranged."""
    summary.claims[cluster], work.changed[cluster] = 0, True
    for each in range(PARTS):
        work.lengths[cluster, each] = UNKNOWN


@part
def whole(of_parts: Array) -> float:
    total: float = of_parts[0] + of_parts[1] + of_parts[2]
    return total


@part
def update_means(summary: Summary, work: Workspace) -> None:
    """Of the clusters that have changed, and weigh something."""
    for cluster in range(len(work.means)):
        sums, mass, mean = summary.sums[cluster], whole(summary.masses[cluster]), work.means[cluster]
        if work.changed[cluster] and mass:
            first, second, strays = sums[0], sums[1], sums[2]
            for column in range(len(mean)):
                mean[column] = (first[column] + second[column] + strays[column]) / mass
        work.changed[cluster] = False


@part
def move_guide(summary: Summary, cluster: int) -> None:
    """To the recent mean. Then forget a part of the rows that made that."""
    masses = summary.masses[cluster]
    if masses[RECENT] > 0:
        share = max(RECENT_SHARE, RECENT_ROWS / max(whole(summary.counts[cluster]), 1.0))
        kept, scale = min(masses[RECENT], whole(masses) * share), 1 / masses[RECENT]
        recent, guide = summary.sums[cluster, RECENT], summary.guides[cluster]
        for column in range(len(guide)):
            guide[column] = recent[column] * scale
            recent[column] = guide[column] * kept
        masses[RECENT] = kept
