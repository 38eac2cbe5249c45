"""What a model keeps of the rows that it has seen, and how that is stored."""

import math
from typing import NamedTuple

import numpy as np
from xxhash import xxh32_intdigest

from clio_client.contract.blocks import Array
from clio_client.errors import DataError

# A cluster's rows are summed in three parts: two halves, and the strays, which lie far from both.
# A fourth sum counts them all again, but forgets the older ones.
STRAYS, RECENT = 2, 3
PARTS, SUMS = 3, 4

FORMAT = 1
HEAD = 2  # items of a stored summary: its format, and a checksum of the centres that it belongs to
LARGEST_SUM = 1e250


class Summary(NamedTuple):
    """All float64. Changing a field, its place or its meaning needs a new FORMAT."""

    sums: Array  # (k, SUMS, dims): rows times their weights
    guides: Array  # (k, dims): rows join the cluster of the nearest; the recent mean, as last worked out
    masses: Array  # (k, SUMS)
    counts: Array  # (k, PARTS)
    claims: Array  # (k,): about the squared distance of the strays from the halves, fading while none come
    gains: Array  # (k,): about the most that a split would take off the objective
    floors: Array  # (k,): about the least that a merge with another cluster would add to it
    unguided: Array  # (1,): the weight that has come since the guides were worked out


def _shapes(k: int, dims: int) -> list[tuple[int, ...]]:
    return [(k, SUMS, dims), (k, dims), (k, SUMS), (k, PARTS), (k,), (k,), (k,), (1,)]


def stored_size(k: int, dims: int) -> int:
    return HEAD + sum(map(math.prod, _shapes(k, dims)))


def summary_in(stored: Array, k: int, dims: int) -> Summary:
    """Views of one flat array."""
    fields, at = [], HEAD
    for shape in _shapes(k, dims):
        fields.append(stored[at : (at := at + math.prod(shape))].reshape(shape))
    return Summary._make(fields)


def seal(stored: Array, centers: Array) -> None:
    stored[:HEAD] = FORMAT, xxh32_intdigest(centers.data)


def opened(stored: Array | None, centers: Array) -> Array | None:
    """A copy to work on, or None if the summary is of another format, or its model's centres were edited."""
    if stored is None or stored.shape != (stored_size(*centers.shape),) or stored.dtype != np.float64:
        return None
    if stored[:HEAD].tolist() != [FORMAT, xxh32_intdigest(centers.data)]:
        return None
    weights_on = HEAD + (SUMS + 1) * centers.size
    if not (stored.min() > -LARGEST_SUM and stored.max() < math.inf and stored[weights_on:].min() >= 0):
        raise DataError("the model's summary is damaged; without that array it can still be updated")
    return stored.copy()
