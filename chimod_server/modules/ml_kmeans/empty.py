"""Where the centroid of an empty cluster goes."""

from __future__ import annotations

import numpy as np

from chimod_server.modules.ml_kmeans.census import census, ranked
from chimod_server.modules.ml_kmeans.kernels.assigner import Totals
from chimod_server.modules.ml_kmeans.metrics import Metric
from chimod_server.modules.ml_kmeans.tasks import Assign
from chimod_server.passes.rows import Rows
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array


def refilled(
    rows: Rows, metric: Metric, policy: str, centroids: Array, previous: Array | None, totals: Totals
) -> Steps[tuple[Array, Totals]]:
    """Move the centroids of empty clusters onto rows, and assign again, for as long as that helps."""
    before = len(centroids)
    while 0 < len(empty := _empty(totals)) < before:
        before = len(empty)
        clusters = yield from census(rows, metric, centroids)
        donors = ranked(clusters.reaches)
        if not len(donors):
            break  # every row sits on a centroid
        if policy == "largest_sse":
            peak = clusters.reaches[donors[0]] * (rows.info.weights.largest if rows.info.weights else 1.0)
            costs = (yield from census(rows, metric, centroids, peak)).costs
            donors = donors[np.argsort(-costs[donors], kind="stable")]
        donors, centroids = donors[: len(empty)], centroids.copy()
        centroids[empty[: len(donors)]] = yield from rows.fetch(clusters.farthest[donors])
        totals = yield from rows.run(Assign(metric, centroids, previous))
    return centroids, totals


def _empty(totals: Totals) -> Array:
    weighed = totals.counts if totals.mass is None else totals.mass.any(axis=(1, 2))
    return np.nonzero(weighed == 0)[0]
