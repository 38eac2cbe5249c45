"""One pass over a block of rows: skip by bounds, filter, verify, and move the rows that changed cluster."""

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.devices.cpu.references import thread_part
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.modules.ml_kmeans.kernels.dense.bounds import (
    mark_active,
    mark_movers,
    mark_rivals,
    mark_unquantized,
)
from chimod_server.modules.ml_kmeans.kernels.dense.picks import listed, sort_by_home
from chimod_server.modules.ml_kmeans.kernels.dense.planes import first_bounds
from chimod_server.modules.ml_kmeans.kernels.dense.quantize import quantize_rows
from chimod_server.modules.ml_kmeans.kernels.dense.readout import read_out
from chimod_server.modules.ml_kmeans.kernels.dense.recheck import mark_doubtful, recheck
from chimod_server.modules.ml_kmeans.kernels.dense.records import (
    HOME,
    MOVED,
    MOVERS,
    PANEL,
    RECHECK_STEPS,
    RECHECKED,
    SCORED,
    SCRATCH,
    SHOWN,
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
from chimod_server.modules.ml_kmeans.kernels.dense.winners import take_home, take_rivals
from chimod_server.passes.deferred import load_rows


@kernel
def assign_block(
    team: Team, block: BlockArrays, starts: Starts, targets: Targets, workspace: Workspace, fresh: bool
) -> None:
    """`fresh` means that no row has a label yet. Deferred rows are loaded only for a step that reads them."""
    tile, out = thread_part(workspace.tiles, team.thread), thread_part(workspace.shares, team.thread)
    total, scratch = max(len(block.rows), int(block.deferred.rows)), team.thread * len(tile.ranges)
    size = _tile_rows(total, int(workspace.tile_rows), team.size)
    centroids, state, deferred = targets.centroids, block.bounds, block.deferred
    groups, sizes = len(centroids.group_drift), centroids.sizes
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
            first_bounds(rows, bounds, workspace.planes, tile)
        else:
            mark_active(bounds, count, centroids, tile)
        if quantized.words.size:
            mark_unquantized(quantized, count, starts.quantized == SCRATCH, tile)
            lacking = listed(tile.marked, count, tile.chosen)
            load_rows(deferred, start, loaded, tile.chosen, lacking * pending)
            quantize_rows(view, lacking, tile)
        active = listed(tile.active, count, tile.chosen)
        if pending and not quantized.words.size:
            load_rows(deferred, start, loaded, tile.chosen, active)
            pending = False

        # Filter: each row's home, and then its rivals.
        doubts = 0
        if groups > 1:
            sort_by_home(view, active, groups, tile)
        for group in range(groups if active else 0):
            picks, picked = (
                (tile.homes[group], tile.home_sizes[group]) if groups > 1 else (tile.chosen, active)
            )
            out.work[SCORED] += scan(view, bounds.upper, group, HOME, picks, picked, tile)
            doubts = take_home(view, bounds, group, picks, picked, doubts, tile)
        for group in range(groups):
            if groups > 1:
                mark_rivals(bounds, count, centroids, group, fresh, tile)
            for which in range(2 if groups > 1 else 0):
                if which == SHOWN or 0 < sizes[MOVERS, group] < sizes[SHOWN, group]:
                    picked = listed(tile.rivals[which], count, tile.chosen)
                    out.work[SCORED] += scan(view, bounds.upper, group, which, tile.chosen, picked, tile)
                    doubts = take_rivals(view, bounds, group, which, picked, doubts, tile)

            # Verify, at the end or when the doubts that are still open leave too little room.
            last, room = group == groups - 1, len(tile.doubt_rows) - 2 * count
            if doubts and (last or doubts > room):
                doubts = mark_doubtful(bounds.upper, count, doubts, tile)
                if last or 2 * doubts > room:
                    doubtful = listed(tile.marked, count, tile.chosen)
                    load_rows(deferred, start, loaded, tile.chosen, doubtful * pending)
                    out.work[RECHECK_STEPS] += recheck(view, bounds, doubtful, doubts, tile)
                    out.work[RECHECKED] += doubtful
                    doubts = 0

        # Update the sums.
        mark_movers(bounds.slot, count, fresh, tile)
        moved = listed(tile.marked, count, tile.chosen)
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
