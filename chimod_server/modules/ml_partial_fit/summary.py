"""What a model keeps of the rows that it has seen, and how that is stored."""

import math
from functools import lru_cache
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import numpy as np
from xxhash import xxh32_intdigest

from chimod_server.devices.cpu.references import by_reference
from clio_client.contract.blocks import Array
from clio_client.errors import DataError

# A cluster's rows are summed in three parts: two halves, and the strays, which lie far from both.
# A fourth sum counts them all again, but forgets the older ones.
STRAYS, RECENT = 2, 3
PARTS, SUMS = 3, 4
UNKNOWN = -1.0  # in place of a squared length

FORMAT = 1
HEAD = 2  # items of a stored summary: its format, and a checksum of the centres that it belongs to
LARGEST_SUM = 1e250


@by_reference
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


@by_reference
class Workspace(NamedTuple):
    """What the kernels keep beside a summary. None of it is stored."""

    means: Array  # (k, dims), in the rows' type
    changed: Array  # (k,) bool: the means that are out of date
    lengths: Array  # (k, PARTS): the squared length of each part's mean, or UNKNOWN; for sparse rows
    later: Array  # (k,): about the weight that each cluster will gain from the batch's later chunks
    expected: Array  # (k,): about what each will weigh at the batch's end; during a split
    point: Array  # (dims,): the mean of the half that leaves; likewise
    stale: Array  # (1,) bool: set when a guide moves
    unit: Array  # () int64: 1 if rows and guides count at unit length


@by_reference
class Chunk(NamedTuple):
    """Some rows: the fields of their `CsrView`, and then an item for each."""

    data: Array
    columns: Array
    starts: Array
    sparse: Array  # () int64
    weights: Array  # empty if there are none
    labels: Array  # int32: the nearest guide
    squares: Array  # the squared distance to it


@lru_cache(64)
def _places(k: int, dims: int) -> list[tuple[slice, tuple[int, ...]]]:
    """Where each field lies in the stored array, and its shape."""
    shapes = [(k, SUMS, dims), (k, dims), (k, SUMS), (k, PARTS), (k,), (k,), (k,), (1,)]
    ends = accumulate(map(math.prod, shapes), initial=HEAD)
    return list(zip(starmap(slice, pairwise(ends)), shapes, strict=True))


def stored_size(k: int, dims: int) -> int:
    return int(_places(k, dims)[-1][0].stop)


def summary_in(stored: Array, k: int, dims: int) -> Summary:
    """Views of one flat array."""
    return Summary._make([stored[place].reshape(shape) for place, shape in _places(k, dims)])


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
