"""Unit vectors as docs/metrics.md defines them. Dense and sparse rows come out with the same bits."""

import math

import numpy as np

from chimod_server.devices.cpu.jit import frozen, kernel, part
from chimod_server.numerics.csr_view import csr_view
from chimod_server.numerics.distances import exact_distances
from chimod_server.numerics.norms import Euclidean
from clio_client.contract.blocks import Array, Csr

PIECE_BYTES = 1 << 19  # of dense rows: still in cache when they are read again to be divided
FAINT = 2.0**-900  # squares may have underflowed in a sum this small
RESCUE = 2.0**600  # brings such a row, or one whose squares overflow, back into range


def normalize(values: Array | Csr, out: Array) -> None:
    """Write the rows at unit length to `out`, which is flat. A row of zeros stays as it is."""
    csr = csr_view(values)
    if isinstance(values, Csr):
        return _divide(csr.data, csr.starts, np.empty(0), out)
    step = max(8, PIECE_BYTES // (values.shape[1] * values.itemsize))
    origin, labels = np.zeros((1, values.shape[1]), values.dtype), np.zeros(min(step, len(values)), np.int32)
    squares = np.empty(len(labels))
    for start in range(0, len(values), step):
        exact_distances(Euclidean(), frozen(values[start : start + step]), origin, labels, squares)
        _divide(csr.data, csr.starts[start : start + step + 1], squares, out)


def first_zero_row(values: Array | Csr) -> int | None:
    csr = csr_view(values)
    row = _first_zero_row(csr.data, csr.starts)
    return row if row < len(values) else None


@part
def _squares(row: Array, scale: float) -> tuple[float, int]:
    total, nonzeros = 0.0, 0
    for i in range(len(row)):
        total += (row[i] * scale) * (row[i] * scale)
        nonzeros += row[i] != 0
    return total, nonzeros


@part
def _scale(row: Array, square: float, out: Array) -> bool:
    """`square` is the row's squared length. Returns whether the row has a direction."""
    # What is of unit length but for rounding is left alone, so that scaling twice changes nothing.
    scale, gap = 1.0, abs(square - 1)
    slack = 2.0**-21 if row.itemsize == 4 else 0.0
    if gap <= slack or (gap < 2.0**-30 and gap <= (_squares(row, 1.0)[1] + 4) * 2.0**-52):
        square = 1.0
    elif not FAINT <= square < math.inf:
        scale = RESCUE if square < 1 else 1 / RESCUE
        square = _squares(row, scale)[0]
    length = math.sqrt(square or 1.0)
    for i in range(len(row)):
        out[i] = row[i] * scale / length
    return square > 0


@kernel
def _divide(data: Array, starts: Array, squares: Array, out: Array) -> None:
    """`squares` holds the rows' squared lengths, or is empty."""
    for at in range(len(starts) - 1):
        row = data[starts[at] : starts[at + 1]]
        _scale(row, squares[at] if len(squares) else _squares(row, 1.0)[0], out[starts[at] :])


@part
def normalize_in_place(points: Array) -> bool:
    """`normalize` for a few dense points, within a kernel. Returns whether all have a direction."""
    directed = True
    for point in points:
        directed &= _scale(point, _squares(point, 1.0)[0], point)
    return directed


@kernel
def _first_zero_row(data: Array, starts: Array) -> int:
    for row in range(len(starts) - 1):
        at = starts[row]
        while at < starts[row + 1] and data[at] == 0:
            at += 1
        if at == starts[row + 1]:
            return row
    return len(starts) - 1
