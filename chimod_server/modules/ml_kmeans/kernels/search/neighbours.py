"""Each centroid's nearest others, and Ward's merging among them."""

import math
from typing import NamedTuple

from numba import types

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.devices.cpu.references import by_reference, thread_part
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.devices.cpu.vector import I32, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.dense.recheck import lowest_bit
from chimod_server.modules.ml_kmeans.kernels.search.partition import STRIP, join, ward_cost
from chimod_server.modules.ml_kmeans.kernels.search.sweep import Scratch, fill_panel
from chimod_server.modules.ml_kmeans.kernels.seeding.panels import HEIGHT, lanes_of, panel_squares
from clio_client.contract.blocks import Array

PARTNERS = 16  # the nearest neighbours that a cluster may be merged with
NO_MERGES = -1.0  # a limit with which `merge_cheap` only notes the costs


@by_reference
class Hints(NamedTuple):
    """Where to look for neighbours."""

    lists: Array  # (clusters, width) int32: the neighbours from before
    twinned: Array  # (clusters,) bool: whether it has since given some of its rows to the next cluster
    marks: Array  # (threads, clusters) int32: -1 at first
    candidates: Array  # (threads, as many as a panel is to be measured against) int32


@vector_code(types.int64)
def _nearer(
    code: Code, centroids: Buffer, picks: Buffer, panel: Buffer, limits: Buffer, out: Buffer
) -> Value:
    """Write the panel's distances to up to HEIGHT picks. Returns a bit for each lane that has a near one."""
    lanes, last = lanes_of(panel), picks.shape[0] - 1
    panel.shape[0] = centroids.shape[1]
    least = Variable(code.constant(panel.kind, math.inf, lanes))
    some = [centroids[picks.load(last.min(i))] for i in range(HEIGHT)]
    for i, squares in enumerate(panel_squares(code, some, panel)):
        out.store(i * lanes, squares)
        least.value = least.value.min(squares)
    return (least.value < limits.load(0, lanes)).mask_bits()


@vector_code()
def _insert(code: Code, label: Value, distance: Value, labels: Buffer, distances: Buffer) -> None:
    """Put a neighbour into a list sorted by distance. The first item stays, and the last drops out."""
    with code.loop(0, labels.shape[0] - 1, STRIP) as done:
        at = labels.shape[0] - STRIP - done
        with code.when(distance < distances.load(at + STRIP - 1)):
            shifted, displaced = (distance < distances.load(at - back, STRIP) for back in (1, 0))
            for items, new in (labels, label.to(I32)), (distances, distance):
                here = displaced.where(new, items.load(at, STRIP))
                items.store(at, shifted.where(items.load(at - 1, STRIP), here))


def list_room(width: int) -> int:
    """The items that `find_neighbours` needs for a list of this width."""
    return 1 + -(-width // STRIP) * STRIP


@part
def _candidates(clusters: Array, hints: Hints, thread: int) -> int:
    """List the clusters that these may have as neighbours, the likeliest first. Returns how many."""
    found, marks, first = hints.candidates[thread], hints.marks[thread], clusters[0]
    if len(found) == len(marks):
        for at in range(len(found)):
            found[at] = first + at - (len(found) if first + at >= len(found) else 0)
        return len(found)
    for at, cluster in enumerate(clusters):
        found[at], marks[cluster] = cluster, first
    count, done = len(clusters), 0
    while done < count < len(found):  # breadth first
        for hint in hints.lists[found[done]][: PARTNERS + 1]:
            for other in range(hint, hint + 1 + hints.twinned[hint]):
                if marks[other] != first and count < len(found):
                    found[count], marks[other] = other, first
                    count += 1
        done += 1
    return count


@kernel
def find_neighbours(
    team: Team,
    centroids: Array,
    clusters: Array,
    hints: Hints,
    out: Array,
    distances: Array,
    scratches: Scratch,
) -> None:
    """For each of `clusters`: itself, then the others, the nearest first. `distances` is like `out`.

    Clusters with close numbers are close relatives, so a panel of them shares most of its candidates.
    """
    scratch = thread_part(scratches, team.thread)
    lanes, squares, limits = scratch.panel.shape[1], scratch.own, scratch.costs
    for start in parallel_for(team, len(clusters), lanes):
        filled = min(lanes, len(clusters) - start)
        fill_panel(centroids, clusters[start:], filled, scratch.panel)
        for lane in range(filled):
            limits[lane] = math.inf
            for place in range(out.shape[1]):
                out[start + lane, place] = clusters[start + lane]
                distances[start + lane, place] = math.inf if place else -1.0
        count = _candidates(clusters[start : start + filled], hints, team.thread)
        for at in range(0, count, HEIGHT):
            some = hints.candidates[team.thread][at : min(at + HEIGHT, count)]
            near = _nearer(centroids, some, scratch.panel, limits, squares) & ((1 << filled) - 1)
            while near:
                lane = lowest_bit(near)
                near &= near - 1
                for number, other in enumerate(some):
                    distance = squares[number * lanes + lane]
                    if distance < limits[lane] and other != clusters[start + lane]:
                        _insert(other, distance, out[start + lane], distances[start + lane])
                        limits[lane] = distances[start + lane, -1]


@kernel
def merge_cheap(
    clusters: Array,
    limit: float,
    neighbours: Array,
    centroids: Array,
    masses: Array,
    costs: Array,
    heirs: Array,
) -> tuple[int, float]:
    """Merge each of `clusters` into its best partner if that costs at most `limit`, or else note the cost.

    A cluster that has gone names its heir; the others name themselves. Returns the merges and their cost.
    """
    merges, total = 0, 0.0
    for cluster in clusters:
        partner, costs[cluster] = cluster, math.inf
        for place in range(min(PARTNERS, neighbours.shape[1])):
            other = neighbours[cluster, place]
            while heirs[other] != other:
                other = heirs[other]
            cost = ward_cost(cluster, other, centroids, masses)
            if other != cluster and cost < costs[cluster]:
                partner, costs[cluster] = other, cost
        if partner != cluster and costs[cluster] <= limit:
            if masses[cluster]:
                join(centroids[cluster], masses[cluster], partner, centroids, centroids[:0], masses)
            merges, total = merges + 1, total + costs[cluster]
            heirs[cluster], costs[cluster] = partner, math.inf
    return merges, total
