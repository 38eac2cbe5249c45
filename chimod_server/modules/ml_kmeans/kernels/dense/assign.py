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
from chimod_server.passes.widen import widen_rows


@kernel
def assign_block(
    team: Team, block: BlockArrays, starts: Starts, targets: Targets, workspace: Workspace, fresh: bool
) -> None:
    """`fresh` means that no row has a label yet. Narrow rows are widened only when a step is to read them."""
    tile, out = thread_part(workspace.tiles, team.thread), thread_part(workspace.shares, team.thread)
    total, scratch = len(block.rows) + len(block.narrow.raw), team.thread * len(tile.upper)
    size = _tile_rows(total, tile.firsts.shape[1] - BATCH, team.size)
    centroids, state, number = targets.centroids, block.bounds, block.narrow.number
    for start in parallel_for(team, total, size):
        raw, weights = block.narrow.raw[start : start + size], block.weights[start:]
        rows = tile.rows[: len(raw)] if len(raw) else block.rows[start : start + size]
        if fresh or len(block.readout.labels):
            widen_rows(number, raw, tile.rows, tile.chosen, len(raw))
            raw = raw[:0]  # none is left to widen
        at = scratch if starts.bounds == SCRATCH else starts.bounds + start
        bounds = Bounds(state.slot[starts.slots + start :], state.upper[at:], state.lower[:, at:])
        at = scratch if starts.quantized == SCRATCH else starts.quantized + start
        quantized = Quantized(block.quantized.words[at:], block.quantized.scales[:, at:])
        view = View(targets.norm, targets.quantizer, rows, quantized, centroids, targets.panels)
        count = len(rows)

        # Skip by bounds.
        if fresh:
            forget(bounds, count)
        raise_uppers(bounds, count, centroids.drift, workspace.slack, tile)
        if workspace.slack < np.inf and not fresh:
            loose = chosen(tile, count)
            widen_rows(number, raw, tile.rows, tile.chosen, loose)
            tighten(targets.norm, rows, centroids, bounds.slot, loose, tile)
        pick(bounds, count, centroids.group_drift, centroids.width, tile)
        if quantized.words.size:
            mark_unquantized(quantized, count, starts.quantized == SCRATCH, tile)
            lacking = chosen(tile, count)
            widen_rows(number, raw, tile.rows, tile.chosen, lacking)
            quantize_rows(view, lacking, tile)
        elif len(raw):
            mark_active(count, tile)
            widen_rows(number, raw, tile.rows, tile.chosen, chosen(tile, count))
            raw = raw[:0]

        # Filter, and verify.
        for group in range(len(bounds.lower)):
            out.work[SCORED] += scan(view, group, tile)
        conclude(view, bounds, tile)
        ambiguous = chosen(tile, count)
        widen_rows(number, raw, tile.rows, tile.chosen, ambiguous)
        for i in range(ambiguous):
            row = tile.chosen[i]
            tile.winner[row], bounds.upper[row], steps = recheck(view, row, rows[tile.chosen[i + 3]], tile)
            out.work[RECHECKED] += 1
            out.work[RECHECK_STEPS] += steps

        # Update the sums.
        mark_movers(bounds.slot, count, fresh, tile)
        moved = chosen(tile, count)
        widen_rows(number, raw, tile.rows, tile.chosen, moved)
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
