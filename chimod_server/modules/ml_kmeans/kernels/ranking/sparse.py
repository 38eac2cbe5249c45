"""Rank the centroids for sparse rows, or under a divergence, through the table's filter."""

from typing import Any, NamedTuple

import numpy as np

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.devices.cpu.references import by_reference, thread_part
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.modules.ml_kmeans.kernels.ranking.order import write_least
from chimod_server.modules.ml_kmeans.kernels.sparse.estimate import estimate
from chimod_server.modules.ml_kmeans.kernels.sparse.exact import dense_distance, distance
from chimod_server.modules.ml_kmeans.kernels.sparse.records import (
    CUTOFF,
    NONZEROS,
    SHORT,
    Centroids,
    Scratch,
    Table,
)
from chimod_server.numerics.csr_view import CsrView
from clio_client.contract.blocks import Array

ROWS_A_TURN = 4  # that a thread takes at a time
TERM_ERROR = 2.0**-50  # how far, for each term, the dense and the sparse formula may differ; relative


@by_reference
class Lists(NamedTuple):
    """One thread's room for a row's candidates, after the fields of the filter's `Scratch`."""

    lowers: Array
    found: Array
    verdict: Array
    lanes: Array
    digits: Array
    labels: Array  # (2, k) int32: as they are found, and in order
    keys: Array  # (2, k) float64: what orders them, likewise


@kernel
def rank_block(
    team: Team,
    divergence: Any,
    csr: CsrView,
    centroids: Centroids,
    table: Table,
    short: bool,
    all_lists: Lists,
    top: int,
    labels: Array,
    distances: Array,
) -> None:
    """Write `top` labels and distances a row, end to end. If `short`, the dense formula orders near-ties."""
    lists = thread_part(all_lists, team.thread)
    scratch = Scratch(lists.lowers, lists.found, lists.verdict, lists.lanes, lists.digits)
    rows, found, ordered = len(csr.starts) - 1, lists.labels[0], lists.labels[1]
    for start in parallel_for(team, rows, ROWS_A_TURN):
        for row in range(start, min(start + ROWS_A_TURN, rows)):
            closeness = (csr.starts[row + 1] - csr.starts[row] + SHORT) * TERM_ERROR
            count = _measure_candidates(
                divergence, csr, row, centroids, table, top, closeness, scratch, lists
            )
            write_least(lists.keys[0], found, count, lists.keys[1, :count], ordered[:count])
            if short and _use_dense_formula(divergence, csr, row, centroids, count, closeness, lists):
                write_least(lists.keys[0], found, count, lists.keys[1, :top], ordered[:top])
            for place in range(top):
                labels[row * top + place] = ordered[place]
                distances[row * top + place] = scratch.found[ordered[place]]


@part
def _measure_candidates(
    divergence: Any,
    csr: CsrView,
    row: int,
    centroids: Centroids,
    table: Table,
    top: int,
    closeness: float,
    scratch: Scratch,
    lists: Lists,
) -> int:
    """List every centroid that may be among the nearest, with its distance. Returns how many there are."""
    k, lowers, found, keys = len(centroids.exact), scratch.lowers, lists.labels[0], lists.keys[0]
    estimate(divergence, csr, row, table, scratch)
    best = limit = scratch.verdict[CUTOFF]
    if top > 1:
        for at in range(k):
            keys[at], found[at] = lowers[at], at
        write_least(keys, found, k, lists.keys[1, :top], lists.labels[1, :top])
        limit = max(best, lists.keys[1, top - 1])
    count, done, nearest, farthest = 0, -np.inf, np.inf, 0.0
    for _ in range(1 + (top > 1)):
        for at in range(k):
            if done < lowers[at] <= limit:
                keys[count] = scratch.found[at] = distance(divergence, csr, row, centroids, at, scratch)
                nearest, farthest = min(nearest, keys[count]), max(farthest, keys[count])
                found[count] = at
                count += 1
        # A distance is a score plus a constant of the row. That is at least `nearest - best`, since the
        # centroid whose score is at most `best` has been measured.
        done, limit = limit, best + (farthest - nearest) + (abs(best) + farthest) * closeness
    return count


@part
def _use_dense_formula(
    divergence: Any, csr: CsrView, row: int, centroids: Centroids, count: int, closeness: float, lists: Lists
) -> bool:
    """List the ordered candidates anew, keyed by their dense distance where it might order them otherwise."""
    keys, changed = lists.keys[1], False
    for i in range(count):
        at, key = lists.labels[1, i], keys[i]
        near_last = i > 0 and key - keys[i - 1] <= key * closeness
        if near_last or (i + 1 < count and keys[i + 1] - key <= keys[i + 1] * closeness):
            support = centroids.supports[at, : centroids.summary[at, NONZEROS]]
            key, changed = dense_distance(divergence, csr, row, centroids.exact[at], support), True
        lists.labels[0, i], lists.keys[0, i] = at, key
    return changed
