"""Which assigner serves a metric on a shard."""

from typing import Protocol

from chimod_server.modules.ml_kmeans.kernels.assigner import Assigner
from chimod_server.modules.ml_kmeans.kernels.cuda import cuda_assigner
from chimod_server.modules.ml_kmeans.kernels.dense.assigner import dense_assigner
from chimod_server.modules.ml_kmeans.kernels.sparse.assigner import SparseAssigner
from chimod_server.modules.ml_kmeans.kernels.sparse.divergences import Divergence
from chimod_server.numerics.norms import Euclidean, Norm
from chimod_server.passes.shard import Shard
from clio_client.contract.blocks import Array


class Distance(Protocol):
    """What the kernels need to know of a metric."""

    @property
    def divergence(self) -> Divergence: ...

    @property
    def norm(self) -> Norm | None: ...

    @property
    def center(self) -> str: ...


def assigner_for(metric: Distance, shard: Shard, first: Array, repeated: bool) -> Assigner:
    """`first` are the first centroids. Unless `repeated`, the assigner makes one pass, and keeps no sums."""
    summing = repeated and metric.center == "mean"
    if metric.norm is None or shard.info.nonzeros is not None:
        return SparseAssigner(shard, first, metric.divergence, summing)
    on_card = cuda_assigner(shard, first, repeated) if isinstance(metric.norm, Euclidean) else None
    return on_card or dense_assigner(shard, first, metric.norm, summing, repeated)
