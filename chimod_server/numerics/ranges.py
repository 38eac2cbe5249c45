"""The least and the greatest value of each column."""

import math
import threading
from dataclasses import dataclass

import numpy as np

from chimod_server.numerics.csr_view import row_size
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block, Csr

ROW_SECONDS, VALUE_SECONDS = 3e-8, 5e-9  # what they cost NumPy


@dataclass(frozen=True, slots=True)
class Ranges:
    """(2, dims) float64: the minima and the maxima."""

    def run(self, shard: Shard) -> Steps[Array]:
        dims, lock = shard.whole.dims, threading.Lock()
        low, high = ends = np.full((2, dims), [[math.inf], [-math.inf]], shard.info.dtype)
        stored = np.full(dims, shard.info.rows * (shard.info.nonzeros is None))

        def visit(block: Block, *_: int) -> None:
            values = block.values
            if isinstance(values, Csr):
                with lock:
                    np.minimum.at(low, values.indices, values.data)
                    np.maximum.at(high, values.indices, values.data)
                    np.add.at(stored, values.indices, 1)
                return
            found = values.min(axis=0), values.max(axis=0)
            with lock:
                ends[:] = self.merge(ends, np.array(found))

        yield from shard.scan(visit, ROW_SECONDS + row_size(shard.info) * VALUE_SECONDS)
        gaps = stored < shard.info.rows
        low[gaps], high[gaps] = np.minimum(low[gaps], 0), np.maximum(high[gaps], 0)
        return ends.astype(np.float64) + 0.0  # which sign of zero came first must not matter

    def merge(self, first: Array, second: Array) -> Array:
        return np.array([np.minimum(first[0], second[0]), np.maximum(first[1], second[1])])
