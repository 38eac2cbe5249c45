"""From one pass to the next without Python, for as long as Lloyd's loop would have nothing to decide."""

from typing import Any, NamedTuple

import numpy as np

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.devices.cpu.references import thread_part
from chimod_server.devices.cpu.team import Team
from chimod_server.modules.ml_kmeans.kernels.assigner import NO_FUSION, FusedLimits, FusedResult
from chimod_server.modules.ml_kmeans.kernels.dense.assign import assign_block
from chimod_server.modules.ml_kmeans.kernels.dense.filters import INT16_STEP
from chimod_server.modules.ml_kmeans.kernels.dense.layout import move_to
from chimod_server.modules.ml_kmeans.kernels.dense.panels import write_panels
from chimod_server.modules.ml_kmeans.kernels.dense.records import (
    MOVED,
    RECHECK_STEPS,
    SCORED,
    BlockArrays,
    Starts,
    Targets,
    Workspace,
)
from chimod_server.modules.ml_kmeans.kernels.dense.sums import drain
from chimod_server.modules.ml_kmeans.kernels.statistics import squared_shift
from chimod_server.numerics.normalize import normalize_in_place
from chimod_server.numerics.quotients import quick_quotients
from clio_client.contract.blocks import Array

FUSED_PATIENCE = 4096  # scores' worth of time that a filter may lose before Python is asked to judge it


class FusedState(NamedTuple):
    """The `FusedLimits`, and the arrays in which a kernel finishes iterations."""

    team: Team
    shift: float
    unit: bool
    moves: Array  # int64, zero at first: the rows that moved in each iteration that is finished
    divisors: Array  # (k,) float64
    means: Array  # (k, dims); at first, the centroids
    previous: Array  # (k, dims); empty if an empty cluster is nothing to stop for


def new_fused_state(team: Team, centroids: Array, fusion: FusedLimits) -> FusedState:
    means = (centroids if fusion.iterations else centroids[:0]).copy()
    moves = np.zeros(fusion.iterations, np.int64)
    previous = np.empty_like(means if fusion.filled else means[:0])
    return FusedState(team, fusion.shift, fusion.unit, moves, np.empty(len(means)), means, previous)


def fused_result(fused: FusedState, centroids: Array) -> FusedResult | None:
    if moves := [moved for moved in fused.moves.tolist() if moved]:
        return FusedResult(moves, centroids.copy(), fused.previous if fused.previous.size else None)
    return None


@kernel
def iterate(
    team: Team,
    block: BlockArrays,
    starts: Starts,
    targets: Targets,
    workspace: Workspace,
    fresh: bool,
    fused: FusedState,
) -> None:
    """`assign_block` for all the rows, and again after each iteration that can be finished here."""
    for done in range(len(fused.moves) + 1):
        assign_block(team, block, starts, targets, workspace, fresh and not done)
        if done == len(fused.moves) or not _finish_iteration(fused, done, targets, workspace):
            break


@part
def _finish_iteration(fused: FusedState, done: int, targets: Targets, workspace: Workspace) -> bool:
    """Move the centroids to their means, and get ready for another pass. Or return False, and leave them."""
    centroids, total = targets.centroids, thread_part(workspace.shares, 0)
    drain(fused.team, workspace.shares, len(centroids.exact))
    too_coarse = total.work[RECHECK_STEPS] * INT16_STEP > total.work[SCORED] + FUSED_PATIENCE
    if too_coarse or not total.work[MOVED]:
        return False
    if not next_means(fused, done, centroids.exact, total, workspace.magic.sums):
        return False
    fused.moves[done], total.work[MOVED] = total.work[MOVED], 0
    move_to(fused.team, targets.norm, fused.means, centroids)
    every = done < 0  # never; but a literal False would compile the kernel a second time
    write_panels(fused.team, targets.quantizer, centroids, every, targets.panels)
    return True


@part
def next_means(fused: FusedState, done: int, centroids: Array, total: Any, magic: Array) -> bool:
    """Write `fused.means`, and return whether the limits allow a pass with them."""
    for cluster in range(len(centroids)):
        if len(fused.previous) and not total.counts[cluster]:
            return False
        fused.divisors[cluster] = total.counts[cluster] * (total.changed[cluster] or not done)
    if not quick_quotients(fused.team, total.sums, magic, fused.divisors, fused.means):
        return False
    if fused.unit and not normalize_in_place(fused.means):
        return False
    if fused.shift != NO_FUSION.shift and not squared_shift(centroids, fused.means) > fused.shift:
        return False
    for cluster in range(len(centroids)):
        total.changed[cluster] = False
        for column in range(centroids.shape[1] if len(fused.previous) else 0):
            fused.previous[cluster, column] = centroids[cluster, column]
    return True
