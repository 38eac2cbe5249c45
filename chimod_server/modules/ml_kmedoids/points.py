"""Searching among rows that are held in memory: all of them, or a sample."""

from functools import partial

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.devices.cpu.memory import aligned
from chimod_server.modules.ml_kmeans import measuring_type
from chimod_server.modules.ml_kmedoids.kernels.swaps import Assignment, best_swap
from chimod_server.modules.ml_kmedoids.kernels.tiles import LANES, measure, mirror
from chimod_server.modules.ml_kmedoids.search import LARGE_MATRIX, Run, Tiles, in_panels, new_prices
from chimod_server.numerics.pair_distances import FORMULAS
from chimod_server.passes.parallel import parallel_ranges
from chimod_server.passes.rows import Forget, Rows, once
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array

KEY = "medoid tiles"
FETCH_BYTES = 4 << 20
# The whole matrix is worth keeping if it stays in the CPU's cache, or if rows are costly to measure again.
SMALL_MATRIX, WIDE = 8 << 20, 32
SERIAL_ROWS = 2048  # so few rows make a panel too little work to price on several threads
ROW_SECONDS, COLUMN_SECONDS = 2e-9, 1.7e-10  # for a row against a panel of candidates, and for each column


class Points:
    def __init__(self, rows: Rows, metric: str, positions: Array, weights: Array) -> None:
        self.positions, self.order = positions, np.arange(len(positions))
        self._rows, self._formula, self._weights = rows, FORMULAS[metric], weights
        self._points: Array | None = None

    def sweep(self, run: Run) -> Steps[Run]:
        if self._points is None:
            self._points = yield from self._fetch()
        return (yield from once(self._rows, partial(_sweep, self._points, self._weights, self._formula, run)))

    def end(self) -> Steps[None]:
        self._points = None
        return self._rows.run(Forget(KEY))

    def _fetch(self) -> Steps[Array]:
        """In the order of the rows and a part at a time: each page is read once, and little is copied."""
        info, positions = self._rows.info, in_panels(self.positions).reshape(-1)
        points = np.empty((len(positions), info.dims), measuring_type(info))
        order, step = np.argsort(positions), max(1, FETCH_BYTES // points[0].nbytes)
        for at in range(0, len(order), step):
            points[order[at : at + step]] = yield from self._rows.fetch(positions[order[at : at + step]])
        return points


def _sweep(points: Array, weights: Array, formula: int, run: Run, shard: Shard) -> Steps[Run]:
    """It needs none of the shard's rows, only its threads and memory."""
    tiles = shard.keep(KEY, lambda: _Tiles(shard, points, weights, formula))
    yield from tiles.fill()
    return (yield from tiles.sweep(run))


class _Tiles(Tiles):
    """Measures each tile afresh, or keeps them all where that pays and the budget allows."""

    def __init__(self, shard: Shard, points: Array, weights: Array, formula: int) -> None:
        self._shard, self._points, self._formula = shard, frozen(points), formula
        (rows, dims), budget = points.shape, shard.resources.budget
        super().__init__(weights, points.dtype, rows)
        self._picks = np.arange(rows).reshape(-1, LANES)
        self._seconds = rows * (ROW_SECONDS + dims * COLUMN_SECONDS)  # to measure one panel
        whole = rows * rows * points.itemsize
        self._keeps = whole <= (LARGE_MATRIX if dims >= WIDE else SMALL_MATRIX) and budget.take(whole)
        self._taken, self._filled = whole if self._keeps else 0, not self._keeps
        self._buffer = aligned((self.panels if self._keeps else self.step, rows, LANES), self.dtype)

    def fill(self) -> Steps[None]:
        def measure_half(start: int, stop: int) -> None:
            self._measure(self._picks[start:stop], self._buffer[start:stop], stop * LANES)
            mirror(self._buffer, start, stop)

        if not self._filled:
            yield from parallel_ranges(self._shard, measure_half, self.panels, self._seconds)
            self._filled = True

    def columns(self, candidates: Array) -> Steps[Array]:
        if not self._keeps:
            picks, candidates = in_panels(candidates), np.arange(len(candidates))
            yield from parallel_ranges(
                self._shard,
                lambda a, b: self._measure(picks[a:b], self._buffer[a:b]),
                len(picks),
                self._seconds,
            )
        return self._buffer[candidates // LANES, :, candidates % LANES]

    def tile(self, start: int, stop: int, assignment: Assignment) -> Steps[Array]:
        tile = self._buffer[start:stop] if self._keeps else self._buffer[: stop - start]
        improving = [len(tile) if len(self.weights) > SERIAL_ROWS else 0]

        def look(first: int, last: int) -> None:
            """A panel is priced while it is in the core's cache. After a swap, it will be priced again."""
            prices, scratch = new_prices(len(assignment.medoids)), self._scratch()
            for at in range(first, last):
                if not self._keeps:
                    picks = self._picks[start + at : start + at + 1]
                    measure(self._points, len(self._points), picks, self._formula, scratch, tile[at : at + 1])
                if at < min(improving) and best_swap(assignment, tile[at], prices)[0] >= 0:
                    improving.append(at)

        if improving[0] or not self._keeps:
            seconds = len(self.weights) * ROW_SECONDS + (0 if self._keeps else self._seconds)
            yield from parallel_ranges(self._shard, look, len(tile), seconds)
        return tile[min(improving) :]

    def close(self) -> None:
        self._shard.resources.budget.give(self._taken)

    def _measure(self, picks: Array, out: Array, count: int = 0) -> None:
        measure(self._points, count or len(self._points), picks, self._formula, self._scratch(), out)

    def _scratch(self) -> Array:
        return aligned((self._points.shape[1], LANES), self.dtype)
