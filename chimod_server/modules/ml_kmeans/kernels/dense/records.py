"""The arrays that the dense kernels work on.

Centroids sit in *slots*, ordered so that neighbours share a *group*. A *panel* is 16 slots, stored column by
column. Rows are handled a *tile* at a time, and a *pick* is a row's number within its tile. A row is *active*
if its bounds do not let it be skipped, and *ambiguous* if its scores leave it more than one candidate.
"""

from typing import Any, NamedTuple

from chimod_server.devices.cpu.lanes import LANES, REGISTER_LANES
from chimod_server.devices.cpu.references import by_reference
from chimod_server.passes.deferred import Deferred
from clio_client.contract.blocks import Array

PANEL = LANES
STRIP = REGISTER_LANES  # rows whose bounds are handled together
SIDE = 4  # centroids that are scored together, unless they are in the lanes; the least width of a group
MAX_WIDTH = 256  # of a group; more place bits than this cost the scores too much precision
BATCH = 32  # the most rows that are scored together; lists of picks are padded by this many
UNSCANNED = 2**31 - 1  # in place of a packed score
SCRATCH = -1  # in place of where a block starts in an array that only has a tile for each thread

# The rows of `Quantized.scales`, and the items of `CentroidPanels.limits` and `Sums.work`.
UNIT, NORM, RESIDUAL, OFFSET, SCALES = range(5)
HEADER = 2
LONGEST, WORST_RESIDUAL, WORST_SHARE = range(3)
MOVED, SCORED, RECHECKED, RECHECK_STEPS = range(4)
WORK = 16


@by_reference
class Quantized(NamedTuple):
    """Vectors less the origin, each as a unit times small integers, of the same length as the real one."""

    # (vectors, HEADER + words) int32: the unit and the squared length, then two or four columns a word.
    words: Array
    # (SCALES, vectors) float32: the unit, the squared length, a bound on the distance to the real vector
    # (zero until it is quantized), and what `Int8` adds to each product with it.
    scales: Array


@by_reference
class Centroids(NamedTuple):
    exact: Array  # (k, dims), in the caller's order
    ids: Array  # (slots,) int32: the centroid in each slot; -1 pads the last panel
    hidden: Array  # (slots,) bool: padding, or a copy of an earlier centroid, which can never win
    stale: Array  # (slots,) bool: moved, hidden or shown since the last pass
    drift: Array  # (slots,) float32: how far each centroid has moved since the last pass
    group_drift: Array  # (groups,) float32: the most of those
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
    limits: Array  # (3,) float32: the greatest length, residual, and residual as a share of the length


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

    marks: Array  # (groups, rows / STRIP) int32: the rows to score against each group; see `picks.py`
    firsts: Array  # (groups, rows) int32: for each of those in turn, its least packed score in the group
    seconds: Array  # and the next
    marked: Array  # (rows / STRIP,) int32: the rows that whichever step is running will work on
    chosen: Array  # int32: their list
    # An item for each row:
    home: Array  # int32: the group of its centroid, or -1 if its bounds let it be skipped
    winner: Array  # int32: the slot with its least score
    cutoff: Array  # int32: a packed score above this cannot be the nearest centroid's
    upper: Array  # float32: its upper bound, now that the centroids have moved
    squared_error: Array  # float32: Q of its error bound
    linear_error: Array  # float32: A of its error bound
    stretch: Array  # float32: R of its error bound
    rows: Array  # (rows, dims): those of a narrow block that have been widened; empty for other blocks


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
    slack: Array  # (): an upper bound is measured anew if it would grow by over this share
