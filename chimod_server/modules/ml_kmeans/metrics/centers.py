"""From clusters to their centres, by a metric's own rule."""

from chimod_server.modules.ml_kmeans.kernels.assigner import ClusterSums
from chimod_server.modules.ml_kmeans.kernels.means import means
from chimod_server.modules.ml_kmeans.kernels.sparse.assigner import table_bytes
from chimod_server.modules.ml_kmeans.metrics.columns import narrowed
from chimod_server.modules.ml_kmeans.metrics.medians import median_bytes, medians
from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from chimod_server.passes.rows import Rows
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array


def updated_centroids(rows: Rows, metric: Metric, sums: ClusterSums, centroids: Array) -> Steps[Array]:
    """New centroids for the clusters that `centroids` has just been given."""
    if metric.center == "median":
        return metric.valid((yield from medians(rows, metric, sums, centroids)), centroids)
    return metric.valid(means(sums, centroids, rows.info), centroids)


def metric_bytes(metric: Metric, info: RowsInfo, k: int, given: Array | None) -> int:
    """What a fit needs beyond the memory of dense Euclidean means. `given` are the caller's centroids."""
    used = narrowed(info, given)
    need = median_bytes(used, k) if metric.center == "median" else 0
    if metric.norm is None or info.nonzeros is not None:
        need += table_bytes(k, used.dims)
    if info.nonzeros is not None:
        need += info.dims * (k * info.dtype.itemsize + 16)  # `restore`, and the maps between columns
    return need
