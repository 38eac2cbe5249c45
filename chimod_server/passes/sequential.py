"""For methods that must meet the rows in order: the rows come to the fit, a block at a time."""

from bisect import bisect_left
from dataclasses import dataclass, replace

import numpy as np

from chimod_server.passes.rows import Rows
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block, Csr, joined_blocks


def take(rows: Rows, positions: range | Array) -> Steps[Block]:
    """The rows at these ascending positions, with their weights. Sparse rows stay sparse."""
    parts = yield from rows.run(_Take(positions))
    return parts[0] if len(parts) == 1 else joined_blocks(parts)


def as_array(positions: range | Array) -> Array:
    return np.arange(positions.start, positions.stop) if isinstance(positions, range) else positions


@dataclass(frozen=True, slots=True)
class _Take:
    positions: range | Array

    def run(self, shard: Shard) -> Steps[list[Block]]:
        first = shard.first_row
        parts: list[Block] = []
        low, high = (bisect_left(self.positions, row) for row in (first, first + shard.info.rows))
        local = as_array(self.positions[low:high]) - first
        for run, start, stop in shard.runs_of(local):
            if parts:
                yield None
            with shard.source.pin(start, stop) as block:
                parts.append(copied(block, local[run] - start))
        return parts

    def merge(self, first: list[Block], second: list[Block]) -> list[Block]:
        return first + second


def copied(block: Block, picks: Array) -> Block:
    """Some of the block's rows, which outlast its pin."""
    values, weights = block.values, None if block.weights is None else block.weights[picks]
    if not isinstance(values, Csr):
        return Block(values.take(picks, axis=0), weights)
    lengths = np.diff(values.indptr)[picks]
    indptr = np.append(0, lengths.cumsum())
    items = np.repeat(values.indptr[picks] - indptr[:-1], lengths) + np.arange(indptr[-1])
    return Block(
        replace(values, data=values.data[items], indices=values.indices[items], indptr=indptr), weights
    )
