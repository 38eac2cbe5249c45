"""The arrays that the CPU kernels work on.

Centroids sit in *slots*, ordered so that neighbours share a *group*. A group is a whole number of *panels*;
a panel is the 16 centroids that one vector scores at once. Rows are handled a *tile* at a time.
"""

from typing import Any, NamedTuple

from clio_client.contract.blocks import Array

PANEL = 16
BATCH = 8  # the most rows that are scored together; lists of picked rows are padded to it
UNSCANNED = 2**31 - 1  # in place of a packed score

# The rows of `Codes.facts`, and the items of `CodedCentroids.limits` and `Sums.work`.
UNIT, NORM, RESIDUAL, OFFSET, FACTS = range(5)
REACH, WORST_RESIDUAL, WORST_SHARE = range(3)
MOVED, SCORED, RECHECKED = range(3)


class Codes(NamedTuple):
    """Vectors less the origin, each as a unit times small integers, of the same length as the real one."""

    words: Array  # (vectors, words) int32, each holding two or four columns
    # (FACTS, vectors) float32: the unit, the squared length, a bound on the distance to the real vector
    # (zero until it is encoded), and what `Int8` adds to each of its products.
    facts: Array


class Centroids(NamedTuple):
    exact: Array  # (k, dims), in the caller's order
    ids: Array  # (slots,) int32: the centroid in each slot; -1 pads the last group
    hidden: Array  # (slots,) bool: padding, or a copy of an earlier centroid, which can never win
    stale: Array  # (slots,) bool: moved, hidden or shown since the last pass
    panels: Array  # (slots / 16, dims, 16); infinite where hidden
    drift: Array  # (slots,) float32: how far each centroid has moved since the last pass
    group_drift: Array  # (groups,) float32: the most of those
    width: int  # slots in a group
    place_mask: int  # the low bits of a packed score, which hold the place within the group


class CodedCentroids(NamedTuple):
    codes: Codes  # by slot; the squared length is infinite where hidden
    panels: Array  # (slots / 16, words, 16) int32
    origin: Array  # (dims,)
    limits: Array  # (3,) float32: the greatest length, residual, and residual as a share of the length


class View(NamedTuple):
    """A tile of rows and the centroids, in all the forms that one filter reads."""

    norm: Any
    coding: Any
    rows: Array
    codes: Codes
    first_code: int  # of the tile, in `codes`
    centroids: Centroids
    coded: CodedCentroids


class Bounds(NamedTuple):
    """What is kept for each row between passes."""

    slot: Array  # (rows,) int32; all zero, like the bounds, before the first pass
    upper: Array  # (rows,) float32: at least the distance to its own centroid
    lower: Array  # (groups, rows) float32: at most the distance to any other centroid of the group


class Tile(NamedTuple):
    """One worker's scratch space. Each array's last axis is the rows of a tile."""

    firsts: Array  # (groups, rows) int32: the least packed score in the group
    seconds: Array  # (groups, rows) int32: the next
    picks: Array  # int32: a list of rows
    least: Array  # float32: the least lower bound
    best: Array  # int32: the least packed score in any group
    runner_up: Array  # int32: the next
    winner: Array  # int32: the slot of `best`
    squared_error: Array  # float32: Q of the row's error bound
    linear_error: Array  # float32: A of the row's error bound
    stretch: Array  # float32: R of the row's error bound
    cutoff: Array  # int32: a packed score above this cannot be the nearest centroid's
    bit_places: Array  # (256, 8) int32: the places of each byte's set bits


class Sums(NamedTuple):
    """One worker's share of the totals."""

    counts: Array  # (k,) int64
    sums: Array  # (k, limbs, dims padded to 8) int64; no limbs if sums are not wanted
    mass: Array  # (k, limbs, 8) int64; no limbs if the rows have no weights
    changed: Array  # (k,) bool
    magic: Array  # `Limbs.magic` of the sums
    mass_magic: Array
    work: Array  # int64
