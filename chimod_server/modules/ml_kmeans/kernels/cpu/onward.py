"""From one pass to the next without Python, for as long as Lloyd's loop would have nothing to decide."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from chimod_server.devices.cpu.crew import Crew, share_of
from chimod_server.devices.cpu.jit import inlined
from chimod_server.modules.ml_kmeans.kernels.assigner import Leeway
from chimod_server.modules.ml_kmeans.kernels.census.count import squared_shift
from chimod_server.modules.ml_kmeans.kernels.cpu.layout import move_to
from chimod_server.modules.ml_kmeans.kernels.cpu.panels import write_panels
from chimod_server.modules.ml_kmeans.kernels.cpu.records import (
    MOVED,
    SCORED,
    SETTLING,
    Centroids,
    CodedCentroids,
    Sums,
)
from chimod_server.modules.ml_kmeans.kernels.cpu.sums import drain
from chimod_server.modules.ml_kmeans.kernels.means import quick_quotients
from chimod_server.modules.ml_kmeans.kernels.unit.scale import scale_in_place
from clio_client.contract.blocks import Array


class Onward(NamedTuple):
    """A `Leeway`, and room to use it."""

    crew: Crew
    shift: float
    unit: bool
    moves: Array  # int64, zero at first: the rows that moved in each iteration that is passed
    divisors: Array  # (k,) float64
    means: Array  # (k, dims); at first, the centroids
    previous: Array  # (k, dims); empty if an empty cluster is nothing to stop for


def new_onward(crew: Crew, centroids: Array, leeway: Leeway) -> Onward:
    means = centroids[: len(centroids) * bool(leeway.iterations)].copy()
    moves = np.zeros(leeway.iterations, np.int64)
    previous = np.empty_like(means[: len(means) * leeway.filled])
    return Onward(crew, leeway.shift, leeway.unit, moves, np.empty(len(means)), means, previous)


@inlined
def went_on(
    onward: Onward,
    done: int,
    norm: Any,
    coding: Any,
    centroids: Centroids,
    coded: CodedCentroids,
    magic: Array,
    shares: Sums,
) -> bool:
    """Move the centroids to their means, and get ready for another pass. Or return False, and leave them."""
    if done == len(onward.moves):
        return False
    total, exact = share_of(shares, 0), centroids.exact
    drain(onward.crew, shares, len(exact))
    too_coarse = total.work[SETTLING] * 16 > total.work[SCORED] + 4096  # Python may want a finer filter
    if too_coarse or not total.work[MOVED]:
        return False
    for cluster in range(len(exact)):
        if len(onward.previous) and not total.counts[cluster]:
            return False
        onward.divisors[cluster] = total.counts[cluster] * (total.changed[cluster] or not done)
    if not quick_quotients(onward.crew, total.sums, magic, onward.divisors, onward.means):
        return False
    if onward.unit and not scale_in_place(onward.means):
        return False
    if onward.shift != -1 and not squared_shift(exact, onward.means) > onward.shift:
        return False

    onward.moves[done], total.work[MOVED] = total.work[MOVED], 0
    for cluster in range(len(exact)):
        total.changed[cluster] = False
        for column in range(exact.shape[1] if len(onward.previous) else 0):
            onward.previous[cluster, column] = exact[cluster, column]
    move_to(onward.crew, norm, onward.means, centroids)
    every = done < 0  # never; but a literal False would compile the kernel a second time
    write_panels(onward.crew, coding, centroids, every, coded)
    return True
