"""Drawing rows at random, whatever order they are read in."""

import math
from dataclasses import dataclass

import numpy as np

from chimod_server.numerics.csr_view import weights_of
from chimod_server.numerics.random import reservoir_sample
from chimod_server.passes.shard import MOST_ROWS, Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

ROW_SECONDS, DRAWN_SECONDS = 2e-9, 2e-7  # for each row, and for each that is drawn


@dataclass(frozen=True, slots=True)
class Sample:
    """Draw rows by weight, without replacement: the earliest entries of `reservoir_sample`."""

    seed: int
    count: int

    def run(self, shard: Shard) -> Steps[Array]:
        heaps = np.full((shard.threads, self.count + 8, 3), math.inf)[:, : self.count]  # a cache line apart

        def visit(block: Block, start: int, thread: int) -> None:
            reservoir_sample(self.seed, shard.first_row + start, len(block), weights_of(block), heaps[thread])

        if shard.info.weights is None:  # positions alone decide, so no row is read
            for start in range(0, shard.info.rows, MOST_ROWS):
                visit(Block(np.empty((min(MOST_ROWS, shard.info.rows - start), 0))), start, 0)
                yield None
        else:
            yield from shard.scan(visit, ROW_SECONDS + DRAWN_SECONDS * self.count / shard.whole.rows)
        return self._earliest(heaps.reshape(-1, 3))

    def merge(self, first: Array, second: Array) -> Array:
        return self._earliest(np.concatenate([first, second]))

    def _earliest(self, entries: Array) -> Array:
        return entries[np.lexsort((entries[:, 1], entries[:, 0]))[: self.count]]
