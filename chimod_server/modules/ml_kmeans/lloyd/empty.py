"""Where the centroid of an empty cluster goes."""

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.assigner import ClusterSums
from chimod_server.modules.ml_kmeans.kernels.tasks import Assign
from chimod_server.modules.ml_kmeans.lloyd.statistics import Outliers, cluster_statistics, ranked
from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from chimod_server.passes.rows import Rows
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array


def refilled(
    rows: Rows, metric: Metric, policy: str, centroids: Array, previous: Array | None, sums: ClusterSums
) -> Steps[tuple[Array, ClusterSums]]:
    """Move the centroids of empty clusters onto rows, and assign again, until none is empty."""
    if policy == "keep":
        return centroids, sums
    for _ in centroids:  # a centroid on a row keeps that row, so each round fills one for good
        weighed = sums.counts if sums.mass is None else sums.mass.any(axis=(1, 2))
        if np.count_nonzero(weighed) == len(centroids):
            break
        empty = np.flatnonzero(weighed == 0)
        distances, positions = yield from rows.run(Outliers(metric, centroids, len(empty)))
        if not len(positions):
            break  # every row sits on a centroid
        if policy == "largest_sse":
            peak = distances[0] * (rows.info.weights.largest if rows.info.weights else 1.0)
            clusters = yield from cluster_statistics(rows, metric, centroids, peak)
            given = clusters.farthest[ranked(clusters.costs)]
            positions = np.concatenate([given, positions[~np.isin(positions, given)]])[: len(empty)]
        centroids = centroids.copy()
        centroids[empty[: len(positions)]] = yield from rows.fetch(positions)
        sums = yield from rows.run(Assign(metric, centroids, previous))
        # Even a cluster that has its old rows back now needs an update, if its centroid is one of them.
        sums = sums._replace(changed=np.ones_like(sums.changed))
    return centroids, sums


def without_empty(rows: Rows, metric: Metric, policy: str, centroids: Array) -> Steps[Array]:
    """`refilled`, outside an iteration."""
    sums = yield from rows.run(Assign(metric, centroids, None))
    return (yield from refilled(rows, metric, policy, centroids, None, sums))[0]
