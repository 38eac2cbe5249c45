"""Choosing how to run a pass. Every plan gives the same bits, so this is only about time and memory."""

import math
from dataclasses import dataclass

from chimod_server.devices.cpu.lanes import FULL_WIDTH
from chimod_server.devices.cpu.vector import HAS_AVX2, HAS_BYTE_PRODUCTS
from chimod_server.modules.ml_kmeans.kernels.dense.projection import NO_AXES, principal_axes
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import (
    QUANTIZED_RANGE,
    Direct,
    Int8,
    Int16,
    Quantizer,
)
from chimod_server.modules.ml_kmeans.kernels.dense.records import MAX_WIDTH, PANEL, SIDE
from chimod_server.passes.source import RowsInfo
from clio_client.contract.blocks import Array

INT8_DIMS = 1 << 16  # past this, a product of int8 vectors could overflow
MAX_GROUPS = 256
ONE_PASS_WIDTH = 4  # groups are so much wider if their bounds will serve no later pass
TILE_ROWS, TILE_ROWS_A_GROUP, LEAST_TILE_ROWS = 4096, 96, 256
TILE_BYTES = 1 << 20 if FULL_WIDTH else 1 << 19  # a core's L2 cache, which is larger with AVX-512
MOST_TILE_BYTES = 2 << 20  # in any one of a thread's arrays
TILES_A_THREAD = 4  # at least, so that threads finish together
NARROW_BYTES, WIDE_BYTES = 96, 200  # in a row whose scores cost far less, or more, than a group's bookkeeping

# What a row costs one core: for itself, for each column, and for each byte of it that meets a centroid.
ROW_SECONDS, COLUMN_SECONDS = 2e-9, 1e-10
SCORE_BYTE_SECONDS = 2e-12 if FULL_WIDTH else 4e-12
READ_SECONDS = 2e-10  # for each column, if the rows stream
MOST_SAVING = 4  # that axes are counted on for, since their filter may be dropped in mid-pass
SCORE_BYTES = 16  # keeping a score costs as much as so many more

# Quantizing pays when enough bytes of a row meet enough centroids: beyond FREE_BYTES, and beyond the first
# number of centroids here, their product must reach the second.
FREE_BYTES = 28 if HAS_BYTE_PRODUCTS else 56
QUANTIZED_ONCE, QUANTIZED_EACH_PASS = (8, 600), (40, 12_000)
HALVED_BYTES = 800  # it also pays for rows so wide, since a pass with few centroids waits for memory
# Finding a principal axis must be repaid by a pass with so many products, and so many more for each column.
AXIS_PRODUCTS, AXIS_COLUMN_PRODUCTS = 4e7, 1e5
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
    info: RowsInfo,
    first: Array,
    euclidean: bool,
    spare: int,
    repeated: bool,
    threads: int,
    streams: bool = False,
) -> Plan:
    """`spare` is the memory that there is for per-row state; `repeated`, whether more passes will follow.

    `streams`: the rows are read from a file whenever they are needed.
    """
    rows, (k, dims) = max(info.rows, 1), first.shape
    keep_quantized = repeated and rows * (2 * dims + 64) <= spare
    tries = _worth_trying(info, k, keep_quantized) if euclidean else 1
    quantizers = quantizers_for(info)[-tries:]
    row_bytes = dims * (info.dtype.itemsize, 2, 1)[len(quantizers) - 1]
    most_axes = int(rows * k * dims / (AXIS_PRODUCTS + dims * AXIS_COLUMN_PRODUCTS))
    axes = principal_axes(first, most_axes) if len(quantizers) > 1 else NO_AXES
    timed_bytes = row_bytes
    if axes.size:
        quantizers, row_bytes = (Int16(), *quantizers), 2 * axes.shape[1]
        timed_bytes = max(row_bytes, timed_bytes // MOST_SAVING)

    width = _best_width(k, row_bytes, len(quantizers) > 1) * (1 if repeated else ONE_PASS_WIDTH)
    most_groups = max(1, min(MAX_GROUPS, (spare // rows - 8) // 4))
    width = min(MAX_WIDTH, 1 << (max(SIDE, width, -(-k // most_groups)) - 1).bit_length())
    return Plan(
        quantizers,
        keep_quantized,
        width,
        _tile_rows(info, row_bytes, -(-k // width), threads),
        ROW_SECONDS
        + dims * (COLUMN_SECONDS + streams * READ_SECONDS)
        + k * (timed_bytes + SCORE_BYTES) * SCORE_BYTE_SECONDS,
        axes,
    )


def _tile_rows(info: RowsInfo, scored_bytes: int, groups: int, threads: int) -> int:
    """Enough that each group is picked by many, if they still fit in the cache."""
    wanted = min(max(TILE_ROWS, groups * TILE_ROWS_A_GROUP), TILE_BYTES // scored_bytes)
    wanted = max(min(wanted, info.rows // (TILES_A_THREAD * threads)), LEAST_TILE_ROWS)
    most = min(wanted, info.rows, MOST_TILE_BYTES // max(info.dims * info.dtype.itemsize, 4 * groups))
    return most // PANEL * PANEL | PANEL  # an odd number of cache lines, or the groups would crowd one set


def _best_width(k: int, row_bytes: int, quantized: bool) -> int:
    """Narrow groups skip more scores, but each costs every row some bookkeeping. The formula is a fit."""
    balanced = min(int(16 * math.sqrt(k / (row_bytes + 50))), MAX_WIDTH // 2)
    if row_bytes >= WIDE_BYTES and quantized:
        return max(PANEL, balanced * 4 // 5)
    least = 2 * SIDE if row_bytes >= WIDE_BYTES else 2 * PANEL if row_bytes > NARROW_BYTES else 4 * PANEL
    width = max(least, balanced)
    return width if k > 1.75 * width else k  # a second group would be too small to repay its bookkeeping


def _worth_trying(info: RowsInfo, k: int, keep_quantized: bool) -> int:
    """How many filters, counting back from Direct."""
    row_bytes = info.dims * info.dtype.itemsize
    free_centroids, least = QUANTIZED_ONCE if keep_quantized else QUANTIZED_EACH_PASS
    saves_reading = keep_quantized and info.stored_as is None and row_bytes >= HALVED_BYTES
    if max(0, row_bytes - FREE_BYTES) * (k - free_centroids) < least and not saves_reading:
        return 1
    large = info.dims >= INT8_LEAST_DIMS and k >= INT8_CENTROIDS and k * info.dims >= INT8_LEAST_VALUES
    return 3 if large else 2
