"""The `Seeder` on the CPU."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.modules.ml_kmeans.kernels.distances import ApproximateDistances
from chimod_server.modules.ml_kmeans.kernels.seeder import Outcome, measuring_type
from chimod_server.modules.ml_kmeans.kernels.seeding.greedy import (
    GAINS,
    arrange,
    new_contest,
    tile_rows,
    try_rows,
    weigh,
)
from chimod_server.modules.ml_kmeans.kernels.seeding.panels import Squares, panel_seconds
from chimod_server.numerics.csr_view import weights_of
from chimod_server.passes.row_state import RowState
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

GROUP = 64  # centres in one table of distances
TABLE_ROWS = 2048
COMPARING_SECONDS = 2e-9  # for each distance in a table

# Given a block and its rows' `nearest` and `owner`, takes in the new centres and adds to the gains.
Measure = Callable[[Block, Array, Array, Array], None]


class CpuSeeder:
    def __init__(self, shard: Shard, exact: Callable[[Array], ApproximateDistances] | None) -> None:
        """`exact` makes the distances to some centres. Without it, they are squared Euclidean ones."""
        self._shard, self._dense = shard, exact is None
        self._dtype = measuring_type(shard.whole) if exact is None else np.dtype(np.float64)
        self._approximate = exact or partial(Squares, dtype=self._dtype)
        self._states = self._nearest, self._owner, self._running = [
            RowState(shard.resources.budget, (shard.info.rows,), dtype)
            for dtype in (self._dtype, np.int32, np.int64)
        ]
        self._taken = 0  # centres that `nearest` knows of
        self._blocks: list[tuple[int, int, int]] = []  # start, stop and total; `running` restarts in each

    def trial(self, centres: Array, candidates: Array, scale: float) -> Steps[Outcome]:
        blocks, peaks = [], [0.0]

        def add_up(block: Block, start: int, nearest: Array) -> None:
            with self._running.window(start, start + len(block)) as running:
                peaks.append(weigh(nearest, weights_of(block), scale, running))
                blocks.append((start, start + len(block), int(running[-1])))

        gains = yield from self._pass(centres, candidates, scale, add_up)
        self._blocks = sorted(blocks)
        return Outcome(sum(total for _, _, total in blocks), max(peaks), gains)

    def locate(self, targets: Array) -> Array:
        ends = np.cumsum([0] + [total for _, _, total in self._blocks])
        homes, found = ends.searchsorted(targets, "right") - 1, np.empty_like(targets)
        for home in set(homes.tolist()):
            (start, stop, _), mine = self._blocks[home], homes == home
            with self._running.window(start, stop, write=False) as running:
                found[mine] = start + running.searchsorted(targets[mine] - ends[home], "right")
        return found

    def farthest(self, centres: Array) -> Steps[tuple[float, int]]:
        """The greatest distance of a row that has weight, and minus the first such row's position."""
        found = [(0.0, 0)]

        def look(block: Block, start: int, nearest: Array) -> None:
            counted = nearest if block.weights is None else nearest * (block.weights > 0)
            row = int(counted.argmax())
            found.append((float(counted[row]), -(self._shard.first_row + start + row)))

        yield from self._pass(centres, centres[:0], 0.0, look)
        return max(found)

    def close(self) -> None:
        for state in self._states:
            state.close()

    def _pass(
        self, centres: Array, candidates: Array, scale: float, then: Callable[[Block, int, Array], None]
    ) -> Steps[Array]:
        new = centres[self._taken :]
        prepare = self._by_contest if self._dense and len(new) <= 1 else self._by_tables
        measure, row_seconds = prepare(centres, candidates, scale)
        gains = np.zeros((self._shard.threads, GAINS), np.int64)

        def visit(block: Block, start: int, thread: int) -> None:
            span = start, start + len(block)
            with self._nearest.window(*span) as nearest, self._owner.window(*span) as owner:
                if not self._taken:
                    nearest.fill(math.inf)
                if len(new) or len(candidates):
                    measure(block, nearest, owner, gains[thread])
                then(block, start, nearest)

        yield from self._shard.scan(visit, row_seconds)
        self._taken = len(centres)
        return gains.sum(axis=0)[1 : len(candidates) + 1]

    def _by_contest(self, centres: Array, candidates: Array, scale: float) -> tuple[Measure, float]:
        contest = new_contest(centres.shape[1], self._dtype, len(candidates), len(centres))
        panels = arrange(centres, candidates, contest)

        def measure(block: Block, nearest: Array, owner: Array, gains: Array) -> None:
            rows, picks = frozen(block.array), np.empty(tile_rows(centres[0].nbytes), np.int32)
            try_rows(
                rows, weights_of(block), contest, panels, len(centres), scale, nearest, owner, picks, gains
            )

        return measure, panels * panel_seconds(centres.shape[1])

    def _by_tables(self, centres: Array, candidates: Array, scale: float) -> tuple[Measure, float]:
        new = centres[self._taken :]
        approximations = [self._approximate(new[at : at + GROUP]) for at in range(0, len(new), GROUP)]
        rivals = [self._approximate(candidates)] if len(candidates) else []

        def measure(block: Block, nearest: Array, owner: Array, gains: Array) -> None:
            owner.fill(0)
            for at in range(0, len(block), TABLE_ROWS):
                rows, near = block[at : at + TABLE_ROWS], nearest[at : at + TABLE_ROWS]
                for approximate in approximations:
                    np.minimum(near, approximate.capped(rows, near).min(axis=0), out=near)
                for approximate in rivals:
                    saved = np.maximum(near - approximate.capped(rows, near), 0, dtype=np.float64)
                    units = np.rint((saved if rows.weights is None else saved * rows.weights) * scale)
                    gains[1 : len(units) + 1] += units.sum(axis=1, dtype=np.int64)

        each = (
            max((approximate.row_seconds for approximate in approximations + rivals), default=0.0)
            + COMPARING_SECONDS
        )
        return measure, (len(new) + len(candidates) + 1) * each
