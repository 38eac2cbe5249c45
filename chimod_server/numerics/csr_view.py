"""Dense and sparse rows in one form, for kernels that serve both."""

from typing import NamedTuple

import numpy as np

from chimod_server.devices.cpu.jit import frozen, kernel
from chimod_server.passes.source import RowsInfo
from clio_client.contract.blocks import Array, Block, Csr

UNWEIGHTED = frozen(np.empty(0))


class CsrView(NamedTuple):
    """Row i is `data[starts[i] : starts[i + 1]]`. Its columns are as many, from `starts[i] * sparse` on."""

    data: Array
    columns: Array  # int32; dense rows all share one list
    starts: Array  # (rows + 1,) int64
    sparse: int


def csr_view(values: Array | Csr) -> CsrView:
    if isinstance(values, Csr):
        return CsrView(frozen(values.data), frozen(values.indices), frozen(values.indptr), 1)
    dims = values.shape[1]
    columns, starts = np.arange(dims, dtype=np.int32), np.arange(0, values.size + 1, dims)
    return CsrView(frozen(values.reshape(-1)), frozen(columns), frozen(starts), 0)


def weights_of(block: Block) -> Array:
    """Empty if the rows have none."""
    weights: Array = UNWEIGHTED if block.weights is None else frozen(block.weights)
    return weights


@kernel
def mark_columns(columns: Array, used: Array) -> None:
    """Several times as fast as NumPy's indexing, which first widens the columns to 64 bits."""
    for at in range(len(columns)):
        used[np.uint32(columns[at])] = True


def row_size(info: RowsInfo) -> float:
    """How many values are stored for the average row."""
    return info.dims if info.nonzeros is None else info.nonzeros / max(info.rows, 1)
