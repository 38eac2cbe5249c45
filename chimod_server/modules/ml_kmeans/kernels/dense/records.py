"""The arrays that the dense kernels work on.

Centroids sit in *slots*, ordered so that neighbours share a *group*. A *panel* is 16 slots, stored column by
column. Rows are handled a *tile* at a time, and a *pick* is a row's number within its tile. A row is *active*
if its bounds do not let it be skipped. Its *home* is the group of its centroid, and its *rivals* are the
other groups that might win it. A *doubt* is a centroid, or the rest of a group, that scores near its winner.
"""

from typing import Any, NamedTuple

from chimod_server.devices.cpu.lanes import LANES
from chimod_server.devices.cpu.references import by_reference
from chimod_server.passes.deferred import Deferred
from clio_client.contract.blocks import Array

PANEL = LANES
SIDE = 4  # centroids that are scored together, unless they are in the lanes; the least width of a group
MAX_WIDTH = 256  # of a group; more place bits than this cost the scores too much precision
MOST_TRANSPOSED = 64  # items of a row that is scored with rows in the lanes
BATCH = 32  # the most rows that are scored together; lists of picks are padded by this many
INFINITE = 0x7F800000  # as a packed score
NO_HOME = -1  # of a row that is skipped, or whose centroid has not moved
SCRATCH = -1  # in place of where a block starts in an array that only has a tile for each thread

# The rows of `Quantized.scales`, and the items of `CentroidPanels.limits` and `Sums.work`.
UNIT, NORM, RESIDUAL, OFFSET, TAIL, SCALES = range(6)
HEADER = 2
LONGEST, WORST_RESIDUAL, WORST_SHARE, WORST_TAIL, LIMITS = range(5)
SHOWN, MOVERS = range(2)  # a group's two lists of members: all that can win, and those that have moved
HOME = 2  # in place of SHOWN, for rows that are read for the first time in a pass
MOVED, SCORED, RECHECKED, RECHECK_STEPS = range(4)
WORK = 16


@by_reference
class Quantized(NamedTuple):
    """Vectors less the origin, each as a unit times small integers, of the same length as the real one."""

    # (vectors, HEADER + words) int32: the unit and the squared length, then two or four columns a word.
    words: Array
    # (SCALES, vectors) float32: the unit, the squared length, a bound on the distance to the real vector
    # (zero until it is quantized), what `Int8` adds to each product with it, and the length of its tail.
    scales: Array


@by_reference
class Centroids(NamedTuple):
    exact: Array  # (k, dims), in the caller's order
    ids: Array  # (slots,) int32: the centroid in each slot; -1 pads the last panel
    hidden: Array  # (slots,) bool: padding, or a copy of an earlier centroid, which can never win
    stale: Array  # (slots,) bool: moved, hidden or shown since the last pass
    drift: Array  # (slots,) float32: how far each centroid has moved since the last pass
    group_drift: Array  # (groups,) float32: the most of those
    members: (
        Array  # (2, slots) int32: each group's lists of places, padded with INFINITE to a multiple of SIDE
    )
    sizes: Array  # (2, groups) int32: of those lists
    slot_of: Array  # (k,) int64
    hashes: Array  # (k,) uint32
    table: Array  # int32: a hash table of the centroids, to find copies
    width: Array  # (): slots in a group, a power of two. A packed score's low bits are the place among them


@by_reference
class CentroidPanels(NamedTuple):
    """The centroids as one filter reads them."""

    quantized: Quantized  # by slot; the squared length is infinite where hidden
    values: Array  # (slots / 16, words, 16) int32; or, with no quantizer, the values, infinite where hidden
    origin: Array  # (dims,)
    axes: Array  # (dims, axes) float32, if vectors are quantized as their coordinates; see `projection.py`
    limits: Array  # (LIMITS,) float32: the greatest length, residual, residual over length, and tail


