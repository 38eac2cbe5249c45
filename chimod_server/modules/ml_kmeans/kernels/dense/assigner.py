"""The `Assigner` for dense rows on the CPU."""

import numpy as np

from chimod_server.devices.cpu.jit import typed_by
from chimod_server.devices.cpu.team import Team
from chimod_server.modules.ml_kmeans.kernels.assigner import (
    NO_FUSION,
    Assigner,
    ClusterSums,
    Evaluation,
    FusedLimits,
)
from chimod_server.modules.ml_kmeans.kernels.dense.assign import assign_block, form_of
from chimod_server.modules.ml_kmeans.kernels.dense.filters import Filters
from chimod_server.modules.ml_kmeans.kernels.dense.fused import (
    FusedState,
    fused_result,
    iterate,
    new_fused_state,
)
from chimod_server.modules.ml_kmeans.kernels.dense.grouping import grouped
from chimod_server.modules.ml_kmeans.kernels.dense.layout import move_to, new_centroids
from chimod_server.modules.ml_kmeans.kernels.dense.plan import plan_for
from chimod_server.modules.ml_kmeans.kernels.dense.records import (
    MOVED,
    RECHECKED,
    SCORED,
    SCRATCH,
    WORK,
    BlockArrays,
    Magic,
    Readout,
    Starts,
    Targets,
    Workspace,
)
from chimod_server.modules.ml_kmeans.kernels.dense.small import SmallAssigner, is_small
from chimod_server.modules.ml_kmeans.kernels.dense.state import RowBounds, new_shares, new_tiles, scratch_rows
from chimod_server.modules.ml_kmeans.kernels.dense.sums import drain
from chimod_server.numerics.csr_view import weights_of
from chimod_server.numerics.limbs import limbs_for
from chimod_server.numerics.norms import Euclidean, Norm
from chimod_server.numerics.superaccumulator import ACCUMULATOR_DIGITS, accumulated_units
from chimod_server.passes.deferred import deferring, kernel_rows
from chimod_server.passes.parallel import ThreadMemory
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

NO_LIMBS = np.empty(0)
NO_READOUT = Readout(np.empty(0, np.int32), np.empty(0))
# What each of the steps between two passes costs: for a centroid, and for each of its values.
CENTROID_SECONDS, VALUE_SECONDS = 1e-8, 2e-10
STEPS_BETWEEN = 4
# Blocks grow as passes skip more scores, but not past three times: the next pass may skip none.
LEAST_SHARE = 1 / 3
PASS_SECONDS = 1e-5  # the least that a fused pass costs

_assign_block = typed_by(form_of)(assign_block)
_iterate = typed_by(form_of)(iterate)


def dense_assigner(shard: Shard, first: Array, norm: Norm, summing: bool, repeated: bool) -> Assigner:
    """`first` are the first centroids. `summing` keeps sums; `repeated` prepares for many passes."""
    if summing and is_small(shard, len(first)):
        return SmallAssigner(shard, first, norm)
    return DenseAssigner(shard, first, norm, summing, repeated)


