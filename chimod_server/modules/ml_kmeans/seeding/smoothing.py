"""Freeing a start under `kl` from its zeros.

A row is all but infinitely far from a centroid that lacks one of its columns, and its own centroid has them
all. So on sparse counts Lloyd's iterations move almost no row, unless the centroids are smoothed.
"""

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.tasks import Assign, Evaluate
from chimod_server.modules.ml_kmeans.metrics.centers import updated_centroids
from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from chimod_server.passes.rows import Rows
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array

ITERS = 6


def after_smoothing(rows: Rows, metric: Metric, start: Array) -> Steps[Array]:
    """The means after a few iterations with smoothed centroids, if those are better than `start`."""
    if metric.name != "kl" or (start.all(axis=0) == start.any(axis=0)).all():
        return start
    centroids = start
    for _ in range(ITERS):
        smooth = _smoothed(centroids)
        sums = yield from rows.run(Assign(metric, smooth, None))
        centroids = yield from updated_centroids(rows, metric, sums, smooth)
    before = yield from rows.run(Evaluate(metric, start))
    after = yield from rows.run(Evaluate(metric, centroids))
    return centroids if after.objective < before.objective else start


def _smoothed(centroids: Array) -> Array:
    """Each centroid keeps its total, and spreads half of it over the columns as all of them together do."""
    columns, totals = (centroids.sum(axis, np.float64) for axis in range(2))
    smooth = np.outer(totals, columns / (columns.sum() or 1))
    smooth += centroids
    smooth /= 2
    return smooth.clip(max=np.finfo(centroids.dtype).max, out=smooth).astype(centroids.dtype, copy=False)