@by_reference
class Planes(NamedTuple):
    """How the first centroids were split into groups, from the top down. There may be none."""

    origin: Array  # (dims,)
    axes: Array  # (splits, dims padded to LANES) float32, of unit length
    groups: Array  # (splits, 2) int32: the first group of the low side, and of the high side
    edges: Array  # (splits, 2) float32: the low side's greatest projection, and the high side's least


class View(NamedTuple):
    """A tile of rows and the centroids, in all the forms that one filter reads."""

    norm: Any
    quantizer: Any
    rows: Array
    quantized: Quantized  # from the tile's first row on
    centroids: Centroids
    panels: CentroidPanels


@by_reference
class Bounds(NamedTuple):
    """What is kept for each row between passes."""

    slot: Array  # (rows,) int32
    upper: Array  # (rows,) float32: at least the distance to its own centroid
    lower: Array  # (groups, rows) float32: at most the distance to any other centroid of the group


@by_reference
class Tile(NamedTuple):
    """One thread's scratch space."""

    # Marks and picks; see `picks.py`.
    active: Array
    rivals: Array  # (2, strips): the rows to score against each list of the current group's members
    marked: Array  # the rows that whichever step is running will work on
    chosen: Array  # their list
    homes: Array  # (groups + 1, rows): a list for each group
    home_sizes: Array  # (groups + 1,)
    challenged: Array  # the places in `chosen` of rows that the current group might win
    # An item for each pick of a scan:
    firsts: Array  # int32: its least packed score in the group
    seconds: Array  # int32: the next
    expansion_error: (
        Array  # (2,) float32: what an `Expansion` adds to those scores' Q, and to their R squared
    )
    # An item for each row:
    home: Array  # int32
    winner: Array  # int32: the slot that seems nearest so far
    near: Array  # float32: at most the distance to that
    ranges: Array  # (rows, 2) float64: during a re-check, where the contract's distance to the winner lies
    # An item for each doubt:
    doubt_rows: Array  # int32
    doubt_slots: Array  # int32: a slot, or the complement of a group's number
    doubt_bounds: Array  # float32: at most its distance
    # For a register of rows that have no bounds yet:
    centred: Array  # (pieces, rows x columns) float32: the rows less the origin of the `Planes`
    sides: Array  # (groups, rows) float32: how far they lie outside each group's planes
    rows: Array  # (rows, dims): the deferred ones that have been loaded


@by_reference
class Sums(NamedTuple):
    """One thread's share of the totals."""

    counts: Array  # (k or more,) int64
    sums: Array  # (k, limbs, dims padded to 8) int64; no limbs if sums are not wanted
    mass: Array  # (k, limbs, 8) int64; no limbs if the rows have no weights
    changed: Array  # (k or more,) bool
    work: Array  # int64
    accumulator: Array  # int64: the objective, while a block is measured


@by_reference
class Magic(NamedTuple):
    """`Limbs.magic` of each kind of sum."""

    sums: Array
    mass: Array


@by_reference
class Readout(NamedTuple):
    """Where a pass that measures writes each row's answer. Empty in other passes."""

    labels: Array  # int32
    distances: Array  # float64


class Starts(NamedTuple):
    """Where a block's first row is in each kind of array, or SCRATCH."""

    slots: int
    bounds: int
    quantized: int
    readout: int


@by_reference
class Targets(NamedTuple):
    """What rows are measured against, and how."""

    norm: Any
    quantizer: Any
    centroids: Centroids
    panels: CentroidPanels


@by_reference
class BlockArrays(NamedTuple):
    """A block of rows, and the arrays that have an item for each of them, from its `Starts` on."""

    rows: Array  # the first, which are ready to read
    deferred: Deferred  # the others
    weights: Array  # empty if there are none
    bounds: Bounds
    quantized: Quantized
    readout: Readout


@by_reference
class Workspace(NamedTuple):
    """What lasts through all the passes. `tiles` and `shares` have a part for each thread."""

    tiles: Tile
    shares: Sums
    magic: Magic
    planes: Planes
    tile_rows: Array  # (): the most in a tile
