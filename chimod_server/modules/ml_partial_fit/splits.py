"""Splitting a cluster: its lighter half leaves, and the cheapest join of all keeps their number the same."""

import math
import sys

from chimod_server.devices.cpu.jit import part
from chimod_server.modules.ml_partial_fit.parts import (
    forget_parts,
    harmonic,
    move_guide,
    pour,
    sparse_square,
    square_between,
    update_means,
    whole,
)
from chimod_server.modules.ml_partial_fit.summary import PARTS, RECENT, STRAYS, Chunk, Summary, Workspace
from clio_client.contract.blocks import Array

NONE = -1  # in place of a cluster
GREATEST = sys.float_info.max


@part
def split(summary: Summary, work: Workspace, chunk: Chunk, done: int, budget: int) -> tuple[bool, int]:
    """Split the cluster of the last row that is `done`, which has just been halved.

    Returns whether that is finished, and what is left of a budget of values to read. If it is not, only
    `floors` have changed, and another call goes on from there.
    """
    cluster, means = chunk.labels[done - 1] + 0, work.means  # the sum is int64
    light = int(summary.masses[cluster, 1] <= summary.masses[cluster, 0])
    _suppose_split(summary, work, chunk, done, cluster, light)
    home, limit = _cheapest_partner(work.point, summary.masses[cluster, light], work, NONE)
    budget -= 2 * means.size
    # The two clusters that cost least to merge, if that is below the limit. Costs mostly grow with time,
    # so one that is out of date can wait until it is the least.
    freed = NONE
    while freed == NONE:
        first = _least(summary.floors)
        if not summary.floors[first] < limit:
            break
        second, cost = _cheapest_partner(means[first], work.expected[first], work, first)
        if cost <= summary.floors[first]:
            home, freed = (second, first) if work.expected[second] > work.expected[first] else (first, second)
        else:
            summary.floors[first], budget = min(cost, GREATEST), budget - means.size
            if budget < 0:
                return False, budget
    _rearrange(summary, work, cluster, light, home, freed)
    if home != cluster or freed != NONE:
        budget -= _redirect(summary, work, chunk, done, (cluster, home, freed))
    return True, budget


@part
def _suppose_split(
    summary: Summary, work: Workspace, chunk: Chunk, done: int, cluster: int, light: int
) -> None:
    """Write the means and the expected masses as if the light half had left, and its own mean."""
    update_means(summary, work)
    sums, masses = summary.sums[cluster], summary.masses[cluster]
    for column in range(len(work.point)):
        work.means[cluster, column] = sums[1 - light, column] / masses[1 - light]
        work.point[column] = sums[light, column] / masses[light]
    work.changed[cluster] = True
    # No cluster is merged away because its rows come late.
    for each in range(len(work.expected)):
        work.expected[each] = whole(summary.masses[each]) + work.later[each]
    for row in range(done, len(chunk.labels)):
        work.expected[chunk.labels[row]] += chunk.weights[row] if len(chunk.weights) else 1.0
    work.expected[cluster] = masses[1 - light]


@part
def _least(values: Array) -> int:
    least = 0
    for at in range(len(values)):
        if values[at] < values[least]:
            least = at
    return least


@part
def _cheapest_partner(point: Array, mass: float, work: Workspace, own: int) -> tuple[int, float]:
    """The cluster, but for `own`, that it costs least to join a group to; and that cost."""
    partner, least = max(own, 0), math.inf
    for other in range(len(work.means)):
        cost = square_between(point, 1.0, work.means[other], 1.0) * harmonic(mass, work.expected[other])
        if other != own and cost < least:
            partner, least = other, cost
    return partner, least


@part
def _rearrange(summary: Summary, work: Workspace, cluster: int, light: int, home: int, freed: int) -> None:
    """`home` takes in the light half; or else the `freed` cluster, whose number goes to that half."""
    pour(summary, cluster, light, cluster, STRAYS)  # where it waits
    pour(summary, cluster, 1, cluster, 0)
    for source, target in ((home, 0), (freed, 1)):
        if source != NONE:
            for each in range(1 - target, STRAYS if source == cluster else PARTS):
                pour(summary, source, each, home, target)
            forget_parts(summary, work, source)
    pour(summary, cluster, STRAYS, home if freed == NONE else freed, int(freed == NONE))


@part
def _redirect(summary: Summary, work: Workspace, chunk: Chunk, done: int, clusters: tuple[int, ...]) -> int:
    """Give these clusters new guides, and offer them to the rows still to come. Returns the values read."""
    labels, squares, starts = chunk.labels, chunk.squares, chunk.starts
    for row in range(done, len(labels)):
        if labels[row] == clusters[0] or labels[row] == clusters[1] or labels[row] == clusters[2]:
            squares[row] = math.inf
    for at in range(len(clusters)):
        cluster = clusters[at]
        if cluster == NONE or (at and cluster == clusters[0]):
            continue
        _restart_guide(summary, cluster)
        guide = summary.guides[cluster]
        length, scale = square_between(guide, 1.0, guide, 0.0), 1.0
        if work.unit and length:
            length, scale = 1.0, 1 / math.sqrt(length)
        for row in range(done, len(labels)):
            data = chunk.data[starts[row] : starts[row + 1]]
            if chunk.sparse:
                square = sparse_square(data, chunk.columns[starts[row] :], guide, scale, length)
            else:
                square = square_between(guide, scale, data, 1.0)
            if square < squares[row]:
                labels[row], squares[row] = cluster, square
    work.stale[0] = True
    read: int = len(clusters) * (starts[len(labels)] - starts[done])
    return read


@part
def _restart_guide(summary: Summary, cluster: int) -> None:
    sums = summary.sums[cluster]
    for column in range(sums.shape[1]):
        sums[RECENT, column] = sums[0, column] + sums[1, column]
    summary.masses[cluster, RECENT], summary.floors[cluster] = whole(summary.masses[cluster]), 0
    move_guide(summary, cluster)