class DenseAssigner:
    def __init__(self, shard: Shard, first: Array, norm: Norm, summing: bool, repeated: bool) -> None:
        shard = deferring(shard, repeated)
        self._shard, self._norm, self._fresh = shard, norm, True
        info, budget, (k, dims) = shard.info, shard.resources.budget, first.shape
        limbs, mass_limbs = limbs_for(shard.whole) if summing else (None, None)
        self._magic = Magic(
            limbs.magic if limbs else NO_LIMBS, mass_limbs.magic if mass_limbs and info.weights else NO_LIMBS
        )
        self._memory = ThreadMemory(shard, k * dims * self._magic.sums.nbytes)
        self._plan = plan = plan_for(
            info,
            first,
            isinstance(norm, Euclidean),
            budget.spare,
            repeated,
            self._memory.threads,
            shard.source.streams,
        )
        self._row_seconds = plan.row_seconds
        self._team = shard.team(info.rows * plan.row_seconds, self._memory.threads)
        self._threads = threads = self._team.size
        self._between_seconds = k * (CENTROID_SECONDS + dims * VALUE_SECONDS)
        self._between = shard.team(self._between_seconds, threads)
        self._unfused = new_fused_state(self._between, first, NO_FUSION)
        self._scratch_rows = scratch_rows(threads, plan.tile_rows)
        order, planes = grouped(first, plan.width)
        self._centroids = new_centroids(first, order, plan.width)
        groups = len(self._centroids.group_drift)
        self._bounds = RowBounds(budget, info.rows, groups, 0 if repeated else self._scratch_rows)
        self._filters = Filters(plan, self._centroids, info.rows, self._scratch_rows, budget)
        self._tiles = new_tiles(threads, groups, plan.tile_rows, shard.source)
        self._shares = shares = new_shares(threads, k, dims, self._magic)
        self._workspace = Workspace(self._tiles, shares, self._magic, planes, np.array(plan.tile_rows))
        self._work = shares.work[:, :WORK]
        mass = shares.mass[0, :k] if shares.mass.size else None
        self._counts, self._changed = shares.counts[0, :k], shares.changed[0, :k]
        self._totals = self._counts, shares.sums[0, :k], mass, self._changed

    def assign(self, centroids: Array, fusion: FusedLimits = NO_FUSION) -> Steps[ClusterSums]:
        fused = self._unfused
        if fusion.iterations and (more := min(fusion.iterations, self._passes_in_a_block() - 1)) > 0:
            fused = new_fused_state(self._between, centroids, fusion._replace(iterations=more))
        yield from self._pass(centroids, fused)
        result = fused_result(fused, self._centroids.exact)
        work = self._work[0].tolist()
        return ClusterSums(
            *self._totals, work[MOVED], "cpu", work[SCORED], work[RECHECKED], None, self._threads, result
        )

    def _passes_in_a_block(self) -> int:
        if self._bounds.whole is None or not self._shard.at_hand:
            return 0
        seconds = self._shard.info.rows * self._row_seconds + STEPS_BETWEEN * self._between_seconds
        return int(self._shard.block_seconds * self._threads / (seconds + PASS_SECONDS))

    def evaluate(self, centroids: Array, labels: bool) -> Steps[Evaluation]:
        rows = self._shard.info.rows if labels else self._scratch_rows
        readout = Readout(np.empty(rows, np.int32), np.empty(rows))
        objective = yield from self._pass(centroids, self._unfused, readout, kept=labels)
        found, distances = readout if labels else (None, None)
        return Evaluation(objective, self._counts.copy(), found, distances, "cpu")

    def labels(self, start: int, stop: int) -> Array:
        with self._bounds.slots(start, stop) as slots:
            return self._centroids.ids.take(slots)

    def close(self) -> None:
        self._bounds.close()
        self._filters.close()
        self._memory.close()

    def _pass(
        self, centroids: Array, fused: FusedState, readout: Readout = NO_READOUT, kept: bool = False
    ) -> Steps[int]:
        """Returns the objective if there is a `readout`, which has room for all the rows if `kept`."""
        shares, costs = self._shares, []
        if self._fresh:
            yield from self._bounds.touched(self._shard)
        new = fused.means if fused.means.size else centroids
        # A read-only array would have the kernel compiled a second time.
        move_to(self._between, self._norm, new if new.flags.carray else new.copy(), self._centroids)
        self._filters.begin_pass(self._between)
        self._changed.fill(self._fresh)
        self._work.fill(0)

        def visit(block: Block, start: int, team: Team) -> None:
            filter_, (rows, deferred) = self._filters.current, kernel_rows(block)
            quantized, in_quantized = filter_.quantized_from(start)
            with self._bounds.open(start, start + len(block)) as (bounds, in_slots, in_bounds):
                arrays = BlockArrays(rows, deferred, weights_of(block), bounds, quantized, readout)
                starts = Starts(in_slots, in_bounds, in_quantized, start if kept else SCRATCH)
                targets = Targets(self._norm, filter_.quantizer, self._centroids, filter_.centroids)
                if fused is self._unfused:
                    _assign_block(team, arrays, starts, targets, self._workspace, self._fresh)
                else:
                    _iterate(team, arrays, starts, targets, self._workspace, self._fresh, fused)
            self._filters.judge(filter_, self._work)
            if readout is not NO_READOUT:
                accumulators = shares.accumulator[team.thread : team.thread + team.size, :ACCUMULATOR_DIGITS]
                costs.append(accumulated_units(accumulators.sum(axis=0)))
                accumulators.fill(0)

        if fused is self._unfused:
            yield from self._shard.scan_in_team(
                visit, self._row_seconds, self._threads, self._bounds.whole is None
            )
        else:
            with self._shard.source.pin(0, self._shard.info.rows) as block:
                visit(block, 0, self._team)
        self._fresh = False
        if self._threads > 1:
            drain(self._between, shares, len(centroids))
        if fused is self._unfused:
            share = int(self._work[0, SCORED]) / max(self._shard.info.rows * len(centroids), 1)
            self._row_seconds = self._plan.row_seconds * max(share, LEAST_SHARE)
        return sum(costs)
