"""Choosing how to run a pass. Every plan gives the same bits, so this is only about time and memory."""

from __future__ import annotations

from dataclasses import dataclass

from chimod_server.modules.ml_kmeans.kernels.cpu.records import PANEL
from chimod_server.passes.rows import RowsInfo

# Outside this range of magnitudes the int16 filter's float32 steps would overflow or say nothing.
CODED_RANGE = 2.0**-36, 2.0**48
GROUP_WORK = (
    4096  # columns times centroids in a group: enough that keeping its bound is cheap beside scoring it
)
MAX_WIDTH = 256  # more place bits than this cost the scores too much precision
MAX_GROUPS = 256
TILE_BYTES = 1 << 19  # of rows, to stay in a core's L2 cache


@dataclass(frozen=True, slots=True)
class Plan:
    coded: bool  # start with the int16 filter
    keep_codes: bool  # encode each row once, not in every pass that needs it
    width: int  # slots in a group
    tile_rows: int


def plan_for(info: RowsInfo, k: int, codable: bool, spare: int, repeated: bool) -> Plan:
    """`spare` is the memory that there is for per-row state; `repeated`, whether more passes will follow."""
    rows, dims = max(info.rows, 1), info.dims
    panels = -(-k // PANEL)
    per_group = (
        min(max(GROUP_WORK // (dims * PANEL), 1), MAX_WIDTH // PANEL) if repeated else MAX_WIDTH // PANEL
    )
    groups = max(1, min(-(-panels // per_group), MAX_GROUPS, (spare // rows - 8) // 4))
    width = -(-panels // groups) * PANEL

    # The direct filter's cost, in float32 columns times slots, against what encoding a row costs.
    direct = dims * panels * PANEL * info.dtype.itemsize // 4
    codable &= dims >= 48 // info.dtype.itemsize and CODED_RANGE[0] < info.values.largest < CODED_RANGE[1]
    keep_codes = codable and repeated and direct >= 1024 and rows * (8 + 4 * groups + 2 * dims + 44) <= spare
    coded = keep_codes or (codable and direct >= 4096 + 32 * dims)

    row_bytes = dims * (2 if coded else info.dtype.itemsize) + 8 * groups
    tile_rows = min(max(TILE_BYTES // row_bytes, 256 if dims <= 8192 else PANEL), 1024, rows + PANEL - 1)
    return Plan(coded, keep_codes, width, tile_rows // PANEL * PANEL)
