"""The `Assigner` for dense rows on the CPU."""

from __future__ import annotations

import numpy as np

from chimod_server.devices.cpu.crew import Crew, crew_for
from chimod_server.devices.cpu.jit import frozen
from chimod_server.modules.ml_kmeans.kernels.assigner import NO_LEEWAY, Leeway, Measure, Passed, Totals
from chimod_server.modules.ml_kmeans.kernels.cpu.assign import assign_block
from chimod_server.modules.ml_kmeans.kernels.cpu.filters import Filters
from chimod_server.modules.ml_kmeans.kernels.cpu.layout import move_to, new_centroids
from chimod_server.modules.ml_kmeans.kernels.cpu.norms import Euclidean, Norm
from chimod_server.modules.ml_kmeans.kernels.cpu.onward import Onward, new_onward
from chimod_server.modules.ml_kmeans.kernels.cpu.plan import plan_for
from chimod_server.modules.ml_kmeans.kernels.cpu.records import (
    MOVED,
    RECHECKED,
    SCORED,
    SCRATCH,
    WORK,
    Magic,
    Readout,
    Starts,
)
from chimod_server.modules.ml_kmeans.kernels.cpu.state import RowBounds, new_shares, new_tiles, scratch_rows
from chimod_server.modules.ml_kmeans.kernels.cpu.sums import drain
from chimod_server.modules.ml_kmeans.kernels.limbs import TALLY_DIGITS, limbs_for, tally_units
from chimod_server.modules.ml_kmeans.kernels.runs import weights_of
from chimod_server.modules.ml_kmeans.kernels.spread import WorkerRoom
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

NO_LIMBS = np.empty(0)
NO_READOUT = Readout(np.empty(0, np.int32), np.empty(0))
CENTROID_SECONDS = 2e-10  # about what each step between two passes costs, for each value of a centroid


class CpuAssigner:
    def __init__(self, shard: Shard, first: Array, norm: Norm, summing: bool, repeated: bool) -> None:
        """`first` are the first centroids. `summing` keeps sums; `repeated` prepares for many passes."""
        self._shard, self._norm, self._fresh = shard, norm, True
        info, budget, (k, dims) = shard.info, shard.resources.budget, first.shape
        limbs, mass_limbs = limbs_for(shard.whole) if summing else (None, None)
        self._magic = Magic(
            limbs.magic if limbs else NO_LIMBS, mass_limbs.magic if mass_limbs and info.weights else NO_LIMBS
        )
        self._room = WorkerRoom(shard, k * dims * self._magic.sums.nbytes)
        self._plan = plan = plan_for(
            info, k, isinstance(norm, Euclidean), budget.spare, repeated, self._room.workers
        )
        self._crew = crew_for(info.rows * plan.row_seconds, self._room.workers)
        self._workers = workers = self._crew.size
        self._between_seconds = k * (dims + 50) * CENTROID_SECONDS
        self._between = crew_for(self._between_seconds, workers)
        self._standstill = new_onward(self._between, first, NO_LEEWAY)
        self._scratch_rows = scratch_rows(workers, plan.tile_rows)
        self._centroids = new_centroids(first, plan.width)
        groups = len(self._centroids.group_drift)
        self._bounds = RowBounds(budget, info.rows, groups, 0 if repeated else self._scratch_rows)
        self._filters = Filters(plan, self._centroids, info.rows, self._scratch_rows, budget)
        self._tiles = new_tiles(workers, groups, plan.tile_rows)
        self._shares = shares = new_shares(workers, k, dims, self._magic)
        self._work = shares.work[:, :WORK]
        mass = shares.mass[0, :k] if shares.mass.size else None
        self._totals = shares.counts[0, :k], shares.sums[0, :k], mass, shares.changed[0, :k]

    def assign(self, centroids: Array, leeway: Leeway = NO_LEEWAY) -> Steps[Totals]:
        onward, passed = self._standstill, None
        if leeway.iterations and (more := min(leeway.iterations, self._passes_in_a_block() - 1)) > 0:
            onward = new_onward(self._between, centroids, leeway._replace(iterations=more))
        yield from self._pass(centroids, onward)
        if moves := [moved for moved in onward.moves.tolist() if moved]:
            passed = Passed(moves, self._centroids.exact.copy(), onward.previous if leeway.filled else None)
        work = self._work[0].tolist()
        return Totals(
            *self._totals, work[MOVED], "cpu", work[SCORED], work[RECHECKED], None, self._workers, passed
        )

    def _passes_in_a_block(self) -> int:
        if self._bounds.whole is None or not self._shard.at_hand:
            return 0
        seconds = self._shard.info.rows * self._plan.row_seconds + 4 * self._between_seconds
        return int(self._shard.block_seconds * self._workers / (seconds + 1e-5))

    def measure(self, centroids: Array, labels: bool) -> Steps[Measure]:
        rows = self._shard.info.rows if labels else self._scratch_rows
        readout = Readout(np.empty(rows, np.int32), np.empty(rows))
        objective = yield from self._pass(centroids, self._standstill, readout, kept=labels)
        found, distances = readout if labels else (None, None)
        return Measure(objective, self._totals[0].copy(), found, distances, "cpu")

    def labels(self, start: int, stop: int) -> Array:
        with self._bounds.slots(start, stop) as slots:
            return self._centroids.ids.take(slots)

    def close(self) -> None:
        self._bounds.close()
        self._filters.close()
        self._room.close()

    def _pass(
        self, centroids: Array, onward: Onward, readout: Readout = NO_READOUT, kept: bool = False
    ) -> Steps[int]:
        """Returns the objective if there is a `readout`, which has room for all the rows if `kept`."""
        shares, costs = self._shares, []
        new = onward.means if onward.means.size else centroids
        # A read-only array would have the kernel compiled a second time.
        move_to(self._between, self._norm, new if new.flags.carray else new.copy(), self._centroids)
        self._filters.begin_pass(self._between)
        self._totals[3].fill(self._fresh)
        self._work.fill(0)

        def visit(block: Block, start: int, crew: Crew) -> None:
            filter_, rows = self._filters.current, frozen(block.array)
            codes, in_codes = filter_.codes_from(start)
            with self._bounds.open(start, start + len(rows)) as (bounds, in_slots, in_bounds):
                assign_block(
                    crew,
                    self._norm,
                    filter_.coding,
                    rows,
                    weights_of(block),
                    self._centroids,
                    filter_.centroids,
                    bounds,
                    codes,
                    readout,
                    Starts(in_slots, in_bounds, in_codes, start if kept else SCRATCH),
                    self._fresh,
                    self._plan.slack,
                    self._magic,
                    self._tiles,
                    shares,
                    onward,
                )
            self._filters.judge(filter_, self._work)
            if readout is not NO_READOUT:
                tallies = shares.tally[crew.worker : crew.worker + crew.size, :TALLY_DIGITS]
                costs.append(tally_units(tallies.sum(axis=0)))
                tallies.fill(0)

        if onward is self._standstill:
            yield from self._shard.share(
                visit, self._plan.row_seconds, self._workers, self._bounds.whole is None
            )
        else:
            with self._shard.source.pin(0, self._shard.info.rows) as block:
                visit(block, 0, self._crew)
        self._fresh = False
        if self._workers > 1:
            drain(self._between, shares, len(centroids))
        return sum(costs)
