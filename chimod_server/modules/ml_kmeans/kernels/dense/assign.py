"""One pass over a block of rows: skip by bounds, filter, verify, and move the rows that changed cluster."""

from typing import Any

import numpy as np

from chimod_server.devices.cpu.jit import kernel, typed_by
from chimod_server.devices.cpu.team import Team, parallel_for, thread_part
from chimod_server.modules.ml_kmeans.kernels.dense.bounds import (
    conclude,
    forget,
    movers,
    pick,
    raise_uppers,
    uncoded,
)
from chimod_server.modules.ml_kmeans.kernels.dense.encode import encode_rows
from chimod_server.modules.ml_kmeans.kernels.dense.fused import FusedState, finish_iteration
from chimod_server.modules.ml_kmeans.kernels.dense.readout import read_out
from chimod_server.modules.ml_kmeans.kernels.dense.recheck import settle, tighten
from chimod_server.modules.ml_kmeans.kernels.dense.records import (
    BATCH,
    MOVED,
    RECHECKED,
    SCORED,
    SCRATCH,
    SETTLING,
    Bounds,
    Centroids,
    CodedCentroids,
    Codes,
    Magic,
    Readout,
    Starts,
    Sums,
    Tile,
    View,
)
from chimod_server.modules.ml_kmeans.kernels.dense.scan import scan
from chimod_server.modules.ml_kmeans.kernels.dense.sums import move_rows
from clio_client.contract.blocks import Array


@typed_by(lambda team, norm, quantizer, block, *_: (type(norm), type(quantizer), block.itemsize))
@kernel
def assign_block(
    team: Team,
    norm: Any,
    quantizer: Any,
    block: Array,
    weights: Array,
    centroids: Centroids,
    coded: CodedCentroids,
    state: Bounds,
    all_codes: Codes,
    readout: Readout,
    starts: Starts,
    unlabelled: bool,
    slack: float,
    magic: Magic,
    tiles: Tile,
    shares: Sums,
    fused: FusedState,
) -> None:
    """`weights` may be empty. `unlabelled` means that no row has a label yet.

    An upper bound is measured anew if it would grow by over the share `slack`.
    """
    tile, out = thread_part(tiles, team.thread), thread_part(shares, team.thread)
    size, scratch = tile.firsts.shape[1] - BATCH, team.thread * len(tile.upper)
    for done in range(len(fused.moves) + 1):
        for start in parallel_for(team, len(block), size):
            rows = block[start : start + size]
            fresh = unlabelled and not (len(fused.moves) and fused.moves[0])
            at = scratch if starts.bounds == SCRATCH else starts.bounds + start
            bounds = Bounds(state.slot[starts.slots + start :], state.upper[at:], state.lower[:, at:])
            at = scratch if starts.codes == SCRATCH else starts.codes + start
            codes = Codes(all_codes.words[at:], all_codes.facts[:, at:])
            view, count = View(norm, quantizer, rows, codes, centroids, coded), len(rows)

            if fresh:
                forget(bounds, count)
            loose = raise_uppers(bounds, count, centroids, np.inf if fresh else slack, tile)
            tighten(view, bounds.slot, loose, tile)
            pick(bounds, count, centroids, tile)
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
            move_rows(rows, weights[start:], moved, fresh, bounds.slot, centroids.ids, tile, magic, out)
            out.work[MOVED] += moved
            if len(readout.labels):
                at = scratch if starts.readout == SCRATCH else starts.readout + start
                answers = Readout(readout.labels[at:], readout.distances[at:])
                read_out(view, weights[start:], bounds.slot, answers, out.accumulator)
        if team.call or not finish_iteration(
            fused, done, norm, quantizer, centroids, coded, magic.sums, shares
        ):
            break
