"""The arrays that the dense ranking kernel works on.

A row's scores are dealt out among *buckets* by their centroid's number. If the least scores of n buckets are
within some limit, then so are n scores; so a limit for the n nearest is found among the buckets alone.
"""

from typing import NamedTuple

from chimod_server.devices.cpu.references import by_reference
from clio_client.contract.blocks import Array

NO_SCORE = 2**31 - 1  # above the bits of any float32 that is not negative, NaN included
CANDIDATES, FARTHEST = range(2)  # the items of `Scratch.tally`


class Limits(NamedTuple):
    """An item for each row of a tile."""

    likely: Array  # int32: a score that its nearest few by the filter are within
    cutoff: Array  # int32: a score that its truly nearest few are within
    squared_error: Array  # float32: Q of its error bound
    linear_error: Array  # float32: A
    stretch: Array  # float32: R


@by_reference
class Scratch(NamedTuple):
    """One thread's. Scores are the bits of their magnitudes, which order as the numbers do."""

    scores: Array  # (2, rows, slots) int32: every score of a tile, and the least in each bucket
    words: Array  # the tile's `Quantized`
    scales: Array  # (SCALES + 5, rows) float32: the rest of those, then the `Limits`
    lists: Array  # (2, slots) int32: one row's candidates, and keys by which to choose among them
    distances: Array  # (slots,) float64: of those candidates
    tally: Array  # float64: the candidates that the filter has left, and the greatest distance written
