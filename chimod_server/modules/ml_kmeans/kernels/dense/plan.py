"""Choosing how to run a pass. Every plan gives the same bits, so this is only about time and memory."""

import math
from dataclasses import dataclass

from chimod_server.devices.cpu.vector import HAS_BYTE_PRODUCTS
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import Direct, Int8, Int16, Quantizer
from chimod_server.modules.ml_kmeans.kernels.dense.records import PANEL, SIDE
from chimod_server.passes.source import RowsInfo

# Outside this range of magnitudes a code's float32 steps would overflow or say nothing.
CODED_RANGE = 2.0**-36, 2.0**48
INT8_DIMS = 1 << 16  # past this, a product of int8 codes could overflow
MAX_WIDTH = 256  # more place bits than this cost the scores too much precision
MAX_GROUPS = 256
TILE_ROWS, TILE_BYTES = 2048, 1 << 19  # to stay in a core's L2 cache
SLACK = 0.1  # `Plan.slack`, where a fresh bound can save enough scores to pay for itself


@dataclass(frozen=True, slots=True)
class Plan:
    quantizers: tuple[Quantizer, ...]  # the filters to try, from the coarsest to Direct
    keep_codes: bool  # encode each row once, not in every pass that needs it
    width: int  # slots in a group
    tile_rows: int
    slack: float  # the share by which an upper bound may grow before it is worth measuring anew
    row_seconds: float  # about the most that a row costs one core


def quantizers_for(info: RowsInfo) -> tuple[Quantizer, ...]:
    """All that can serve for these rows under the Euclidean norm."""
    if not CODED_RANGE[0] < info.values.largest < CODED_RANGE[1]:
        return (Direct(),)
    return (
        (Int8(), Int16(), Direct()) if HAS_BYTE_PRODUCTS and info.dims <= INT8_DIMS else (Int16(), Direct())
    )


def plan_for(info: RowsInfo, k: int, euclidean: bool, spare: int, repeated: bool, threads: int) -> Plan:
    """`spare` is the memory that there is for per-row state; `repeated`, whether more passes will follow."""
    rows, dims = max(info.rows, 1), info.dims
    keep_codes = repeated and rows * (2 * dims + 64) <= spare
    tries = _worth_trying(info, k, keep_codes) if euclidean else 1
    quantizers = quantizers_for(info)[-tries:]
    row_bytes = dims * (info.dtype.itemsize, 2, 1)[len(quantizers) - 1]

    width = _best_width(k, row_bytes, len(quantizers) > 1) if repeated else k
    most_groups = max(1, min(MAX_GROUPS, (spare // rows - 8) // 4))
    width = min(MAX_WIDTH, 1 << (max(SIDE, width, -(-k // most_groups)) - 1).bit_length())
    groups = -(-k // width)

    tile_rows = max(TILE_BYTES // (row_bytes + 8 * groups), 256 if groups > 4 else 48)
    tile_rows = min(tile_rows, TILE_ROWS, 4 * TILE_BYTES // row_bytes, max(rows // (4 * threads), 256), rows)
    return Plan(
        quantizers,
        keep_codes,
        width,
        tile_rows // PANEL * PANEL | PANEL,  # an odd number of cache lines, or the groups would crowd one set
        SLACK if groups >= 8 and row_bytes >= 64 else math.inf,
        2e-9 + dims * 1e-10 + k * (row_bytes + 16) * 2e-12,
    )


def _best_width(k: int, row_bytes: int, coded: bool) -> int:
    """Narrow groups skip more scores, but each costs every row some bookkeeping."""
    least = 32 if row_bytes < 400 else PANEL if coded else 8
    width = max(least, min(int(10 * math.sqrt(k / (row_bytes + 50))), 128))
    return width if k > 1.75 * width else max(k, PANEL * coded)


def _worth_trying(info: RowsInfo, k: int, keep_codes: bool) -> int:
    """How many filters, counting back from Direct. A code pays only when enough centroids share its cost."""
    row_bytes = info.dims * info.dtype.itemsize
    gain = max(0, row_bytes - 28) * (k - (8 if keep_codes else 40))
    if gain < (750 if keep_codes else 12000) and not (keep_codes and row_bytes >= 24 and k >= 400):
        return 1
    return 3 if info.dims >= 32 and k >= 128 and k * info.dims >= 90_000 else 2
