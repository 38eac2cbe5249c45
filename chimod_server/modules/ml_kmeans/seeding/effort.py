"""How hard the starts `auto` and `tree` work. It follows from the job's shape, and never from the machine.

Work is counted in *passes*: exact assignments of all the rows to all k centroids. A *price* is the share of
the objective that a step has to gain for each pass that it costs, if it is to be repeated.
"""

from typing import NamedTuple

from chimod_server.modules.ml_kmeans.seeding.sample import point_dims
from chimod_server.passes.source import RowsInfo

# The sample has these many rows for each centroid, more for more centroids; and a share of many rows.
ROWS_EACH, TREE_ROWS_EACH, COARSE_ROWS_EACH = (64, 192), 48, 32
SAMPLE_SHARE, SHARED_ROWS = 16, (1024, 1 << 15)
MOST_ROWS, FEWEST_EACH = 1 << 21, 16
NEARLY_ALL = 1.4  # rows that are fewer than this many samples are all taken
COARSE_K, FEWEST_COARSE_ROWS = 64, 256
ONE_STAGE_ROWS = 2048

# A width is the number of centroids that a sweep offers each row.
NARROWEST, FIRST_WIDTH, WIDEST = 8, 16, (32, 256)
SWEEP_OVERHEAD, PASS_OVERHEAD = 12, 24  # what each costs beside its distances, counted in centroids
SLOWER = 1.7  # a distance in a sweep, beside one in an exact pass, which works in 16 bits
SWAP_WIDTHS = 110  # a round of swaps costs about as much as one sweep of this width

LEVEL_PRICE, SWEEP_PRICE, SWAP_PRICE, LAST_PRICE = 0.1, 0.02, 0.015, 0.003
GROSS = 0.005  # of the objective: a round of swaps that gains this much is repeated whatever it costs
IDLE_PASSES, MOST_IDLE_ROUNDS = 1.0, 8  # for rounds that do not gain their price, as the next one may
DEPTH = 0.1  # the share of the centroids that a round moves on the off chance


class Effort(NamedTuple):
    """Of one stage of the search."""

    k: int
    rows: int  # in the sample
    widest: int = NARROWEST
    candidate: float = 0.0  # the passes that it takes to offer each row of the sample one centroid
    level_sweeps: int = 0  # after each level of the tree
    idle_rounds: int = 0  # of swaps
    round_gain: float = 0.0  # the share of the objective up to which a round is idle
    last_sweeps: int = 1


class Plan(NamedTuple):
    coarse: Effort | None  # on a small sample, to find the rows that the fine one must not miss
    fine: Effort


def tree_plan(info: RowsInfo, k: int) -> Plan:
    return Plan(None, Effort(k, _sample_rows(info, k, TREE_ROWS_EACH * k), FIRST_WIDTH))


def auto_plan(info: RowsInfo, k: int) -> Plan:
    rows = _sample_rows(
        info, k, max(k * _within(k, ROWS_EACH), _within(info.rows // SAMPLE_SHARE, SHARED_ROWS))
    )
    coarse_k = min(k, COARSE_K)
    coarse = Effort(coarse_k, max(COARSE_ROWS_EACH * coarse_k, FEWEST_COARSE_ROWS))
    if info.rows <= ONE_STAGE_ROWS or rows == info.rows <= 2 * coarse.rows:
        return Plan(None, _thorough(info, k, info.rows))
    return Plan(coarse, _thorough(info, k, rows))


def _thorough(info: RowsInfo, k: int, rows: int) -> Effort:
    candidate = SLOWER * rows / info.rows / (k + PASS_OVERHEAD)
    swap = SWAP_WIDTHS * candidate + SLOWER * k / info.rows  # the second term finds the neighbours
    # Sorting a list of neighbours takes the square of its width, and must not outlast the sweeps that use it.
    widest = _within(rows // k * (point_dims(info) + 8) // 8, WIDEST)
    idle_rounds = _within(int(IDLE_PASSES / swap), (1, MOST_IDLE_ROUNDS))
    return Effort(k, rows, widest, candidate, 1, idle_rounds, min(SWAP_PRICE * swap, GROSS), last_sweeps=12)


def _sample_rows(info: RowsInfo, k: int, wanted: int) -> int:
    rows = max(min(wanted, MOST_ROWS), FEWEST_EACH * k, SHARED_ROWS[0])
    return info.rows if info.rows < NEARLY_ALL * rows else rows


def _within(value: int, limits: tuple[int, int]) -> int:
    return min(max(value, limits[0]), limits[1])
