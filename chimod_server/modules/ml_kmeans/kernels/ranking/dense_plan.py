"""What each method of ranking dense rows costs. All give the same bits, so this is only about time."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from chimod_server.devices.cpu.vector import HAS_AVX2, HAS_BYTE_PRODUCTS, VECTOR_BYTES
from chimod_server.modules.ml_kmeans.kernels.dense.plan import INT8_DIMS
from chimod_server.modules.ml_kmeans.kernels.dense.records import PANEL
from chimod_server.modules.ml_kmeans.kernels.ranking import products
from chimod_server.modules.ml_kmeans.kernels.ranking.boxes import BOXES
from chimod_server.modules.ml_kmeans.kernels.ranking.filtered import DIRECT, INT8, INT16, LEAST_QUANTIZED
from chimod_server.modules.ml_kmeans.kernels.ranking.records import Method, slots_for
from chimod_server.modules.ml_kmeans.kernels.ranking.unfiltered import UNFILTERED

# What a row costs one core, in seconds: for itself and for each of its columns or bytes.
NANOSECOND = 1e-9 if VECTOR_BYTES >= 64 else 3e-9  # cores with narrower vectors are older too
ROW_SECONDS = 4 * NANOSECOND
SCORE_SECONDS, SCORE_BYTE_SECONDS = 0.04 * NANOSECOND, 0.0024 * NANOSECOND  # for each centroid
QUANTIZE_SECONDS, QUANTIZE_COLUMN_SECONDS = 20 * NANOSECOND, 0.08 * NANOSECOND
PLACE_SECONDS, PLACE_COLUMN_SECONDS = 6 * NANOSECOND, 0.08 * NANOSECOND  # for each of the `top`
CANDIDATE_SECONDS, CANDIDATE_COLUMN_SECONDS = 10 * NANOSECOND, 0.05 * NANOSECOND  # for each that is not
# With no filter: for each distance and each of its terms; for each pair of them that is put in order.
DISTANCE_SECONDS, TERM_SECONDS, PAIR_SECONDS = 0.12 * NANOSECOND, 0.03 * NANOSECOND, 0.02 * NANOSECOND
WRITE_SECONDS = 1.5 * NANOSECOND  # and for each of the `top`
VISIT_SECONDS, VISIT_COLUMN_SECONDS = 3e-8, NANOSECOND  # for each node or leaf of a tree
# What a value costs, in bytes of the direct filter.
INT8_BYTES, PRODUCT_SHARE = 1.0 if HAS_BYTE_PRODUCTS else 1.3, 0.8
# What it costs to set a method up: for itself, and for each value of the centroids.
FILTER_SETUP, FILTER_VALUE_SETUP, TREE_SETUP, TREE_VALUE_SETUP = 1.5e-4, 1e-9, 5e-4, 1e-7

INT8_CENTROIDS_A_PLACE = 96 if HAS_BYTE_PRODUCTS else 256  # with fewer, it leaves too many candidates
INT8_LEAST_DIMS = 32
MOST_UNFILTERED, MOST_PANEL_BYTES = 128, 1 << 20  # centroids that need no filter; the bytes of plain panels
MOST_BOXED_DIMS = 16
REACH = 0.9  # of a search, in the sides of a leaf's box, if a leaf's worth of centroids is wanted


@dataclass(frozen=True, slots=True, eq=False)
class Way:
    """A method, and what it costs for centroids of one shape.

    Its *surplus* is the work that depends on the data: candidates beyond the `top`, or visits to a tree.
    """

    method: Method
    row_seconds: float  # if there is no more surplus than is `expected`
    surplus_seconds: float = 0.0  # for each unit of the kernel's surplus
    expected: float = 0.0  # units a row
    setup_seconds: float = 0.0
    saving: float = math.inf  # seconds a row, over the next way


@lru_cache(256)
def ways_for(count: int, dims: int, itemsize: int, euclidean: bool, top: int, rows: float) -> tuple[Way, ...]:
    """For `count` distinct centroids and about so many rows in all.

    Each is quicker than the next at its best, and more easily slowed by the data. The last always serves.
    """
    best, *others = possible_ways(count, dims, itemsize, euclidean, top)
    ways = [best]
    for way in others:
        saving = best.row_seconds - way.row_seconds
        if saving > (way.setup_seconds - best.setup_seconds) / rows:
            ways.append(best := replace(way, saving=saving))
    return tuple(reversed(ways))


def possible_ways(count: int, dims: int, itemsize: int, euclidean: bool, top: int) -> list[Way]:
    """From the one that depends least on the data."""
    slots, measuring = slots_for(count), min(top, count) * dims * PLACE_COLUMN_SECONDS
    candidate = CANDIDATE_SECONDS + dims * CANDIDATE_COLUMN_SECONDS
    is_small = slots * dims * itemsize <= MOST_PANEL_BYTES
    quantizing = QUANTIZE_SECONDS + dims * QUANTIZE_COLUMN_SECONDS + slots * SCORE_SECONDS / 2

    def scoring(column_bytes: float) -> float:
        return ROW_SECONDS + slots * (SCORE_SECONDS + dims * column_bytes * SCORE_BYTE_SECONDS) + measuring

    def filtered(method: Method, seconds: float) -> Way:
        setup = FILTER_SETUP + count * dims * FILTER_VALUE_SETUP
        return Way(method, seconds + top * PLACE_SECONDS, candidate, setup_seconds=setup)

    ways = []
    if is_small and slots <= MOST_UNFILTERED:
        ordering = ROW_SECONDS + slots * count * PAIR_SECONDS + top * WRITE_SECONDS
        ways.append(Way(UNFILTERED, slots * (DISTANCE_SECONDS + dims * TERM_SECONDS) + ordering))
    ways.append(filtered(DIRECT, scoring(itemsize)))
    if euclidean and top == 1 and is_small and slots <= products.MOST_SLOTS and dims <= products.MOST_DIMS:
        ways.append(Way(products.PRODUCTS, scoring(itemsize * PRODUCT_SHARE), candidate))
    if euclidean and count >= LEAST_QUANTIZED:
        ways.append(filtered(INT16, scoring(2) + quantizing))
        if HAS_AVX2 and INT8_LEAST_DIMS <= dims <= INT8_DIMS and count >= top * INT8_CENTROIDS_A_PLACE:
            ways.append(filtered(INT8, scoring(INT8_BYTES) + quantizing))
    if dims <= MOST_BOXED_DIMS and count > PANEL:
        visit = VISIT_SECONDS + dims * VISIT_COLUMN_SECONDS
        visits = math.log(count, PANEL) + (1 + REACH * (top / PANEL) ** (1 / dims)) ** dims
        setup = TREE_SETUP + count * dims * TREE_VALUE_SETUP
        ways.append(Way(BOXES, visits * visit + 2 * top * PLACE_SECONDS, visit, visits, setup))
    return ways
