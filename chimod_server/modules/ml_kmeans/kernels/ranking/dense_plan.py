"""The ways to rank dense rows, and what each costs. All give the same bits, so this is only about time."""

from dataclasses import dataclass

from chimod_server.devices.cpu.vector import HAS_AVX2, HAS_BYTE_PRODUCTS, VECTOR_BYTES
from chimod_server.modules.ml_kmeans.kernels.dense.plan import INT8_DIMS, QUANTIZED_RANGE
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import Direct, Int8, Int16, Quantizer
from chimod_server.modules.ml_kmeans.kernels.dense.records import PANEL
from chimod_server.numerics.norms import Euclidean, Norm
from chimod_server.passes.validation import magnitudes_of
from clio_client.contract.blocks import Array

# What a row costs one core, in seconds: for itself and for each of its columns or bytes.
NANOSECOND = 1e-9 if VECTOR_BYTES >= 64 else 3e-9  # cores with narrower vectors are older too
ROW_SECONDS = 4 * NANOSECOND
SCORE_SECONDS, SCORE_BYTE_SECONDS = 0.04 * NANOSECOND, 0.0024 * NANOSECOND  # for each centroid
QUANTIZE_SECONDS, QUANTIZE_COLUMN_SECONDS = 20 * NANOSECOND, 0.08 * NANOSECOND
PLACE_SECONDS, PLACE_COLUMN_SECONDS = 6 * NANOSECOND, 0.08 * NANOSECOND  # for each of the `top`
CANDIDATE_SECONDS, CANDIDATE_COLUMN_SECONDS = 10 * NANOSECOND, 0.05 * NANOSECOND  # for each that is not
# With no filter: for each distance and each of its terms; for each pair of them that is put in order.
DISTANCE_SECONDS, TERM_SECONDS, PAIR_SECONDS = 0.12 * NANOSECOND, 0.035 * NANOSECOND, 0.02 * NANOSECOND
WRITE_SECONDS = 1.5 * NANOSECOND  # and for each of the `top`
INT8_BYTES = 1.0 if HAS_BYTE_PRODUCTS else 1.3  # what a column costs, in bytes of the other filters

LEAST_QUANTIZED = 9  # centroids that can repay quantizing a row
INT8_CENTROIDS_A_PLACE = 96 if HAS_BYTE_PRODUCTS else 256  # with fewer, it leaves too many candidates
INT8_LEAST_DIMS = 32
MOST_UNFILTERED, MOST_UNFILTERED_BYTES = 128, 1 << 20  # centroids, and their panels, that need no filter
PATIENCE = 1e-3  # seconds that a filter may lose before the next finer way takes over


@dataclass(slots=True)
class Way:
    """A way to rank, and how it has done."""

    quantizer: Quantizer | None  # its filter's; None measures every centroid
    row_seconds: float
    saving: float = 0.0  # seconds a row, over the next finer way
    loss: float = -PATIENCE  # it is passed over while this is positive


def slots_for(count: int) -> int:
    return -(-count // PANEL) * PANEL


def candidate_seconds(dims: int) -> float:
    return CANDIDATE_SECONDS + dims * CANDIDATE_COLUMN_SECONDS


def can_quantize(norm: Norm, centroids: Array) -> bool:
    if not isinstance(norm, Euclidean) or len(centroids) < LEAST_QUANTIZED:
        return False
    return QUANTIZED_RANGE[0] < magnitudes_of(centroids).largest < QUANTIZED_RANGE[1]


def ways_for(count: int, dims: int, itemsize: int, quantizable: bool, top: int) -> list[Way]:
    """For `count` distinct centroids, from the coarsest on. Each is quicker than the next, at its best."""
    slots = slots_for(count)
    placing = top * PLACE_SECONDS + min(top, count) * dims * PLACE_COLUMN_SECONDS
    quantizing = QUANTIZE_SECONDS + dims * QUANTIZE_COLUMN_SECONDS + slots * SCORE_SECONDS / 2

    def filtering(column_bytes: float) -> float:
        return ROW_SECONDS + slots * (SCORE_SECONDS + dims * column_bytes * SCORE_BYTE_SECONDS) + placing

    possible = []  # from the finest on
    if slots <= MOST_UNFILTERED and slots * dims * 8 <= MOST_UNFILTERED_BYTES:
        ordering = 0 if top == 1 else ROW_SECONDS + slots * count * PAIR_SECONDS + top * WRITE_SECONDS
        possible.append(Way(None, slots * (DISTANCE_SECONDS + dims * TERM_SECONDS) + ordering))
    possible.append(Way(Direct(), filtering(itemsize)))
    if quantizable:
        possible.append(Way(Int16(), filtering(2) + quantizing))
        if HAS_AVX2 and INT8_LEAST_DIMS <= dims <= INT8_DIMS and count >= top * INT8_CENTROIDS_A_PLACE:
            possible.append(Way(Int8(), filtering(INT8_BYTES) + quantizing))
    ways = possible[:1]
    for way in possible[1:]:
        way.saving = ways[0].row_seconds - way.row_seconds
        if way.saving > 0:
            ways.insert(0, way)
    return ways
