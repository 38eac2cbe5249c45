"""How hard the starts `auto` and `tree` work. It follows from the job's shape, and never from the machine.

Work is counted in *passes*: exact assignments of all the rows to all k centroids. A *price* is the share of
the objective that a step has to gain for each pass that it costs, if it is to be repeated.
"""

import math
from typing import NamedTuple

from chimod_server.modules.ml_kmeans.lloyd.stopping import work_of
from chimod_server.modules.ml_kmeans.seeding.sample import is_sketched, point_dims, window_size
from chimod_server.passes.source import RowsInfo

# The sample's rows for each centroid. A pair gives the least and the most.
ROWS_EACH, TREE_ROWS_EACH, COARSE_ROWS_EACH = (64, 192), (48, 192), 32
TREE_ROWS_A_COLUMN = 12
SHARES = (4, 1 << 13), (16, 1 << 15)  # for auto, also one row in so many, up to so many rows
FEWEST_ROWS, MOST_ROWS, FEWEST_EACH = 1024, 1 << 21, 16
FEWEST_SKETCHES = 4096  # the sketch of a sparse row is mostly noise
NEARLY_ALL = 1.4  # rows that are fewer than this many samples are all taken
COARSE_K, FEWEST_COARSE_ROWS = 64, 256
ONE_STAGE_ROWS, ONE_STAGE_VALUES = 2048, 1 << 18  # up to either, a draw costs more than it saves
ADDITIONS, ADDED_SHARE = 2, 8  # auto may enlarge its sample this often, by one row in so many

# Up to COARSE_K centroids, auto gathers them from cells: so many for each, with so many swaps in a run.
CELLS_EACH, MOST_CELLS, COARSE_CELLS_EACH, CELL_SWAPS = 10, 256, 3, 24
FEWEST_CELLS, FREE_CELL_WORK = (48, 128), 50_000_000  # more where so many multiplications pay for them

# A width is the number of centroids that a sweep offers each row.
NARROWEST, FIRST_WIDTH, WIDEST = 8, 16, (32, 256)
TREE_WIDTH_SHARE, TREE_WIDTH = 32, 24  # a tree's sweep offers one centroid in so many, and at least so many
SETTLING_SWEEPS, LAST_SWEEPS = 3, 12  # the most after a tree or a round of swaps, and at the end
SWEEP_OVERHEAD, PASS_OVERHEAD = 12, 24  # what each costs beside its distances, counted in centroids
TREE_PASS_K = 256  # a tree's sweeps are priced for at most this k, as a pass prunes most centroids beyond
SLOWER = 1.7  # a distance in a sweep, beside one in an exact pass, which works in 16 bits
ROUND_OVERHEAD = 4e6  # a round's Python, in the units of `work_of`
SWAP_WIDTHS = 110  # a round of swaps costs about as much as one sweep of this width

LEVEL_PRICE, SWEEP_PRICE, SWAP_PRICE, LAST_PRICE, TREE_PRICE = 0.1, 0.02, 0.03, 0.003, 0.4
GROSS, TREE_GROSS = 0.005, 0.05  # of the objective: swaps that gain this much are worth whatever they cost
# Rounds that do not gain their price may take some passes all the same, as the next one may find a better
# arrangement. That matters less the more centroids there are, as luck then evens out.
MOST_IDLE_PASSES, IDLE_PASSES_TIMES_K, IDLE_ROUNDS = 1, 128, (1, 8)
DEPTH = 0.1  # the share of the centroids that such a round moves
HOPEFUL = 0.12  # see `Effort.hopeful`


class Effort(NamedTuple):
    """Of one stage of the search."""

    k: int
    rows: int  # in the sample
    cells: int = 0  # small clusters to gather the first k from; with none, they grow as a tree
    cell_swaps: int = 0
    thorough: bool = False  # sweeps also follow each level of the tree, and the last round of swaps
    widest: int = NARROWEST
    candidate: float = 1.0  # the passes that it takes to offer each row of the sample one centroid
    sweep_price: float = TREE_PRICE
    round_gain: float = 0.0  # the share of the objective up to which a round of swaps is idle; 0: no rounds
    idle_rounds: int = 1
    hopeful: float = 1.0  # a split is tried if it gains this share of what a merge costs: sweeps do the rest


