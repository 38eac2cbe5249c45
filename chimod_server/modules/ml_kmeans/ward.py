"""Ward's agglomeration of weighted points that are in memory."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from chimod_server.modules.ml_kmeans.metrics import Metric
from chimod_server.passes.rows import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

BATCH = 32  # points whose partners are sought at once


def merged(metric: Metric, info: RowsInfo, points: Array, masses: Array, k: int) -> Steps[Array]:
    """Join the pair that costs least, until k points are left. `info` is of the rows that they come from."""
    points, masses = points.copy(), masses / masses.max() + 1e-300
    dense, caps = replace(info, nonzeros=None), np.full(len(points), math.inf)
    # Joining makes no other pair cheaper, so a cost that is out of date can wait until it is the least.
    costs, partners = np.zeros(len(points)), np.zeros(len(points), np.int64)
    stale, gone = np.ones(len(points), np.bool_), np.zeros(len(points), np.bool_)
    for _ in range(len(points) - k):
        while stale[one := costs.argmin()]:
            stale[one] = False
            some = np.append(np.nonzero(stale)[0][: BATCH - 1], one)
            gauge = metric.gauge(points[some], dense)
            table = gauge.capped(Block(points), caps) * (masses / (masses[some, None] + masses))
            table[:, gone] = table[np.arange(len(some)), some] = math.inf
            partners[some], costs[some] = table.argmin(axis=1), table.min(axis=1) * masses[some]
            stale[some] = False
            yield None
        other = partners[one]
        heavy, light = (one, other) if masses[one] >= masses[other] else (other, one)
        masses[heavy] += masses[light]
        base = points[heavy : heavy + 1]
        pull = np.subtract(points[light], base, dtype=np.float64) * (masses[light] / masses[heavy])
        points[heavy] = metric.valid(base + pull, base)[0]
        gone[light], costs[light], stale[heavy] = True, math.inf, True
        stale = (stale | (partners == heavy) | (partners == light)) & ~gone
    return points[~gone]
