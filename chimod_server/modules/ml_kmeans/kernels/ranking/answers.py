"""The steps that all dense methods share: from a row's candidates to the caller's arrays."""

from typing import Any

import numpy as np

from chimod_server.devices.cpu.jit import part
from chimod_server.devices.cpu.team import Team
from chimod_server.devices.cpu.vector import Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.ranking.order import write_least
from chimod_server.modules.ml_kmeans.kernels.ranking.records import FARTHEST, HEIGHT, NO_COPY, SURPLUS, Ranked
from chimod_server.numerics.distances import SIDE, exact_distance, side_by_side, write_distances
from clio_client.contract.blocks import Array


@part
def tile_height(team: Team, rows: int, most: int) -> int:
    """Low enough that every thread has a tile."""
    return min(most, max(1, -(-rows // (team.size * HEIGHT))) * HEIGHT)


@vector_code(separate=True)
def measure_candidates(code: Code, ranked: Any, row: Buffer, scratch: Any, count: Value) -> None:
    with code.loop(0, count, SIDE) as at:
        labels = [scratch.candidates.load((at + i).min(count - 1)) for i in range(SIDE)]
        pairs = [(row, ranked.exact[label]) for label in labels]
        scratch.distances.store(at, side_by_side(ranked.norm, pairs, row))


@vector_code(separate=True)
def measure_labelled(code: Code, ranked: Any, rows: Buffer, labels: Buffer, distances: Buffer) -> None:
    with code.either(rows.shape[0].equals(1)) as (one, more):
        with one:
            distances.store(0, exact_distance.emit(code, ranked.norm, rows[0], ranked.exact[labels.load(0)]))
        with more:
            write_distances(code, ranked.norm, rows, ranked.exact, labels, distances)


@part
def write_nearest(
    ranked: Ranked, scratch: Any, measured: Array, count: int, labels: Array, distances: Array
) -> None:
    """Fill one row's answer from `count` candidates, whose distances are `measured`, and their copies."""
    candidates, top = scratch.candidates, len(labels)
    found = min(top, count)
    write_least(measured, candidates, count, distances[:found], labels[:found])
    if len(ranked.firsts) == len(ranked.nexts):
        return
    count = 0
    for place in range(found):
        if count >= top and distances[place] > distances[place - 1]:
            break
        label, stop = labels[place], count + top
        while label != NO_COPY and count < stop:
            candidates[count], scratch.distances[count] = label, distances[place]
            label, count = ranked.nexts[label], count + 1
    write_least(scratch.distances, candidates, count, distances, labels)


@vector_code()
def finish_tile(code: Code, ranked: Any, distances: Buffer, totals: Buffer) -> None:
    """Note the greatest of these distances, or infinity for a NaN. Then take their square roots, if asked."""
    greatest = Variable(totals.load(FARTHEST).spread(SIDE))
    for at, live in code.masked_strips(distances.shape[0], SIDE):
        some = distances.load(at, SIDE, live)
        greatest.value = some.min(np.inf).max(greatest.value)
        with code.when(ranked.roots.equals(1)):
            distances.store(at, some.call("sqrt"), live)
    totals.store(FARTHEST, greatest.value.folded(Value.max))


@part
def collect_totals(team: Team, scratches: Any) -> tuple[float, float]:
    """Those of all the threads, which are then cleared for the next call."""
    surplus = farthest = 0.0
    for thread in range(0 if team.call else team.size):
        totals = scratches.totals[thread]
        surplus, farthest = surplus + totals[SURPLUS], max(farthest, totals[FARTHEST])
        totals[SURPLUS] = totals[FARTHEST] = 0
    return surplus, farthest
