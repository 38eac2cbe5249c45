"""K-means on an NVIDIA card. docs/gpu.md describes a pass and derives the filter's error bound.

The rest of this package is imported only once there is a card to use.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from chimod_server.modules.ml_kmeans.kernels.assigner import Assigner
from chimod_server.passes.shard import Shard
from clio_client.contract.blocks import Array

if TYPE_CHECKING:
    from chimod_server.devices.cuda.card import Card

CENTROID_BYTES = 48  # on the card for each value of a centroid, about: its forms and its cluster's sums
ROW_OVERHEAD = 16  # what a score costs beyond its columns, in multiply-adds


def card_for(shard: Shard, k: int, repeated: bool) -> Card | None:
    """The card, if passes of this shard over k centroids should run there."""
    device, info = shard.resources.device, shard.info
    if device is None or info.nonzeros is not None or not info.rows:
        return None
    work = info.rows * k * (info.dims + ROW_OVERHEAD)
    return device.card_for(work if repeated else work / 10, k * info.dims * CENTROID_BYTES)


def cuda_assigner(shard: Shard, first: Array, repeated: bool) -> Assigner | None:
    if (card := card_for(shard, len(first), repeated)) is None:
        return None
    from chimod_server.modules.ml_kmeans.kernels.cuda.assigner import CudaAssigner

    return CudaAssigner(shard, card, first, repeated)
