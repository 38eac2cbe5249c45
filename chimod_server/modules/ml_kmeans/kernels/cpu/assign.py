"""One pass over a block of rows: skip by bounds, filter, verify, and move the rows that changed cluster."""

from __future__ import annotations

from typing import Any

from chimod_server.devices.cpu.jit import kernel
from chimod_server.modules.ml_kmeans.kernels.cpu.bounds import (
    code_errors,
    conclude,
    direct_errors,
    loosen,
    merge,
    pick,
)
from chimod_server.modules.ml_kmeans.kernels.cpu.encode import encode
from chimod_server.modules.ml_kmeans.kernels.cpu.records import (
    MOVED,
    RECHECKED,
    SCORED,
    Bounds,
    Centroids,
    Codes,
    Sums,
    Tile,
)
from chimod_server.modules.ml_kmeans.kernels.cpu.scan import scan_codes, scan_direct
from chimod_server.modules.ml_kmeans.kernels.cpu.settle import settle
from chimod_server.modules.ml_kmeans.kernels.cpu.sums import move_row
from clio_client.contract.blocks import Array

# Where the rows' int16 codes come from, unless `codes_at` gives their place among the kept ones.
NO_CODES, SCRATCH_CODES = -1, -2


@kernel
def assign_block(
    norm: Any,
    block: Array,
    weights: Array,
    centroids: Centroids,
    bounds: Bounds,
    bounds_at: int,
    codes: Codes,
    codes_at: int,
    fresh: bool,
    tile: Tile,
    out: Sums,
) -> None:
    """`weights` is (rows, 1), or empty. `fresh` means that no row has a label or a code yet."""
    tile_rows = len(tile.best)
    for start in range(0, len(block), tile_rows):
        rows, at = block[start : start + tile_rows], bounds_at + start
        count, first_code = len(rows), codes_at + start if codes_at >= 0 else 0

        unsettled = loosen(bounds, at, count, centroids, tile)
        if not unsettled:
            continue
        if codes_at == SCRATCH_CODES or (fresh and codes_at >= 0):
            for i in range(unsettled):
                encode(rows[tile.picks[i]], centroids.origin, codes, first_code + tile.picks[i])

        for group in range(len(bounds.lower)):
            picked = pick(bounds, at, count, centroids, group, tile)
            out.work[SCORED] += picked * centroids.width
            if codes_at == NO_CODES:
                scan_direct(norm, rows, centroids, group, picked, tile)
            else:
                scan_codes(codes, first_code, centroids, group, picked, tile)
            merge(count, centroids, group, tile)
        if codes_at == NO_CODES:
            direct_errors(norm, count, centroids, tile)
        else:
            code_errors(codes, first_code, count, centroids, tile)

        doubtful = conclude(norm, bounds, at, count, centroids, tile)
        for i in range(count if fresh else doubtful):
            row = i if fresh else tile.picks[i]
            slot = tile.winner[row]
            if tile.runner_up[row] <= tile.cutoff[row]:
                out.work[RECHECKED] += 1
                slot = settle(norm, rows[row], row, bounds.upper[at + row], centroids, tile, out.work)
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
                move_row(
                    rows[row], weights[start + row, 0] if len(weights) else 1.0, out.magic, out.sums, new, old
                )
            if out.mass.size:
                move_row(weights[start + row], 1.0, out.mass_magic, out.mass, new, old)
