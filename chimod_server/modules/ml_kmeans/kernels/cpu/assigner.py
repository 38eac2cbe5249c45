"""The `Assigner` for dense rows on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.devices.cpu.vector import aligned
from chimod_server.modules.ml_kmeans.kernels.assigner import Measure, Totals
from chimod_server.modules.ml_kmeans.kernels.cpu.assign import assign_block
from chimod_server.modules.ml_kmeans.kernels.cpu.distances import add_to_tally, exact_distances
from chimod_server.modules.ml_kmeans.kernels.cpu.filters import Filters
from chimod_server.modules.ml_kmeans.kernels.cpu.layout import Layout
from chimod_server.modules.ml_kmeans.kernels.cpu.norms import Euclidean, Norm
from chimod_server.modules.ml_kmeans.kernels.cpu.plan import plan_for
from chimod_server.modules.ml_kmeans.kernels.cpu.records import (
    BATCH,
    MOVED,
    RECHECKED,
    SCORED,
    SETTLING,
    Bounds,
    Sums,
    Tile,
)
from chimod_server.modules.ml_kmeans.kernels.cpu.sums import drain
from chimod_server.modules.ml_kmeans.kernels.limbs import TALLY_DIGITS, limbs_for, tally_units
from chimod_server.passes.row_state import RowState
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

NO_WEIGHTS = frozen(np.empty((0, 1)))


@dataclass(slots=True)
class _Worker:
    tile: Tile
    sums: Sums


class CpuAssigner:
    def __init__(self, shard: Shard, first: Array, norm: Norm, summing: bool, repeated: bool) -> None:
        """`first` are the first centroids. `summing` keeps sums; `repeated` prepares for many passes."""
        self._shard, self._norm, self._taken = shard, norm, 0
        info, budget, (k, dims) = shard.info, shard.resources.budget, first.shape
        self._limbs = limbs_for(shard.whole)
        self._sum_limbs = len(self._limbs[0].magic) * summing
        self._mass_limbs = len(self._limbs[1].magic) * (summing and info.weights is not None)
        # The job was admitted with one worker's sums; each further worker needs room for its own.
        threads = 1
        while threads < shard.workers and self._take(k * dims * 8 * self._sum_limbs):
            threads += 1
        self._workers: list[_Worker | None] = [None] * threads

        self._plan = plan = plan_for(info, k, isinstance(norm, Euclidean), budget.spare, repeated)
        self._layout = Layout(norm, first, plan.width)
        self._groups = groups = len(self._layout.centroids.group_drift)
        self._bounds: Bounds | RowState
        if self._take(info.rows * 4 * (2 + groups)):
            self._bounds = _bounds_in(np.zeros((2 + groups, info.rows), np.float32))
        else:
            self._bounds = RowState(budget, (info.rows, 2 + groups), np.float32)
        self._filters = Filters(plan, self._layout.centroids, info.rows, budget)
        self._fresh = True
        self._row_seconds = 4e-9 + dims * 1e-10 + groups * plan.width * (dims + 4) * 8e-12

    def assign(self, centroids: Array) -> Steps[Totals]:
        total = yield from self._pass(centroids)
        mass = total.mass if self._mass_limbs else None
        moved, scored, rechecked = (int(total.work[item]) for item in (MOVED, SCORED, RECHECKED))
        return Totals(total.counts, total.sums, mass, total.changed, moved, "cpu", scored, rechecked)

    def measure(self, centroids: Array, labels: bool) -> Steps[Measure]:
        rows = self._shard.info.rows
        all_labels, all_distances = (np.empty(rows, np.int32), np.empty(rows)) if labels else (None, None)
        units: list[int] = []

        def add_up(block: Block, start: int, slots: Array) -> None:
            found = self._layout.centroids.ids.take(slots)
            distances = (
                np.empty(len(block)) if all_distances is None else all_distances[start : start + len(block)]
            )
            exact_distances(self._norm, frozen(block.array), self._layout.centroids.exact, found, distances)
            tally = np.zeros(TALLY_DIGITS, np.int64)
            add_to_tally(distances, _weights(block).reshape(-1), tally)
            units.append(tally_units(tally))
            if all_labels is not None:
                all_labels[start : start + len(block)] = found

        total = yield from self._pass(centroids, add_up)
        return Measure(sum(units), total.counts.copy(), all_labels, all_distances, "cpu")

    def labels(self, start: int, stop: int) -> Array:
        with self._open(start, stop, write=False) as (bounds, at):
            return self._layout.centroids.ids.take(bounds.slot[at : at + stop - start])

    def close(self) -> None:
        if isinstance(self._bounds, RowState):
            self._bounds.close()
        self._filters.close()
        self._shard.resources.budget.give(self._taken)
        self._taken = 0

    def _pass(self, centroids: Array, then: Callable[[Block, int, Array], None] | None = None) -> Steps[Sums]:
        """Assign every row, and hand each block with its rows' slots to `then` while it is still pinned."""
        self._layout.move_to(frozen(centroids))
        self._filters.begin_pass()
        total = self._worker(0).sums
        total.changed[:], total.work[:] = self._fresh, 0

        def visit(block: Block, start: int, number: int) -> None:
            worker = self._worker(number)
            filter_, before = self._filters.current, worker.sums.work[: SETTLING + 1].tolist()
            with self._open(start, start + len(block)) as (bounds, at):
                assign_block(
                    self._norm,
                    filter_.coding,
                    frozen(block.array),
                    _weights(block),
                    self._layout.centroids,
                    filter_.centroids,
                    bounds,
                    at,
                    *filter_.codes_for(number, start),
                    self._fresh,
                    worker.tile,
                    worker.sums,
                )
                if then:
                    then(block, start, bounds.slot[at : at + len(block)])
            work = worker.sums.work
            self._filters.judge(filter_, work[SCORED] - before[SCORED], work[SETTLING] - before[SETTLING])

        yield from self._shard.scan(visit, self._row_seconds, len(self._workers))
        self._fresh = False
        for worker in self._workers[1:]:
            if worker is not None:
                _drain(worker.sums, total)
        return total

    @contextmanager
    def _open(self, start: int, stop: int, write: bool = True) -> Iterator[tuple[Bounds, int]]:
        """The bounds that cover these rows, and where the rows start in them."""
        if isinstance(self._bounds, Bounds):
            yield self._bounds, start
            return
        with self._bounds.window(start, stop, write) as window:
            by_field = np.ascontiguousarray(window.T)
            yield _bounds_in(by_field), 0
            for field, values in enumerate(by_field if write else ()):
                window[:, field] = values

    def _worker(self, number: int) -> _Worker:
        worker = self._workers[number]
        if worker is None:
            (k, dims), rows = self._layout.centroids.exact.shape, self._plan.tile_rows
            sums = Sums(
                counts=aligned((k,), np.int64),
                sums=aligned((k, self._sum_limbs, -(-dims // 8) * 8), np.int64),
                mass=np.zeros((k, self._mass_limbs, 8), np.int64),
                changed=np.zeros(k + 64, np.bool_)[:k],  # padded, to share no cache line with another worker
                magic=self._limbs[0].magic,
                mass_magic=self._limbs[1].magic,
                work=np.zeros(16, np.int64),
            )
            worker = self._workers[number] = _Worker(_new_tile(self._groups, rows), sums)
        return worker

    def _take(self, nbytes: int) -> bool:
        granted = self._shard.resources.budget.take(nbytes)
        self._taken += nbytes * granted
        return granted


def _weights(block: Block) -> Array:
    weights: Array = NO_WEIGHTS if block.weights is None else frozen(block.weights.reshape(-1, 1))
    return weights


def _bounds_in(fields: Array) -> Bounds:
    return Bounds(fields[0].view(np.int32), fields[1], fields[2:])


@cache
def _bit_places() -> Array:
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return np.argsort(1 - bits, axis=1, kind="stable").astype(np.int32)


def _new_tile(groups: int, rows: int) -> Tile:
    ints = aligned((2 * groups + 8, rows), np.int32)
    best, runner_up, winner, cutoff = ints[-8:-4]
    least, squared_error, linear_error, stretch = ints[-4:].view(np.float32)
    return Tile(
        firsts=ints[:groups],
        seconds=ints[groups:-8],
        picks=np.zeros(rows + 2 * BATCH, np.int32),
        least=least,
        best=best,
        runner_up=runner_up,
        winner=winner,
        squared_error=squared_error,
        linear_error=linear_error,
        stretch=stretch,
        cutoff=cutoff,
        bit_places=_bit_places(),
    )


def _drain(part: Sums, total: Sums) -> None:
    drain(part.sums, total.sums, part.changed)
    if part.mass.size:
        drain(part.mass, total.mass, part.changed)
    for mine, theirs in zip(
        (part.counts, part.changed, part.work), (total.counts, total.changed, total.work), strict=True
    ):
        theirs += mine
        mine.fill(0)
