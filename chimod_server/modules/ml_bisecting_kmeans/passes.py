"""The two passes of a round. Each names the whole tree, so a shard that lost its state can route anew."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, NamedTuple

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.devices.cpu.memory import aligned
from chimod_server.modules.ml_bisecting_kmeans.kernels.route import Sums, descend, sample_leaves, sum_leaves
from chimod_server.modules.ml_bisecting_kmeans.kernels.rows import rows_of, write_squared_norms
from chimod_server.numerics.csr_view import row_size, weights_of
from chimod_server.numerics.limbs import limbs_for
from chimod_server.numerics.superaccumulator import ACCUMULATOR_DIGITS
from chimod_server.passes.parallel import ThreadMemory
from chimod_server.passes.row_state import RowState
from chimod_server.passes.sequential import copied
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block, joined_blocks

KEY = "nodes of rows"
SPARSE_VALUE_BYTES = 28
# What a row costs one core, and each of its bytes: to go down one level, and to be added to one limb.
ROW_SECONDS, LEVEL_BYTE_SECONDS, LIMB_BYTE_SECONDS = 4e-9, 3e-11, 2.5e-11

# Called with a block, the shard's row at which it starts, the thread, and each row's node and squared
# distance from that node's pivot.
Visit = Callable[[Block, int, int, Array, Array], None]


class Routes(NamedTuple):
    """The tree, as a row goes down it: to the child whose *pivot*, a centre of two-means, is nearer."""

    children: Array
    pivots: Array


class _RowNodes:
    def __init__(self, shard: Shard) -> None:
        self._shard, shape = shard, (shard.info.rows,)
        self._row_nodes = RowState(shard.resources.budget, shape, np.int32)
        self._distances = RowState(shard.resources.budget, shape, np.float64)
        self.nodes = 0  # of the tree down which every row has been routed

    def scan(
        self, routes: Routes, visit: Visit, row_seconds: float, threads: int | None = None
    ) -> Steps[None]:
        behind = self.nodes != len(routes.children)
        (children, pivots), info = map(frozen, routes), self._shard.info
        norms = np.empty(len(pivots))
        if behind and info.nonzeros is not None:
            write_squared_norms(pivots, norms)

        def route(block: Block, start: int, thread: int) -> None:
            span = start, start + len(block), behind
            with self._row_nodes.window(*span) as row_nodes, self._distances.window(*span) as distances:
                if behind:
                    descend(rows_of(block), children, pivots, norms, row_nodes, distances)
                visit(block, start, thread, row_nodes, distances)

        levels = behind * (1 if self.nodes else len(children).bit_length())
        yield from self._shard.scan(
            route, row_seconds + levels * (ROW_SECONDS + row_bytes(info) * LEVEL_BYTE_SECONDS), threads
        )
        self.nodes = len(children)

    def close(self) -> None:
        self._row_nodes.close()
        self._distances.close()


def row_bytes(info: RowsInfo) -> int:
    """A sparse value counts with its column, and with what gathering it takes."""
    return math.ceil(
        row_size(info) * (info.dtype.itemsize + SPARSE_VALUE_BYTES * (info.nonzeros is not None))
    )


def node_bytes(info: RowsInfo) -> int:
    """What one node takes in `Sums`."""
    return 8 * (len(limbs_for(info)[0].magic) * (info.dims + 8) + 2 * ACCUMULATOR_DIGITS + 1)


@dataclass(frozen=True, slots=True)
class SumLeaves:
    """Sum the rows of node `first` and the later ones, which are all leaves."""

    routes: Routes
    first: int
    commutes: ClassVar[bool] = True

    def run(self, shard: Shard) -> Steps[Sums]:
        nodes, magic = len(self.routes.children) - self.first, limbs_for(shard.whole)[0].magic
        dims = shard.info.dims
        parts: dict[int, Sums] = {}

        def visit(block: Block, _: int, thread: int, row_nodes: Array, distances: Array) -> None:
            if thread not in parts:
                parts[thread] = Sums(
                    np.zeros(nodes + 8, np.int64)[:nodes],  # padded, to share no cache line
                    aligned((nodes, len(magic), dims + -dims % 8), np.int64),
                    np.zeros((nodes, 2, ACCUMULATOR_DIGITS), np.int64),
                )
            sum_leaves(
                rows_of(block), weights_of(block), row_nodes, distances, self.first, magic, parts[thread]
            )

        row_seconds = ROW_SECONDS + row_bytes(shard.info) * len(magic) * LIMB_BYTE_SECONDS
        with closing(ThreadMemory(shard, nodes * node_bytes(shard.whole))) as memory:
            row_nodes = shard.keep(KEY, lambda: _RowNodes(shard))
            yield from row_nodes.scan(self.routes, visit, row_seconds, memory.threads)
            return reduce(self.merge, parts.values())

    def merge(self, first: Sums, second: Sums) -> Sums:
        return Sums._make(map(np.add, first, second, strict=True))


@dataclass(frozen=True, slots=True)
class SampleLeaves:
    """A sample of some leaves, in row order: what `sample_leaves` writes, and the rows themselves."""

    routes: Routes
    rates: Array
    seed: int

    def run(self, shard: Shard) -> Steps[tuple[Array, Block]]:
        parts: dict[int, tuple[Array, Block]] = {}

        def visit(block: Block, start: int, _: int, row_nodes: Array, distances: Array) -> None:
            out, first = np.empty((len(block), 3)), shard.first_row + start
            kept = out[
                : sample_leaves(weights_of(block), row_nodes, distances, first, self.seed, self.rates, out)
            ].copy()
            parts[start] = kept, copied(block, kept[:, 0].astype(np.int64))

        yield from shard.keep(KEY, lambda: _RowNodes(shard)).scan(self.routes, visit, ROW_SECONDS)
        return self.merge(*(parts[start] for start in sorted(parts)))

    def merge(self, *parts: tuple[Array, Block]) -> tuple[Array, Block]:
        picked, rows = zip(*parts, strict=True)
        return (np.concatenate(picked), joined_blocks(list(rows))) if len(parts) > 1 else parts[0]
