"""One pass over a block of rows: skip by bounds, filter, verify, and move the rows that changed cluster."""

from __future__ import annotations

from typing import Any

from chimod_server.devices.cpu.jit import kernel
from chimod_server.modules.ml_kmeans.kernels.cpu.bounds import conclude, loosen, merge, pick, set_errors
from chimod_server.modules.ml_kmeans.kernels.cpu.encode import encode
from chimod_server.modules.ml_kmeans.kernels.cpu.records import (
    MOVED,
    RECHECKED,
    RESIDUAL,
    SCORED,
    Bounds,
    Centroids,
    CodedCentroids,
    Codes,
    Sums,
    Tile,
    View,
)
from chimod_server.modules.ml_kmeans.kernels.cpu.scan import scan
from chimod_server.modules.ml_kmeans.kernels.cpu.settle import settle, tightened
from chimod_server.modules.ml_kmeans.kernels.cpu.sums import move_row
from clio_client.contract.blocks import Array

SCRATCH = -1  # for `codes_at`: the codes are a worker's own, and last for one tile
# A fresh upper bound saves more than it costs with this many groups, once drift is this share of the old one.
TIGHTEN_FROM, TIGHTEN_DRIFT = 8, 0.1


@kernel
def assign_block(
    norm: Any,
    coding: Any,
    block: Array,
    weights: Array,
    centroids: Centroids,
    coded: CodedCentroids,
    bounds: Bounds,
    bounds_at: int,
    codes: Codes,
    codes_at: int,
    fresh: bool,
    tile: Tile,
    out: Sums,
) -> tuple[int, int]:
    """Returns what the filter scored, and the steps that settling its doubts took.

    `weights` is (rows, 1), or empty. `fresh` means that no row has a label yet.
    """
    scored = settling = 0
    for start in range(0, len(block), len(tile.best)):
        rows, at = block[start : start + len(tile.best)], bounds_at + start
        count, first_code = len(rows), 0 if codes_at == SCRATCH else codes_at + start

        unsettled = loosen(bounds, at, count, centroids, tile)
        if not unsettled:
            continue
        tighten = len(bounds.lower) >= TIGHTEN_FROM and not fresh
        for i in range(unsettled if tighten or codes.words.size else 0):
            row, ahead = tile.picks[i], rows[tile.picks[i + 2]]
            slot = bounds.slot[at + row]
            if tighten and centroids.drift[slot] > TIGHTEN_DRIFT * bounds.upper[at + row]:
                bounds.upper[at + row] = tightened(
                    norm, rows[row], centroids.exact[centroids.ids[slot]], ahead
                )
            if codes.words.size and (codes_at == SCRATCH or not codes.facts[RESIDUAL, first_code + row]):
                encode(coding, rows[row], coded.origin, codes, first_code + row, ahead)

        view = View(norm, coding, rows, codes, first_code, centroids, coded)
        for group in range(len(bounds.lower)):
            picked = pick(bounds, at, count, centroids, group, tile)
            scored += picked * min(centroids.width, len(centroids.exact) - group * centroids.width)
            scan(view, group, picked, tile)
            merge(count, centroids, group, tile)
        set_errors(view, tile)

        doubtful = conclude(norm, bounds, at, count, centroids, tile)
        for i in range(count if fresh else doubtful):
            row = i if fresh else tile.picks[i]
            ahead = rows[row + count if fresh else tile.picks[i + 3]]  # only fetched, never read
            slot = tile.winner[row]
            if tile.runner_up[row] <= tile.cutoff[row]:
                out.work[RECHECKED] += 1
                slot, bounds.upper[at + row], steps = settle(view, row, ahead, tile)
                settling += steps
            new, old = centroids.ids[slot], -1 if fresh else centroids.ids[bounds.slot[at + row]]
            if new == old:
                continue
            bounds.slot[at + row] = slot
            out.work[MOVED] += 1
            out.counts[new] += 1
            out.changed[new] = True
            if not fresh:
                out.counts[old] -= 1
                out.changed[old] = True
            if out.sums.size:
                weight = weights[start + row, 0] if len(weights) else 1.0
                move_row(rows[row], weight, out.magic, out.sums, new, old, ahead)
            if out.mass.size:
                move_row(weights[start + row], 1.0, out.mass_magic, out.mass, new, old, weights[0])
    out.work[SCORED] += scored
    return scored, settling
