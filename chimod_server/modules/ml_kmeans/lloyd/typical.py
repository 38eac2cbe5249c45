"""How far an ordinary row is from its centroid, whatever the far ones do."""

import math
from dataclasses import replace

import numpy as np

from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from chimod_server.numerics.sampling import Sample
from chimod_server.passes.rows import Rows
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

TYPICAL_ROWS, TYPICAL_VALUES, FEWEST_TYPICAL = 128, 1 << 16, 4  # the rows that stand for the rest
TRIMMED = 32  # of those, one in this many is too far to count


def typical_distance(rows: Rows, metric: Metric, centroids: Array) -> Steps[float]:
    """A trimmed mean, over a few rows, of the distance to the nearest centroid."""
    info = rows.info
    count = min(max(TYPICAL_VALUES // info.dims, FEWEST_TYPICAL), TYPICAL_ROWS, info.rows)
    if info.weights is None:
        positions = np.arange(1, 2 * count, 2) * info.rows // (2 * count)
    else:
        _, places, weights = (yield from rows.run(Sample(0, count))).T
        positions = places[weights > 0].astype(np.int64)
    some, nearest = Block((yield from rows.fetch(positions))), np.full(len(positions), math.inf)
    for start in range(0, len(centroids), TYPICAL_ROWS):
        table = metric.approximate_distances(
            centroids[start : start + TYPICAL_ROWS], replace(info, nonzeros=None)
        )
        nearest = np.minimum(nearest, table.capped(some, nearest).min(axis=0))
        yield None
    near = sorted(nearest.tolist())[: -1 - len(nearest) // TRIMMED]
    return math.fsum(near) / max(len(near), 1)
