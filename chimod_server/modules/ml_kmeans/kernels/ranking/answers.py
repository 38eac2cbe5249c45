"""The last steps of both dense kernels: from exact distances to the caller's arrays."""

import numpy as np

from chimod_server.devices.cpu.jit import part
from chimod_server.devices.cpu.team import Team
from chimod_server.devices.cpu.vector import Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.ranking.order import write_least
from chimod_server.modules.ml_kmeans.kernels.ranking.records import (
    CANDIDATES,
    FARTHEST,
    NO_COPY,
    Distinct,
    Scratch,
)
from chimod_server.numerics.distances import SIDE
from clio_client.contract.blocks import Array


@part
def write_nearest(
    distinct: Distinct, scratch: Scratch, measured: Array, count: int, labels: Array, distances: Array
) -> None:
    """Fill one row's answer from `count` candidates, whose distances are `measured`, and their copies."""
    candidates, top = scratch.candidates, len(labels)
    found = min(top, count)
    write_least(measured, candidates, count, distances[:found], labels[:found])
    if len(distinct.firsts) == len(distinct.nexts):
        return
    count = 0
    for place in range(found):
        if count >= top and distances[place] > distances[place - 1]:
            break
        label, stop = labels[place], count + top
        while label != NO_COPY and count < stop:
            candidates[count], scratch.distances[count] = label, distances[place]
            label, count = distinct.nexts[label], count + 1
    write_least(scratch.distances, candidates, count, distances, labels)


@vector_code()
def finish_tile(code: Code, distances: Buffer, roots: Value, totals: Buffer) -> None:
    """Note the greatest of these distances, or infinity for a NaN. Then take their square roots, if asked."""
    greatest = Variable(totals.load(FARTHEST).spread(SIDE))
    for at, live in code.masked_strips(distances.shape[0], SIDE):
        some = distances.load(at, SIDE, live)
        greatest.value = some.min(np.inf).max(greatest.value)
        with code.when(roots):
            distances.store(at, some.call("sqrt"), live)
    totals.store(FARTHEST, greatest.value.folded(Value.max))


@part
def collect_totals(team: Team, scratches: Scratch) -> tuple[float, float]:
    """Those of all the threads, which are then cleared for the next call."""
    candidates = farthest = 0.0
    for thread in range(0 if team.call else team.size):
        totals = scratches.totals[thread]
        candidates, farthest = candidates + totals[CANDIDATES], max(farthest, totals[FARTHEST])
        totals[CANDIDATES] = totals[FARTHEST] = 0
    return candidates, farthest
