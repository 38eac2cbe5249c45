"""Choosing how to run a pass. Every plan gives the same bits, so this is only about time and memory."""

from __future__ import annotations

from dataclasses import dataclass

from chimod_server.devices.cpu.vector import HAS_BYTE_PRODUCTS
from chimod_server.modules.ml_kmeans.kernels.cpu.codings import Coding, Direct, Int8, Int16
from chimod_server.modules.ml_kmeans.kernels.cpu.records import PANEL
from chimod_server.passes.rows import RowsInfo

# Outside this range of magnitudes a code's float32 steps would overflow or say nothing.
CODED_RANGE = 2.0**-36, 2.0**48
INT8_DIMS = 1 << 16  # past this, a product of int8 codes could overflow
GROUP_BYTES = 8192  # of centroids in a group: enough that its bound is cheap beside scoring it
MAX_WIDTH = 256  # more place bits than this cost the scores too much precision
TILE_BYTES = 1 << 19  # of rows, to stay in a core's L2 cache


@dataclass(frozen=True, slots=True)
class Plan:
    codings: tuple[Coding, ...]  # the filters to try, from the coarsest to Direct
    keep_codes: bool  # encode each row once, not in every pass that needs it
    width: int  # slots in a group
    tile_rows: int


def codings_for(info: RowsInfo) -> tuple[Coding, ...]:
    """All that can serve for these rows under the Euclidean norm."""
    if not CODED_RANGE[0] < info.values.largest < CODED_RANGE[1]:
        return (Direct(),)
    return (
        (Int8(), Int16(), Direct()) if HAS_BYTE_PRODUCTS and info.dims <= INT8_DIMS else (Int16(), Direct())
    )


def plan_for(info: RowsInfo, k: int, euclidean: bool, spare: int, repeated: bool) -> Plan:
    """`spare` is the memory that there is for per-row state; `repeated`, whether more passes will follow."""
    rows, dims = max(info.rows, 1), info.dims
    keep_codes = repeated and rows * (2 * dims + 64) <= spare
    codings = codings_for(info)[-_worth_trying(info, k, keep_codes) :] if euclidean else (Direct(),)
    row_bytes = dims * (info.dtype.itemsize, 2, 1)[len(codings) - 1]

    panels, widest = -(-k // PANEL), MAX_WIDTH // PANEL
    per_group = min(max(round(GROUP_BYTES / (row_bytes * PANEL)), 1), widest) if repeated else widest
    most = max(-(-panels // widest), min(max(dims // 2, 64), 256))  # wide rows' bounds stay smaller than they
    groups = max(1, min(-(-panels // per_group), most, (spare // rows - 8) // 4))
    if groups == 1:  # rows are read once, so the tile need only outlast the latency of memory
        tile_rows = max(TILE_BYTES // 4 // row_bytes, 48)
    else:
        tile_rows = max(TILE_BYTES // (row_bytes + 8 * groups), 256)
    # An odd number of cache lines, or one row's scores for all the groups would crowd one cache set.
    tile_rows = min(tile_rows, 1024, rows, (1 << 21) // row_bytes) // PANEL * PANEL | PANEL
    return Plan(codings, keep_codes, -(-panels // groups) * PANEL, tile_rows)


def _worth_trying(info: RowsInfo, k: int, keep_codes: bool) -> int:
    """How many filters, counting back from Direct. A code pays only when many centroids share its cost."""
    row_bytes = info.dims * info.dtype.itemsize
    gain = (row_bytes - 32) * (k - 16)
    if row_bytes < 48 or k <= (24 if keep_codes else 40) or gain < (2560 if keep_codes else 16384):
        return 1
    return 3 if info.dims >= 96 and k >= 384 else 2
