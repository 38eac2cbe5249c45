"""The two passes of a round. Each names the whole tree, so a shard that lost its state can route anew."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, NamedTuple

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.devices.cpu.memory import aligned
from chimod_server.modules.ml_bisecting_kmeans.kernels.route import Sums, add_up, descend, draw
from chimod_server.numerics.csr_view import weights_of
from chimod_server.numerics.limbs import limbs_for
from chimod_server.numerics.superaccumulator import ACCUMULATOR_DIGITS
from chimod_server.passes.parallel import ThreadMemory
from chimod_server.passes.row_state import RowState
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

KEY = "places in the tree"

# Called with a block, the shard's row at which it starts, the thread, and its rows' places and reaches.
Visit = Callable[[Block, int, int, Array, Array], None]


class Routes(NamedTuple):
    children: Array
    pivots: Array


class _Places:
    def __init__(self, shard: Shard) -> None:
        self._shard, shape = shard, (shard.info.rows,)
        self._places = RowState(shard.resources.budget, shape, np.int32)
        self._reaches = RowState(shard.resources.budget, shape, np.float64)
        self.nodes = 0  # of the tree down which every row has been routed

    def scan(
        self, routes: Routes, visit: Visit, row_seconds: float, threads: int | None = None
    ) -> Steps[None]:
        behind = self.nodes != len(routes.children)
        children, pivots = map(frozen, routes)

        def route(block: Block, start: int, thread: int) -> None:
            span = start, start + len(block), behind
            with self._places.window(*span) as places, self._reaches.window(*span) as reaches:
                if behind:
                    descend(frozen(block.array), children, pivots, places, reaches)
                visit(block, start, thread, places, reaches)

        levels = behind * (1 if self.nodes else len(children).bit_length())
        yield from self._shard.scan(route, row_seconds + levels * (3e-9 + pivots[0].nbytes * 3e-11), threads)
        self.nodes = len(children)

    def close(self) -> None:
        self._places.close()
        self._reaches.close()


def node_bytes(info: RowsInfo) -> int:
    """What one node takes in `Sums`."""
    return 8 * (len(limbs_for(info)[0].magic) * (info.dims + 8) + 2 * ACCUMULATOR_DIGITS + 1)


@dataclass(frozen=True, slots=True)
class AddUp:
    """Sum the rows of node `first` and the later ones, which are all leaves."""

    routes: Routes
    first: int
    commutes: ClassVar[bool] = True

    def run(self, shard: Shard) -> Steps[Sums]:
        nodes, magic = len(self.routes.children) - self.first, limbs_for(shard.whole)[0].magic
        dims = shard.info.dims
        parts: dict[int, Sums] = {}

        def visit(block: Block, _: int, thread: int, places: Array, reaches: Array) -> None:
            if thread not in parts:
                parts[thread] = Sums(
                    np.zeros(nodes + 8, np.int64)[:nodes],  # padded, to share no cache line
                    aligned((nodes, len(magic), dims + -dims % 8), np.int64),
                    np.zeros((nodes, 2, ACCUMULATOR_DIGITS), np.int64),
                )
            add_up(frozen(block.array), weights_of(block), places, reaches, self.first, magic, parts[thread])

        with closing(ThreadMemory(shard, nodes * node_bytes(shard.whole))) as room:
            places = shard.keep(KEY, lambda: _Places(shard))
            yield from places.scan(self.routes, visit, 5e-9 + dims * len(magic) * 1e-10, room.threads)
            return reduce(self.merge, parts.values())

    def merge(self, first: Sums, second: Sums) -> Sums:
        return Sums._make(map(np.add, first, second, strict=True))


@dataclass(frozen=True, slots=True)
class Draw:
    """A sample of some leaves, in the order of the rows: what `draw` writes, and the rows themselves."""

    routes: Routes
    odds: Array
    seed: int

    def run(self, shard: Shard) -> Steps[tuple[Array, Array]]:
        parts: dict[int, tuple[Array, Array]] = {}

        def visit(block: Block, start: int, _: int, places: Array, reaches: Array) -> None:
            out, first = np.empty((len(block), 3)), shard.first_row + start
            kept = out[: draw(weights_of(block), places, reaches, first, self.seed, self.odds, out)].copy()
            parts[start] = kept, block.array.take(kept[:, 0].astype(np.int64), axis=0)

        yield from shard.keep(KEY, lambda: _Places(shard)).scan(self.routes, visit, 3e-9)
        return self.merge(*(parts[start] for start in sorted(parts)))

    def merge(self, *parts: tuple[Array, Array]) -> tuple[Array, Array]:
        facts, rows = zip(*parts, strict=True)
        return (np.concatenate(facts), np.concatenate(rows)) if len(parts) > 1 else parts[0]
