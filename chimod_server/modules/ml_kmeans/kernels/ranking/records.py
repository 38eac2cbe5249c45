"""The arrays that the dense ranking kernels work on.

A row's scores are dealt out among *buckets* by their slot's number. If the least scores of n buckets are
within some limit, then so are n scores; so a limit for the n nearest is found among the buckets alone.
"""

from typing import NamedTuple

from chimod_server.devices.cpu.references import by_reference
from clio_client.contract.blocks import Array

NO_SCORE = 2**31 - 1  # above the bits of any float32 that is not negative, NaN included
NO_COPY = -1
CANDIDATES, FARTHEST = range(2)  # the items of `Scratch.totals`


@by_reference
class Distinct(NamedTuple):
    """Equal centroids share a slot, or no filter could tell them apart. Each still has its own place."""

    firsts: Array  # int32: for each slot in use, the lowest index of its centroids
    nexts: Array  # (k,) int32: the next centroid that equals each, or NO_COPY


@by_reference
class Scratch(NamedTuple):
    """One thread's. Scores are the bits of their magnitudes, which order as the numbers do."""

    scores: Array  # (rows, slots) int32: every score of a tile
    minima: Array  # (rows, buckets or more) int32: the least in each bucket
    words: Array  # the two parts of the tile's `Quantized`
    scales: Array
    # An item for each row of the tile:
    likely: Array  # int32: a score that its nearest few by the filter are within
    cutoff: Array  # int32: a score that its truly nearest few are within
    squared_error: Array  # float32: Q of its error bound
    linear_error: Array  # float32: A
    stretch: Array  # float32: R
    # An item for each of one row's candidates:
    candidates: Array  # int32: its slot, and later its index
    keys: Array  # int32: by which to choose among them
    distances: Array  # float64
    table: Array  # (HEIGHT, slots) float64: all the distances of a few rows, where no filter is used
    totals: Array  # float64: the spare candidates that the filter has left, and the greatest distance written
