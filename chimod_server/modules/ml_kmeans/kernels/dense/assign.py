"""One pass over a block of rows: skip by bounds, filter, verify, and move the rows that changed cluster."""

import numpy as np

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.devices.cpu.references import thread_part
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.modules.ml_kmeans.kernels.dense.bounds import (
    conclude,
    forget,
    mark_active,
    mark_movers,
    mark_unquantized,
    pick,
    raise_uppers,
)
from chimod_server.modules.ml_kmeans.kernels.dense.picks import chosen
from chimod_server.modules.ml_kmeans.kernels.dense.quantize import quantize_rows
from chimod_server.modules.ml_kmeans.kernels.dense.readout import read_out
from chimod_server.modules.ml_kmeans.kernels.dense.recheck import recheck, tighten
from chimod_server.modules.ml_kmeans.kernels.dense.records import (
    BATCH,
    MOVED,
    PANEL,
    RECHECK_STEPS,
    RECHECKED,
    SCORED,
    SCRATCH,
    BlockArrays,
    Bounds,
    Quantized,
    Readout,
    Starts,
    Targets,
    View,
    Workspace,
)
from chimod_server.modules.ml_kmeans.kernels.dense.scan import scan
from chimod_server.modules.ml_kmeans.kernels.dense.sums import move_rows
from chimod_server.passes.deferred import load_rows


@kernel
def assign_block(
    team: Team, block: BlockArrays, starts: Starts, targets: Targets, workspace: Workspace, fresh: bool
) -> None:
    """`fresh` means that no row has a label yet. Deferred rows are loaded only for a step that reads them."""
    tile, out = thread_part(workspace.tiles, team.thread), thread_part(workspace.shares, team.thread)
    total, scratch = max(len(block.rows), block.deferred.rows), team.thread * len(tile.upper)
    size = _tile_rows(total, tile.firsts.shape[1] - BATCH, team.size)
    centroids, state, deferred = targets.centroids, block.bounds, block.deferred
    for start in parallel_for(team, total, size):
        count, weights = min(size, total - start), block.weights[start:]
        loaded, pending = tile.rows[:count], start + count > len(block.rows)
        rows = loaded if pending else block.rows[start : start + count]
        if pending and (fresh or len(block.readout.labels)):
            load_rows(deferred, start, loaded, tile.chosen, count)
            pending = False
        at = scratch if starts.bounds == SCRATCH else starts.bounds + start
        bounds = Bounds(state.slot[starts.slots + start :], state.upper[at:], state.lower[:, at:])
        at = scratch if starts.quantized == SCRATCH else starts.quantized + start
        quantized = Quantized(block.quantized.words[at:], block.quantized.scales[:, at:])
        view = View(targets.norm, targets.quantizer, rows, quantized, centroids, targets.panels)

        # Skip by bounds.
        if fresh:
            forget(bounds, count)
        raise_uppers(bounds, count, centroids.drift, workspace.slack, tile)
        if workspace.slack < np.inf and not fresh:
            loose = chosen(tile, count)
            load_rows(deferred, start, loaded, tile.chosen, loose * pending)
            tighten(targets.norm, rows, centroids, bounds.slot, loose, tile)
        pick(bounds, count, centroids.group_drift, centroids.width, tile)
        if quantized.words.size:
            mark_unquantized(quantized, count, starts.quantized == SCRATCH, tile)
            lacking = chosen(tile, count)
            load_rows(deferred, start, loaded, tile.chosen, lacking * pending)
            quantize_rows(view, lacking, tile)
        elif pending:
            mark_active(count, tile)
            load_rows(deferred, start, loaded, tile.chosen, chosen(tile, count))
            pending = False

        # Filter, and verify.
        for group in range(len(bounds.lower)):
            out.work[SCORED] += scan(view, group, tile)
        conclude(view, bounds, tile)
        ambiguous = chosen(tile, count)
        load_rows(deferred, start, loaded, tile.chosen, ambiguous * pending)
        for i in range(ambiguous):
            row = tile.chosen[i]
            tile.winner[row], bounds.upper[row], steps = recheck(view, row, rows[tile.chosen[i + 3]], tile)
            out.work[RECHECKED] += 1
            out.work[RECHECK_STEPS] += steps

        # Update the sums.
        mark_movers(bounds.slot, count, fresh, tile)
        moved = chosen(tile, count)
        load_rows(deferred, start, loaded, tile.chosen, moved * pending)
        move_rows(rows, weights, moved, fresh, bounds.slot, centroids.ids, tile, workspace.magic, out)
        out.work[MOVED] += moved
        if len(block.readout.labels):
            at = scratch if starts.readout == SCRATCH else starts.readout + start
            answers = Readout(block.readout.labels[at:], block.readout.distances[at:])
            read_out(targets.norm, rows, weights, centroids, bounds.slot, answers, out.accumulator)


@part
def _tile_rows(rows: int, most: int, threads: int) -> int:
    """At most `most`, and such that the threads get equally many tiles."""
    tiles = -(-rows // (most * threads)) * threads
    return -(-rows // max(tiles * PANEL, 1)) * PANEL or PANEL


def form_of(
    team: Team, block: BlockArrays, starts: Starts, targets: Targets, *_: object
) -> tuple[object, ...]:
    """What decides the types of the arguments."""
    return type(targets.norm), type(targets.quantizer), block.rows.itemsize
