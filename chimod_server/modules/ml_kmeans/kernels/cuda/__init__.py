"""K-means on an NVIDIA card. docs/gpu.md describes a pass and derives the filter's error bound."""

from chimod_server.devices.cuda.gpu import ANY_WORK, Demand
from chimod_server.modules.ml_kmeans.kernels.assigner import Assigner
from chimod_server.modules.ml_kmeans.kernels.cuda.frame import filter_pays
from chimod_server.modules.ml_kmeans.kernels.seeder import measuring_type
from chimod_server.passes.resources import Resources
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array
lazy from chimod_server.modules.ml_kmeans.kernels.cuda.assigner import CudaAssigner
lazy from chimod_server.modules.ml_kmeans.kernels.cuda.ranking import ranked
lazy from chimod_server.modules.ml_kmeans.kernels.cuda.resident import ResidentCentroids
lazy from chimod_server.modules.ml_kmeans.kernels.cuda.seeder import ROW_BYTES, CudaSeeder
lazy from chimod_server.passes.device_rows import DeviceRows

CENTROID_BYTES = 48  # on the card for each value of a centroid, about: its forms and its cluster's sums
ROW_OVERHEAD = 16  # what a score costs beyond its columns, in multiply-adds
MOST_ROWS = 2**31  # of a shard: the card adds all its distances into one accumulator, which holds no more
FIT_PASSES = 10  # full passes that a fit is worth, about, once bounds have skipped what they can
SEEDING_PASSES, SEEDING_POINTS = 64, 8  # the same for k-means++, and the points that each pass tries
# A greater `top` would have too many candidates; ranking.cuh says why.
MOST_TOP, MOST_TOP_OF_MANY, MANY_CENTROIDS = 32, 64, 512


def cuda_assigner(
    shard: Shard, first: Array, repeated: bool, resident: ResidentCentroids | None = None
) -> Assigner | None:
    """None: the CPU should do it."""
    rows = _on_card(shard, len(first), FIT_PASSES if repeated else 1)
    return None if rows is None else CudaAssigner(rows, first, repeated, resident)


def cuda_ranking(
    shard: Shard, centroids: Array, top: int, resident: ResidentCentroids | None = None
) -> Steps[tuple[Array, Array]] | None:
    rows = _on_card(shard, len(centroids), 1) if _ranks(centroids, top) else None
    return None if rows is None else ranked(rows, centroids, top, resident)


def _ranks(centroids: Array, top: int) -> bool:
    most = MOST_TOP_OF_MANY if len(centroids) >= MANY_CENTROIDS else MOST_TOP
    return filter_pays(*centroids.shape) and top <= most


def fits_on_card(resources: Resources, rows: Array, k: int) -> bool:
    if resources.device is None:
        return False
    count, dims = rows.shape
    demand = _demand(count, dims, rows.itemsize, k, FIT_PASSES, resources.threads)
    return resources.device.card_for(demand) is not None


def predicts_on_card(resources: Resources, rows: int, centroids: Array, top: int | None) -> bool:
    if resources.device is None or (top is not None and not _ranks(centroids, top)):
        return False
    k, dims = centroids.shape
    demand = _demand(rows, dims, centroids.itemsize, k, 1, resources.threads)
    return resources.device.card_for(demand) is not None


def cuda_seeder(shard: Shard) -> CudaSeeder | None:
    """None also if float32 rows must be measured in float64, or the card has no room for the state."""
    if measuring_type(shard.whole) != shard.info.dtype:
        return None
    rows = _on_card(shard, SEEDING_POINTS, SEEDING_PASSES)
    return CudaSeeder(rows) if rows is not None and shard.info.rows * ROW_BYTES <= rows.spare else None


def _on_card(shard: Shard, k: int, passes: int) -> DeviceRows | None:
    device, info = shard.resources.device, shard.info
    if device is None or info.nonzeros is not None or not 0 < info.rows <= MOST_ROWS:
        return None
    demand = _demand(info.rows, info.dims, info.stored_dtype.itemsize, k, passes, shard.workers)
    card = device.card_for(ANY_WORK if shard.source.on_card else demand)
    return None if card is None else DeviceRows.of(shard, card)


def _demand(rows: int, dims: int, itemsize: int, k: int, passes: int, threads: int) -> Demand:
    work = rows * k * (dims + ROW_OVERHEAD)
    return Demand(work, k * dims * CENTROID_BYTES, rows * dims * itemsize, passes, threads)
