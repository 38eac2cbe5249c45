"""The one look that every row gets on arrival: is it finite, and what range do its values span?"""

from __future__ import annotations

import math

import numpy as np

from chimod_server.devices.cpu.jit import frozen, kernel
from chimod_server.passes.rows import Extent, RowsInfo
from clio_client.contract.blocks import Array, Block, Csr
from clio_client.errors import DataError


@kernel
def _magnitude_bits(bits: Array, out: Array) -> None:
    """Magnitudes order as their bit patterns do, and NaN sorts above infinity."""
    word = bits.dtype.type
    largest, smallest = word(0), word(-1)
    for i in range(len(bits)):
        doubled = word(bits[i] << word(1))  # drops the sign
        largest = max(largest, doubled)
        smallest = min(smallest, word(doubled - word(1)))  # zero wraps round, out of the way
    out[0], out[1] = largest >> word(1), word(smallest + word(1)) >> word(1)


def extent_of(values: Array) -> Extent:
    """`largest` is NaN or infinite if any value is."""
    bits = frozen(values.reshape(-1).view(f"u{values.itemsize}"))
    out = np.empty(2, bits.dtype)
    _magnitude_bits(bits, out)
    largest, smallest = out.view(values.dtype).tolist()
    return Extent(largest, smallest or math.inf)


def survey(block: Block, first_row: int = 0) -> RowsInfo:
    """Describe a block, or refuse it and name the first bad value. Rows count from `first_row`."""
    values = block.values
    flat = values.data if isinstance(values, Csr) else values.reshape(-1)
    extent = extent_of(flat)
    if not math.isfinite(extent.largest):
        at = int(np.argmin(np.isfinite(flat)))
        if isinstance(values, Csr):
            row, column = int(np.searchsorted(values.indptr, at, "right")) - 1, int(values.indices[at])
        else:
            row, column = divmod(at, values.shape[1])
        found = "NaN" if np.isnan(flat[at]) else "infinity"
        raise DataError(f"the data has {found} at row {first_row + row}, column {column}")
    weights = None
    if block.weights is not None:
        weights = extent_of(block.weights)
        if not math.isfinite(weights.largest) or block.weights.min(initial=0) < 0:
            row = int(np.argmin(np.isfinite(block.weights) & (block.weights >= 0)))
            raise DataError(
                f"the weight of row {first_row + row} is {block.weights[row]}; "
                "weights must be finite and not negative"
            )
    nonzeros = len(flat) if isinstance(values, Csr) else None
    return RowsInfo(len(block), values.shape[1], values.dtype, extent, weights, nonzeros)


def joined(first: RowsInfo, second: RowsInfo) -> RowsInfo:
    """Describe two runs of rows of the same form as one."""
    return RowsInfo(
        first.rows + second.rows,
        max(first.dims, second.dims),
        first.dtype,
        first.values | second.values,
        first.weights and second.weights and first.weights | second.weights,
        None if first.nonzeros is None else first.nonzeros + (second.nonzeros or 0),
    )
