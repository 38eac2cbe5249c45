"""K-means on an NVIDIA card. docs/gpu.md describes a pass and derives the filter's error bound.

The rest of this package is imported only once there is a card to use.
"""

from typing import TYPE_CHECKING

from chimod_server.modules.ml_kmeans.kernels.assigner import Assigner
from chimod_server.modules.ml_kmeans.kernels.seeder import Seeder, measuring_type
from chimod_server.passes.shard import Shard
from clio_client.contract.blocks import Array

if TYPE_CHECKING:
    from chimod_server.passes.device_rows import DeviceRows

CENTROID_BYTES = 48  # on the card for each value of a centroid, about: its forms and its cluster's sums
ROW_OVERHEAD = 16  # what a score costs beyond its columns, in multiply-adds
MOST_ROWS = (
    2**31
)  # of a shard: the card adds all its distances into one accumulator, which has room for no more
# What the card saves a prediction beside a fit, and a seeding beside a fit with one centroid.
ONE_PASS, SEEDING = 0.1, 64


def cuda_assigner(shard: Shard, first: Array, repeated: bool) -> Assigner | None:
    """None: the CPU should do it."""
    if (rows := _on_card(shard, len(first), 1 if repeated else ONE_PASS)) is None:
        return None
    from chimod_server.modules.ml_kmeans.kernels.cuda.assigner import CudaAssigner

    return CudaAssigner(rows, first, repeated)


def predicts_on_card(shard: Shard, k: int) -> bool:
    return _on_card(shard, k, ONE_PASS) is not None


def cuda_seeder(shard: Shard) -> Seeder | None:
    if (rows := seeds_on_card(shard)) is None:
        return None
    from chimod_server.modules.ml_kmeans.kernels.cuda.seeder import CudaSeeder

    return CudaSeeder(rows)


def seeds_on_card(shard: Shard) -> DeviceRows | None:
    """None also if float32 rows must be measured in float64, or the card has no room for the state."""
    if measuring_type(shard.whole) != shard.info.dtype or (rows := _on_card(shard, 1, SEEDING)) is None:
        return None
    from chimod_server.modules.ml_kmeans.kernels.cuda.seeder import ROW_BYTES

    return rows if shard.info.rows * ROW_BYTES <= rows.spare else None


def _on_card(shard: Shard, k: int, worth: float) -> DeviceRows | None:
    device, info = shard.resources.device, shard.info
    if device is None or info.nonzeros is not None or not 0 < info.rows <= MOST_ROWS:
        return None
    card = device.card_for(worth * info.rows * k * (info.dims + ROW_OVERHEAD), k * info.dims * CENTROID_BYTES)
    if card is None:
        return None
    from chimod_server.passes.device_rows import DeviceRows

    return DeviceRows.of(shard, card)
