"""Drawing rows at random, whatever order they are read in."""

import math
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from chimod_server.numerics.csr_view import UNWEIGHTED, weights_of
from chimod_server.numerics.random import reservoir_sample
from chimod_server.passes.parallel import ThreadMemory
from chimod_server.passes.shard import MOST_ROWS, Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array

ROW_SECONDS, DRAWN_SECONDS = 2e-9, 2e-7  # for each row, and for each that is drawn
ENTRY_BYTES = 24


@dataclass(frozen=True, slots=True)
class Sample:
    """Draw rows by weight, without replacement: the earliest entries of `reservoir_sample`."""

    seed: int
    count: int

    def run(self, shard: Shard) -> Steps[Array]:
        weighted = shard.info.weights is not None
        with closing(ThreadMemory(shard, self.count * ENTRY_BYTES)) as memory:
            threads = memory.threads if weighted else 1
            heaps = np.full((threads, self.count + 8, 3), math.inf)[:, : self.count]  # a cache line apart

            def draw(start: int, rows: int, weights: Array, thread: int) -> None:
                reservoir_sample(self.seed, shard.first_row + start, rows, weights, heaps[thread])

            if weighted:
                seconds = ROW_SECONDS + DRAWN_SECONDS * self.count / shard.whole.rows
                yield from shard.scan(
                    lambda block, start, thread: draw(start, len(block), weights_of(block), thread),
                    seconds,
                    threads,
                )
            else:  # positions alone decide, so no row is read
                for start in range(0, shard.info.rows, MOST_ROWS):
                    draw(start, min(MOST_ROWS, shard.info.rows - start), UNWEIGHTED, 0)
                    yield None
        return self._earliest(heaps.reshape(-1, 3))

    def merge(self, first: Array, second: Array) -> Array:
        return self._earliest(np.concatenate([first, second]))

    def _earliest(self, entries: Array) -> Array:
        return entries[np.lexsort((entries[:, 1], entries[:, 0]))[: self.count]]
