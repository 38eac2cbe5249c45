"""Ward's agglomeration of weighted points that are in memory."""

import math
from dataclasses import replace

import numpy as np

from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

BATCH = 128  # points whose partners are sought at once


def merged(metric: Metric, info: RowsInfo, points: Array, masses: Array, k: int) -> Steps[Array]:
    """Join the pair that costs least, until k points are left. `info` is of the rows that they come from."""
    points, masses = points.copy(), masses / masses.max() + 1e-300
    dense, caps = replace(info, nonzeros=None), np.full(len(points), math.inf)
    # Joining makes no other pair cheaper, so a cost that is out of date can wait until it is among the least.
    costs, partners = np.zeros(len(points)), np.zeros(len(points), np.int64)
    stale, order = np.ones(len(points), np.bool_), np.arange(len(points))
    while (left := len(points) - k) > 0:
        some = order[stale[order]][:BATCH]
        if len(some):
            table = metric.approximate_distances(points[some], dense).capped(
                Block(points), caps[: len(points)]
            )
            table = table * (masses / (masses[some, None] + masses))
            table[np.arange(len(some)), some] = math.inf
            partners[some], costs[some] = table.argmin(axis=1), table.min(axis=1) * masses[some]
            stale[some], order = False, costs.argsort(kind="stable")
            yield None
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


def _ready(cheapest: Array, partners: Array, stale: Array) -> Array:
    """A point of each pair that can be joined now. Two that choose each other are, whatever comes first."""
    others = partners[cheapest]
    mutual = cheapest[
        (partners[others] == cheapest) & (cheapest < others) & ~(stale[cheapest] | stale[others])
    ]
    return mutual if len(mutual) or stale[cheapest[0]] else cheapest[:1]
