"""Which columns of sparse rows are in use."""

import math
from dataclasses import dataclass, replace

import numpy as np

from chimod_server.numerics.csr_view import csr_view, mark_columns, row_size
from chimod_server.passes.rows import Rows
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

ROW_SECONDS, VALUE_SECONDS = 1e-9, 5e-10  # to mark the columns
WORTH_NARROWING = 0.75  # sparse rows lose their unused columns if at most this share is left


def narrowed(info: RowsInfo, given: Array | None) -> RowsInfo:
    """The rows at the widest that they can be after `columns_to_keep`."""
    if info.nonzeros is None:
        return info
    dims, used = info.dims, info.nonzeros + 1
    if given is not None:
        dims, used = max(dims, given.shape[1]), used + int(np.count_nonzero(given != 0))
    return replace(info, dims=min(dims, math.ceil(used / WORTH_NARROWING)))


def columns_to_keep(rows: Rows, given: Array | None) -> Steps[Array | None]:
    """Those in use, or None for all. The rest add nothing to any distance, but cost k times each a pass."""
    dims, nonzeros = rows.info.dims, rows.info.nonzeros
    wider = given is not None and given.shape[1] > dims
    if nonzeros is None or (nonzeros > 16 * dims and not wider):
        return None
    used = np.zeros(dims if given is None else max(dims, given.shape[1]), np.bool_)
    if given is not None:
        used[: given.shape[1]] = given.any(axis=0)
    used[:dims] |= yield from rows.run(_UsedColumns())
    used[0] = True  # there must be one
    columns = np.flatnonzero(used)
    return columns if wider or len(columns) <= WORTH_NARROWING * dims else None


@dataclass(frozen=True)
class _UsedColumns:
    def run(self, shard: Shard) -> Steps[Array]:
        used = np.zeros(shard.whole.dims, np.bool_)

        def mark(block: Block, *_: int) -> None:
            mark_columns(csr_view(block.values).columns, used)

        yield from shard.scan(mark, ROW_SECONDS + row_size(shard.info) * VALUE_SECONDS)
        return used

    def merge(self, first: Array, second: Array) -> Array:
        return first | second
