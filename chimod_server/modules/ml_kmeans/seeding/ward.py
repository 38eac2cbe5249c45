"""Ward's agglomeration of weighted points that are in memory."""

import math
from dataclasses import replace

import numpy as np

from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

BATCH = 128  # points whose partners are sought at once
TILE = 512  # points that they are measured against at once
LIGHTEST = 1e-300  # added to each mass, so that none is zero
CELL_BYTES = 32  # for each pair in a tile
POINT_BYTES, POINT_COPIES = 96, 4


def merging_memory(info: RowsInfo, count: int) -> int:
    """The bytes that `merged` needs for this many points, the points included."""
    tile = min(count, BATCH) * min(count, TILE) * CELL_BYTES
    return tile + count * (POINT_BYTES + POINT_COPIES * info.dims * info.dtype.itemsize)


def merged(metric: Metric, info: RowsInfo, points: Array, masses: Array, k: int) -> Steps[Array]:
    """Join the pair that costs least, until k points are left. `info` is of the rows that they come from."""
    points, masses = _without_copies(points, masses / masses.max() + LIGHTEST, k)
    dense = replace(info, nonzeros=None)
    # Joining makes no other pair cheaper, so a cost that is out of date can wait until it is among the least.
    costs, partners = np.zeros(len(points)), np.zeros(len(points), np.int64)
    stale, order = np.ones(len(points), np.bool_), np.arange(len(points))
    while (left := len(points) - k) > 0:
        some = order[stale[order]][:BATCH]
        if len(some):
            partners[some], costs[some] = yield from _best_partners(metric, dense, points, masses, some)
            stale[some], order = False, costs.argsort(kind="stable")
        ones = _ready(order[: left + 1], partners, stale)[:left]
        if not len(ones):
            continue
        others = partners[ones]
        heavy = np.where(masses[ones] >= masses[others], ones, others)
        light = ones + others - heavy
        masses[heavy] += masses[light]
        pull = (
            np.subtract(points[light], points[heavy], dtype=np.float64)
            * (masses[light] / masses[heavy])[:, None]
        )
        points[heavy] = metric.valid(points[heavy] + pull, points[heavy])

        joined, kept = np.zeros_like(stale), np.ones_like(stale)
        joined[heavy], joined[light], kept[light] = True, True, False
        stale |= joined | joined[partners]
        partners = np.maximum(kept.cumsum() - 1, 0)[partners[kept]]
        points, masses, costs, stale = points[kept], masses[kept], costs[kept], stale[kept]
        order = costs.argsort(kind="stable")
    return points


def _without_copies(points: Array, masses: Array, k: int) -> tuple[Array, Array]:
    """Equal points would all choose one partner, and so be joined one at a time. At least k points stay."""
    _, firsts, kinds = np.unique(
        points.view(f"V{points[0].nbytes}")[:, 0], return_index=True, return_inverse=True
    )
    originals = firsts[kinds]
    copies = np.flatnonzero(originals != np.arange(len(points)))[: max(len(points) - k, 0)]
    np.add.at(masses, originals[copies], masses[copies])
    return np.delete(points, copies, axis=0), np.delete(masses, copies)


def _best_partners(
    metric: Metric, info: RowsInfo, points: Array, masses: Array, some: Array
) -> Steps[tuple[Array, Array]]:
    """For `some` of the points: the other that each costs least to join, and that cost."""
    distances, caps = metric.approximate_distances(points[some], info), np.full(TILE, math.inf)
    partners, least = np.zeros(len(some), np.int64), np.full(len(some), math.inf)
    for start in range(0, len(points), TILE):
        others, weights = points[start : start + TILE], masses[start : start + TILE]
        table = distances.capped(Block(others), caps[: len(others)]) * (
            weights / (masses[some, None] + weights)
        )
        within = np.flatnonzero((start <= some) & (some < start + TILE))
        table[within, some[within] - start] = math.inf
        costs = table.min(axis=1)
        partners = np.where(costs < least, start + table.argmin(axis=1), partners)
        least = np.minimum(costs, least)
        yield None
    return partners, least * masses[some]


def _ready(cheapest: Array, partners: Array, stale: Array) -> Array:
    """A point of each pair that can be joined now. Two that choose each other are, whatever comes first."""
    others = partners[cheapest]
    mutual = cheapest[
        (partners[others] == cheapest) & (cheapest < others) & ~(stale[cheapest] | stale[others])
    ]
    return mutual if len(mutual) or stale[cheapest[0]] else cheapest[:1]
