"""Choosing how to run a pass. Every plan gives the same bits, so this is only about time and memory."""

import math
from dataclasses import dataclass

import numpy as np

from chimod_server.devices.cpu.lanes import FULL_WIDTH
from chimod_server.devices.cpu.vector import HAS_AVX2, HAS_BYTE_PRODUCTS
from chimod_server.modules.ml_kmeans.kernels.dense.projection import NO_AXES, principal_axes
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import QUANTIZED_RANGE, Direct, Int8, Int16, Quantizer, origin_of
from chimod_server.modules.ml_kmeans.kernels.dense.records import MAX_WIDTH, PANEL, SIDE
from chimod_server.passes.source import RowsInfo
from clio_client.contract.blocks import Array

INT8_DIMS = 1 << 16  # past this, a product of int8 vectors could overflow
MAX_GROUPS = 256
TILE_ROWS, TILE_ROWS_A_GROUP = 2048, 96
TILE_BYTES = 1 << 19 if FULL_WIDTH else 1 << 18  # to stay in a core's L2 cache, which is larger with AVX-512
LEAST_TILE_ROWS, LEAST_GROUPED_TILE_ROWS = 48, 256  # with many groups, each is picked by few of a tile's rows
FEW_GROUPS = 4
MOST_TILE_BYTES = 2 << 20
TILES_A_THREAD = 4  # at least, so that threads finish together
NARROW_BYTES, WIDE_BYTES = 96, 200  # in a row whose scores cost far less, or more, than a group's bookkeeping

# What a row costs one core: for itself, for each column, and for each byte of it that meets a centroid.
ROW_SECONDS, COLUMN_SECONDS = 2e-9, 1e-10
SCORE_BYTE_SECONDS = 2e-12 if FULL_WIDTH else 4e-12
READ_SECONDS = 2e-10  # for each column, if the rows stream
SCORE_BYTES = 16  # keeping a score costs as much as so many more

# Quantizing pays when enough bytes of a row meet enough centroids: beyond FREE_BYTES, and beyond the first
# number of centroids here, their product must reach the second.
FREE_BYTES = 28 if HAS_BYTE_PRODUCTS else 56
QUANTIZED_ONCE, QUANTIZED_EACH_PASS = (8, 600), (40, 12_000)
AXES_CENTROIDS, AXES_PRODUCTS = 36, 4e8  # it is worth looking for principal axes from these on
INT8_LEAST_DIMS, INT8_LEAST_VALUES = 32 if HAS_BYTE_PRODUCTS else 96, 90_000
INT8_CENTROIDS = 128 if HAS_BYTE_PRODUCTS else 600


@dataclass(frozen=True, slots=True)
class Plan:
    quantizers: tuple[Quantizer, ...]  # the filters to try, from the coarsest to Direct
    keep_quantized: bool  # quantize each row once, not in every pass that needs it
    width: int  # slots in a group
    tile_rows: int
    row_seconds: float  # about the most that a row costs one core
    axes: Array  # for the first filter, if it reads coordinates along a few axes


def quantizers_for(info: RowsInfo) -> tuple[Quantizer, ...]:
    """All that can serve for these rows under the Euclidean norm."""
    if not QUANTIZED_RANGE[0] < info.values.largest < QUANTIZED_RANGE[1]:
        return (Direct(),)
    return (Int8(), Int16(), Direct()) if HAS_AVX2 and info.dims <= INT8_DIMS else (Int16(), Direct())


def plan_for(
    info: RowsInfo, first: Array, euclidean: bool, spare: int, repeated: bool, threads: int, streams: bool = False
) -> Plan:
    """`spare` is the memory that there is for per-row state; `repeated`, whether more passes will follow.

    `streams`: the rows are read from a file whenever they are needed.
    """
    rows, (k, dims) = max(info.rows, 1), first.shape
    keep_quantized = repeated and rows * (2 * dims + 64) <= spare
    tries = _worth_trying(info, k, keep_quantized) if euclidean else 1
    quantizers = quantizers_for(info)[-tries:]
    row_bytes = dims * (info.dtype.itemsize, 2, 1)[len(quantizers) - 1]
    axes = NO_AXES
    if len(quantizers) > 1 and k >= AXES_CENTROIDS and rows * k * dims >= AXES_PRODUCTS and np.abs(first).max() < QUANTIZED_RANGE[1]:
        axes = principal_axes(first, origin_of(first))
    if axes.size:
        quantizers, row_bytes = (Int16(), *quantizers), 2 * axes.shape[1]

    width = _best_width(k, row_bytes, len(quantizers) > 1) if repeated else k
    most_groups = max(1, min(MAX_GROUPS, (spare // rows - 8) // 4))
    width = min(MAX_WIDTH, 1 << (max(SIDE, width, -(-k // most_groups)) - 1).bit_length())
    return Plan(
        quantizers,
        keep_quantized,
        width,
        _tile_rows(rows, row_bytes, -(-k // width), threads),
        ROW_SECONDS
        + dims * (COLUMN_SECONDS + streams * READ_SECONDS)
        + k * (row_bytes + SCORE_BYTES) * SCORE_BYTE_SECONDS,
        axes,
    )


def _tile_rows(rows: int, row_bytes: int, groups: int, threads: int) -> int:
    least = LEAST_GROUPED_TILE_ROWS if groups > FEW_GROUPS else LEAST_TILE_ROWS
    shared = max(rows // (TILES_A_THREAD * threads), LEAST_GROUPED_TILE_ROWS)
    cached = max(TILE_BYTES // row_bytes, least)
    most = min(cached, max(TILE_ROWS, groups * TILE_ROWS_A_GROUP), MOST_TILE_BYTES // row_bytes, shared, rows)
    return most // PANEL * PANEL | PANEL  # an odd number of cache lines, or the groups would crowd one set


def _best_width(k: int, row_bytes: int, quantized: bool) -> int:
    """Narrow groups skip more scores, but each costs every row some bookkeeping. The formula is a fit."""
    balanced = min(int(16 * math.sqrt(k / (row_bytes + 50))), MAX_WIDTH // 2)
    if row_bytes >= WIDE_BYTES:
        return max(2 * SIDE if k <= 2 * PANEL or not quantized else PANEL, balanced)
    width = max(2 * PANEL if row_bytes > NARROW_BYTES else 4 * PANEL, balanced)
    return width if k > 1.75 * width else k  # a second group would be too small to repay its bookkeeping


def _worth_trying(info: RowsInfo, k: int, keep_quantized: bool) -> int:
    """How many filters, counting back from Direct."""
    row_bytes = info.dims * info.dtype.itemsize
    free_centroids, least = QUANTIZED_ONCE if keep_quantized else QUANTIZED_EACH_PASS
    if max(0, row_bytes - FREE_BYTES) * (k - free_centroids) < least:
        return 1
    large = info.dims >= INT8_LEAST_DIMS and k >= INT8_CENTROIDS and k * info.dims >= INT8_LEAST_VALUES
    return 3 if large else 2