class Plan(NamedTuple):
    coarse: Effort | None  # on a small sample, to find the rows that the fine one must not miss
    fine: Effort
    additions: tuple[int, ...] = ()  # the most rows that each further draw may add to the fine sample


def tree_plan(info: RowsInfo, k: int) -> Plan:
    # A mean of r rows misses by 1 / r of their spread. In few dimensions the tree gains far more than that.
    rows = _sample_rows(info, k, k * _within(TREE_ROWS_A_COLUMN * point_dims(info), TREE_ROWS_EACH))
    widest = _within(k // TREE_WIDTH_SHARE, (TREE_WIDTH, _widest(info, k, rows)))
    candidate = _candidate(info, min(k, TREE_PASS_K), rows)
    fine = Effort(k, rows, widest=widest, candidate=candidate, round_gain=TREE_GROSS)
    return Plan(_coarse(info, math.isqrt(k), fine), fine)


def auto_plan(info: RowsInfo, k: int, guided: bool = False) -> Plan:
    """If `guided`, there is a coarse stage even where the sample is a few rows, and all that there are."""
    shared = max(min(info.rows // share, most) for share, most in SHARES)
    rows = info.rows if _is_small(info) else _sample_rows(info, k, max(k * _within(k, ROWS_EACH), shared))
    candidate = _candidate(info, k, rows)
    round_passes = SWAP_WIDTHS * candidate + SLOWER * k / info.rows  # the second term finds the neighbours
    idle_passes = min(IDLE_PASSES_TIMES_K / k, MOST_IDLE_PASSES)
    affordable = int(idle_passes / (round_passes + ROUND_OVERHEAD / work_of(info, k)))
    fine = Effort(
        k,
        rows,
        _cells(info, k, rows) if k <= COARSE_K else 0,
        CELL_SWAPS,
        thorough=True,
        widest=_widest(info, k, rows),
        candidate=candidate,
        sweep_price=SWEEP_PRICE,
        round_gain=min(SWAP_PRICE * round_passes, GROSS),
        idle_rounds=_within(affordable, IDLE_ROUNDS),
        hopeful=HOPEFUL,
    )
    additions = () if rows == info.rows else (rows // ADDED_SHARE,) * ADDITIONS
    return Plan(_coarse(info, k, fine, guided), fine, additions)


def _coarse(info: RowsInfo, k: int, fine: Effort, guided: bool = False) -> Effort | None:
    k = min(k, COARSE_K)
    rows = max(COARSE_ROWS_EACH * k, FEWEST_COARSE_ROWS)
    if not guided and fine.rows == info.rows and (info.rows <= 2 * rows or _is_small(info)):
        return None
    # Cells take fewer steps than a tree, but only a tree's clusters are good to grow on from.
    return Effort(k, min(rows, info.rows), min(COARSE_CELLS_EACH * k, fine.cells), cell_swaps=k)


def _cells(info: RowsInfo, k: int, rows: int) -> int:
    fewest = _within(FREE_CELL_WORK // (rows * point_dims(info)), FEWEST_CELLS)
    return min(_within(CELLS_EACH * k, (fewest, MOST_CELLS)), max(window_size(info), 2 * k))


def _is_small(info: RowsInfo) -> bool:
    return info.rows <= max(ONE_STAGE_ROWS, ONE_STAGE_VALUES // (point_dims(info) + SWEEP_OVERHEAD))


def _candidate(info: RowsInfo, k: int, rows: int) -> float:
    return SLOWER * rows / info.rows / (k + PASS_OVERHEAD)


def _widest(info: RowsInfo, k: int, rows: int) -> int:
    """Sorting a list of neighbours takes the square of its width, and must not outlast the sweeps."""
    return _within(rows // k * (point_dims(info) + 8) // 8, WIDEST)


def _sample_rows(info: RowsInfo, k: int, wanted: int) -> int:
    fewest = FEWEST_SKETCHES if is_sketched(info) else FEWEST_ROWS
    rows = max(min(wanted, MOST_ROWS), FEWEST_EACH * k, fewest)
    return info.rows if info.rows < NEARLY_ALL * rows else rows


def _within(value: int, limits: tuple[int, int]) -> int:
    return min(max(value, limits[0]), limits[1])
