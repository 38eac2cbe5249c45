"""From one pass to the next without Python, for as long as Lloyd's loop would have nothing to decide."""

from typing import NamedTuple

import numpy as np

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.devices.cpu.references import thread_part
from chimod_server.devices.cpu.team import Team
from chimod_server.modules.ml_kmeans.kernels.assigner import FusedLimits
from chimod_server.modules.ml_kmeans.kernels.dense.assign import assign_block
from chimod_server.modules.ml_kmeans.kernels.dense.layout import move_to
from chimod_server.modules.ml_kmeans.kernels.dense.panels import write_panels
from chimod_server.modules.ml_kmeans.kernels.dense.records import (
    MOVED,
    SCORED,
    SETTLING,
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


class FusedState(NamedTuple):
    """A `FusedLimits`, and room to use it."""

    team: Team
    shift: float
    unit: bool
    moves: Array  # int64, zero at first: the rows that moved in each iteration that is passed
    divisors: Array  # (k,) float64
    means: Array  # (k, dims); at first, the centroids
    previous: Array  # (k, dims); empty if an empty cluster is nothing to stop for


def new_fused_state(team: Team, centroids: Array, fusion: FusedLimits) -> FusedState:
    means = centroids[: len(centroids) * bool(fusion.iterations)].copy()
    moves = np.zeros(fusion.iterations, np.int64)
    previous = np.empty_like(means[: len(means) * fusion.filled])
    return FusedState(team, fusion.shift, fusion.unit, moves, np.empty(len(means)), means, previous)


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
    centroids, shares, magic = targets.centroids, workspace.shares, workspace.magic.sums
    total, exact = thread_part(shares, 0), centroids.exact
    drain(fused.team, shares, len(exact))
    too_coarse = total.work[SETTLING] * 16 > total.work[SCORED] + 4096  # Python may want a finer filter
    if too_coarse or not total.work[MOVED]:
        return False
    for cluster in range(len(exact)):
        if len(fused.previous) and not total.counts[cluster]:
            return False
        fused.divisors[cluster] = total.counts[cluster] * (total.changed[cluster] or not done)
    if not quick_quotients(fused.team, total.sums, magic, fused.divisors, fused.means):
        return False
    if fused.unit and not normalize_in_place(fused.means):
        return False
    if fused.shift != -1 and not squared_shift(exact, fused.means) > fused.shift:
        return False

    fused.moves[done], total.work[MOVED] = total.work[MOVED], 0
    for cluster in range(len(exact)):
        total.changed[cluster] = False
        for column in range(exact.shape[1] if len(fused.previous) else 0):
            fused.previous[cluster, column] = exact[cluster, column]
    move_to(fused.team, targets.norm, fused.means, centroids)
    every = done < 0  # never; but a literal False would compile the kernel a second time
    write_panels(fused.team, targets.quantizer, centroids, every, targets.coded)
    return True
