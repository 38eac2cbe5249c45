"""The search for medoids among some candidates: starts, sweeps and swaps, whatever gives the distances."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.devices.cpu.memory import aligned
from chimod_server.modules.ml_kmedoids.kernels.swaps import Assignment, loss, rank, swap_eagerly
from chimod_server.modules.ml_kmedoids.kernels.tiles import LANES
from chimod_server.passes.checkpoints import as_arrays, restored
from chimod_server.passes.steps import Checkpoint, Steps
from clio_client.contract.blocks import Array
from clio_client.contract.results import Event

FEWEST_REPLACED, REPLACED_SHARE = 4, 3
TURN_BYTES = 256 << 20  # about what a kernel may read between two yields
TILE_BYTES = 8 << 20  # the most, unless two panels take more
LARGE_MATRIX = 512 << 20  # the most bytes that are kept of the distances to all the candidates


class Run(NamedTuple):
    """All that one start carries from sweep to sweep."""

    medoids: Array  # (k,) int64: which candidates they are
    sweeps: int = 0
    swaps: int = -1  # in the last sweep; at 0 the run has ended
    last: int = -1  # the panel of the last swap, from which on the last sweep found no more
    loss: float = math.inf


class Tiles(ABC):
    """The distances from some rows to the candidates. A tile is valid until the next is asked for."""

    def __init__(self, weights: Array, dtype: np.dtype[Any], candidates: int) -> None:
        self.weights, self.dtype, self.panels = frozen(weights), dtype, -(-candidates // LANES)
        self.step = min(self.panels, max(2, TILE_BYTES // (len(weights) * LANES * dtype.itemsize)))
        self._assignment: Assignment | None = None

    @abstractmethod
    def columns(self, candidates: Array) -> Steps[Array]:
        """(candidates, rows), for no more candidates than `step` panels have."""

    @abstractmethod
    def tile(self, start: int, stop: int, assignment: Assignment) -> Steps[Array]:
        """These panels, though it may leave out leading ones in which `assignment` has no swap to make."""

    def sweep(self, run: Run) -> Steps[Run]:
        assignment = yield from self._assigned(run.medoids)
        start, swaps, last = 0, 0, run.last
        most = max(1, TURN_BYTES // assignment.table.nbytes)  # at worst, a swap reads the whole table
        while start < (end := self.panels if swaps or last < 0 else last):
            stop = min(start + self.step, end)
            tile = yield from self.tile(start, stop, assignment)
            made = most
            while made == most:
                first = stop - len(tile)
                made, at = swap_eagerly(assignment, tile, first, most, self._prices)
                if made:
                    tile, swaps, last = tile[at - first :], swaps + made, at
                yield None
            start = stop
        return Run(assignment.medoids.copy(), run.sweeps + 1, swaps, last, loss(assignment))

    def _assigned(self, medoids: Array) -> Steps[Assignment]:
        """The last sweep's assignment, brought up to date."""
        k, rows, step = len(medoids), len(self.weights), self.step * LANES
        if self._assignment is None:
            self._prices = new_prices(k)
            padded = rows + -rows % LANES
            table, (nearest, second) = aligned((k, padded), self.dtype), np.empty((2, padded))
            self._assignment = Assignment(
                np.full(k, -1), table, self.weights, nearest, second, np.empty(padded, np.int32)
            )
        assignment, self._assignment = self._assignment, None  # it is spoilt if this is cut short
        if len(changed := (assignment.medoids != medoids).nonzero()[0]):
            for at in range(0, len(changed), step):
                slots = changed[at : at + step]
                assignment.table[slots, :rows] = (yield from self.columns(medoids[slots]))[:, :rows]
                yield None
            assignment.medoids[:] = medoids
            span = max(1, TURN_BYTES // (k * 1024)) * LANES  # its reads are scattered, and so slow
            for at in range(0, rows, span):
                rank(assignment, at, min(at + span, rows))
                yield None
        self._assignment = assignment
        return assignment


class Space(Protocol):
    """The rows that may become medoids, and a way to sweep over them."""

    positions: Array  # of each candidate
    order: Array  # the candidates as they were drawn

    def sweep(self, run: Run) -> Steps[Run]: ...


def in_panels(candidates: Array) -> Array:
    """The last one fills up the last panel. A copy never wins over the lane before it."""
    padding = np.full(-len(candidates) % LANES, candidates[-1])
    return np.concatenate([candidates, padding]).reshape(-1, LANES)


def new_prices(k: int) -> Array:
    return aligned((k + 3, LANES), np.float64)


def least_memory(rows: int, k: int, itemsize: int) -> int:
    """The assignment, two tiles' worth of room, and what describes the rows."""
    panel = (rows + LANES) * LANES * itemsize
    tile = min(max(TILE_BYTES, 2 * panel), (rows // LANES + 1) * panel)
    return (rows + LANES) * (k * itemsize + 128) + 2 * tile


def _start(order: Array, k: int, number: int, best: Run | None) -> Array:
    """The first k candidates. Later, the best medoids so far with a share of them replaced by others.

    That takes fewer swaps than starting afresh, and mostly ends lower.
    """
    if best is None:
        return order[:k]
    free = np.ones(len(order), np.bool_)
    free[best.medoids] = False
    medoids, others = best.medoids.copy(), order[free[order]]
    count = min(k, len(others), max(FEWEST_REPLACED, k // REPLACED_SHARE))
    turns = np.arange(count) + (number - 1) * count
    medoids[turns % k] = others[turns % max(len(others), 1)]
    return medoids


def best_run(space: Space, k: int, starts: int, iters: int, saved: Mapping[str, Array]) -> Steps[Run]:
    """`saved` is the last checkpoint, or empty."""
    first = int(saved.get("start", 0))
    best = restored(Run, saved, "best ") if first else None
    for number in range(first, starts):
        run = restored(Run, saved) if saved and number == first else Run(_start(space.order, k, number, best))
        so_far = {"start": np.asarray(number), **(as_arrays(best, "best ") if best else {})}
        while run.swaps and run.sweeps < iters:
            run = yield from space.sweep(run)
            yield Event(run.sweeps, run.swaps, total=iters)
            yield Checkpoint(so_far | as_arrays(run))
        if best is None or run.loss < best.loss:
            best = run
    assert best is not None
    return best
