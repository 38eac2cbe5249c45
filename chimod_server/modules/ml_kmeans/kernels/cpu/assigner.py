"""The `Assigner` for dense rows on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.modules.ml_kmeans.kernels.assigner import Measure, Totals
from chimod_server.modules.ml_kmeans.kernels.cpu.assign import assign_block
from chimod_server.modules.ml_kmeans.kernels.cpu.distances import exact_distances
from chimod_server.modules.ml_kmeans.kernels.cpu.filters import Filters
from chimod_server.modules.ml_kmeans.kernels.cpu.layout import Layout
from chimod_server.modules.ml_kmeans.kernels.cpu.norms import Euclidean, Norm
from chimod_server.modules.ml_kmeans.kernels.cpu.plan import plan_for
from chimod_server.modules.ml_kmeans.kernels.cpu.records import MOVED, RECHECKED, SCORED, Sums, Tile
from chimod_server.modules.ml_kmeans.kernels.cpu.state import RowBounds, new_sums, new_tile
from chimod_server.modules.ml_kmeans.kernels.cpu.sums import drain_into
from chimod_server.modules.ml_kmeans.kernels.limbs import limbs_for
from chimod_server.modules.ml_kmeans.kernels.measuring import Measuring
from chimod_server.modules.ml_kmeans.kernels.runs import weights_of
from chimod_server.modules.ml_kmeans.kernels.spread import affordable_workers
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

NO_LIMBS = np.empty(0)


class CpuAssigner:
    def __init__(self, shard: Shard, first: Array, norm: Norm, summing: bool, repeated: bool) -> None:
        """`first` are the first centroids. `summing` keeps sums; `repeated` prepares for many passes."""
        self._shard, self._norm, self._fresh = shard, norm, True
        info, budget, (k, dims) = shard.info, shard.resources.budget, first.shape
        limbs, mass_limbs = limbs_for(shard.whole) if summing else (None, None)
        self._magic = limbs.magic if limbs else NO_LIMBS
        self._mass_magic = mass_limbs.magic if mass_limbs and info.weights else NO_LIMBS
        self._closers = ExitStack()
        self._threads = self._closers.enter_context(affordable_workers(shard, k * dims * self._magic.nbytes))
        self._workers: dict[int, tuple[Tile, Sums]] = {}

        self._plan = plan = plan_for(info, k, isinstance(norm, Euclidean), budget.spare, repeated)
        self._layout = Layout(norm, first, plan.width)
        self._groups = len(self._layout.centroids.group_drift)
        self._bounds = RowBounds(budget, info.rows, self._groups, repeated)
        self._filters = Filters(plan, self._layout.centroids, info.rows, budget)
        self._row_seconds = 4e-9 + dims * 1e-10 + self._groups * plan.width * (dims + 4) * 8e-12

    def assign(self, centroids: Array) -> Steps[Totals]:
        total = yield from self._pass(centroids)
        mass, work = total.mass if total.mass.size else None, total.work.tolist()
        return Totals(
            total.counts, total.sums, mass, total.changed, work[MOVED], "cpu", work[SCORED], work[RECHECKED]
        )

    def measure(self, centroids: Array, labels: bool) -> Steps[Measure]:
        def own(block: Block, found: Array, out: Array) -> None:
            exact_distances(self._norm, frozen(block.array), self._layout.centroids.exact, found, out)

        measuring = Measuring(self._shard.info.rows, labels, own)
        total = yield from self._pass(
            centroids, lambda block, start, slots: measuring.add(block, start, self._labels_of(slots))
        )
        return measuring.result(total.counts)

    def labels(self, start: int, stop: int) -> Array:
        with self._bounds.slots(start, stop) as slots:
            return self._labels_of(slots)

    def _labels_of(self, slots: Array) -> Array:
        return slots.copy() if self._groups == 1 else self._layout.centroids.ids.take(slots)

    def close(self) -> None:
        self._bounds.close()
        self._filters.close()
        self._closers.close()

    def _pass(self, centroids: Array, then: Callable[[Block, int, Array], None] | None = None) -> Steps[Sums]:
        """Assign every row, and hand each block with its rows' slots to `then` while it is still pinned."""
        self._layout.move_to(frozen(centroids))
        self._filters.begin_pass()
        _, total = self._worker(0)
        total.changed.fill(self._fresh)
        total.work.fill(0)

        def visit(block: Block, start: int, number: int) -> None:
            filter_, rows = self._filters.current, frozen(block.array)
            with self._bounds.open(start, start + len(rows)) as (bounds, at):
                scored, settling = assign_block(
                    self._norm,
                    filter_.coding,
                    rows,
                    weights_of(block).reshape(-1, 1),
                    self._layout.centroids,
                    filter_.centroids,
                    bounds,
                    at,
                    *filter_.codes_for(number, start),
                    self._fresh,
                    *self._worker(number),
                )
                if then:
                    then(block, start, bounds.slot[at : at + len(rows)])
            self._filters.judge(filter_, scored, settling)

        yield from self._shard.scan(visit, self._row_seconds, self._threads)
        self._fresh = False
        for _, part in self._workers.values():
            if part is not total:
                drain_into(total, part)
        return total

    def _worker(self, number: int) -> tuple[Tile, Sums]:
        if number not in self._workers:
            k, dims = self._layout.centroids.exact.shape
            sums = new_sums(k, dims, self._magic, self._mass_magic)
            self._workers[number] = new_tile(self._groups, self._plan.tile_rows), sums
        return self._workers[number]
