"""One pass over a block of rows: skip by bounds, filter, verify, and move the rows that changed cluster."""

import numpy as np

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.references import thread_part
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.modules.ml_kmeans.kernels.dense.bounds import (
    conclude,
    forget,
    movers,
    pick,
    raise_uppers,
    uncoded,
)
from chimod_server.modules.ml_kmeans.kernels.dense.encode import encode_rows
from chimod_server.modules.ml_kmeans.kernels.dense.readout import read_out
from chimod_server.modules.ml_kmeans.kernels.dense.recheck import settle, tighten
from chimod_server.modules.ml_kmeans.kernels.dense.records import (
    BATCH,
    MOVED,
    RECHECKED,
    SCORED,
    SCRATCH,
    SETTLING,
    BlockArrays,
    Bounds,
    Codes,
    Readout,
    Starts,
    Targets,
    View,
    Workspace,
)
from chimod_server.modules.ml_kmeans.kernels.dense.scan import scan
from chimod_server.modules.ml_kmeans.kernels.dense.sums import move_rows


@kernel
def assign_block(
    team: Team, block: BlockArrays, starts: Starts, targets: Targets, workspace: Workspace, fresh: bool
) -> None:
    """`fresh` means that no row has a label yet."""
    tile, out = thread_part(workspace.tiles, team.thread), thread_part(workspace.shares, team.thread)
    size, scratch = tile.firsts.shape[1] - BATCH, team.thread * len(tile.upper)
    centroids, state = targets.centroids, block.bounds
    for start in parallel_for(team, len(block.rows), size):
        rows, weights = block.rows[start : start + size], block.weights[start:]
        at = scratch if starts.bounds == SCRATCH else starts.bounds + start
        bounds = Bounds(state.slot[starts.slots + start :], state.upper[at:], state.lower[:, at:])
        at = scratch if starts.codes == SCRATCH else starts.codes + start
        codes = Codes(block.codes.words[at:], block.codes.facts[:, at:])
        view, count = View(targets.norm, targets.quantizer, rows, codes, centroids, targets.coded), len(rows)

        if fresh:
            forget(bounds, count)
        loose = raise_uppers(bounds, count, centroids.drift, np.inf if fresh else workspace.slack, tile)
        tighten(targets.norm, rows, centroids, bounds.slot, loose, tile)
        pick(bounds, count, centroids.group_drift, centroids.width, tile)
        if codes.words.size:
            encode_rows(view, uncoded(codes, count, starts.codes == SCRATCH, tile), tile)
        for group in range(len(bounds.lower)):
            out.work[SCORED] += scan(view, group, tile)
        for i in range(conclude(view, bounds, tile)):
            row = tile.chosen[i]
            tile.winner[row], bounds.upper[row], steps = settle(view, row, rows[tile.chosen[i + 3]], tile)
            out.work[RECHECKED] += 1
            out.work[SETTLING] += steps

        moved = movers(bounds.slot, count, fresh, tile)
        move_rows(rows, weights, moved, fresh, bounds.slot, centroids.ids, tile, workspace.magic, out)
        out.work[MOVED] += moved
        if len(block.readout.labels):
            at = scratch if starts.readout == SCRATCH else starts.readout + start
            answers = Readout(block.readout.labels[at:], block.readout.distances[at:])
            read_out(targets.norm, rows, weights, centroids, bounds.slot, answers, out.accumulator)


def form_of(
    team: Team, block: BlockArrays, starts: Starts, targets: Targets, *_: object
) -> tuple[object, ...]:
    return type(targets.norm), type(targets.quantizer), block.rows.itemsize
