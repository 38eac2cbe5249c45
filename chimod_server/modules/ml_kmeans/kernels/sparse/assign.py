"""One pass over a block of rows: skip by margins, filter, and verify."""

from typing import Any

import numpy as np

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.modules.ml_kmeans.kernels.sparse.estimate import estimate
from chimod_server.modules.ml_kmeans.kernels.sparse.exact import dense_distance, distance
from chimod_server.modules.ml_kmeans.kernels.sparse.records import (
    CUTOFF,
    LEAST_OWN,
    MARGIN,
    NONZEROS,
    SHORT,
    Centroids,
    Scratch,
    Table,
)
from chimod_server.numerics.csr_view import CsrView
from clio_client.contract.blocks import Array


@part
def _recheck(
    divergence: Any, csr: CsrView, row: int, centroids: Centroids, short: bool, scratch: Scratch
) -> int:
    """The nearest of the filter's candidates."""
    winner, least, found, k = -1, np.inf, scratch.found, len(centroids.exact)
    for at in range(k):
        found[at] = np.inf
        if scratch.lowers[at] <= scratch.verdict[CUTOFF]:
            found[at] = distance(divergence, csr, row, centroids, at, scratch)
            if found[at] < least:
                winner, least = at, found[at]
    # Within this, the dense formula might prefer another.
    limit, close = least + least * (csr.starts[row + 1] - csr.starts[row] + SHORT) * 2.0**-50, 0
    for at in range(k):
        close += found[at] <= limit
    least = np.inf
    for at in range(k if short and close > 1 else 0):
        if found[at] <= limit:
            support = centroids.supports[at, : centroids.summary[at, NONZEROS]]
            dense = dense_distance(divergence, csr, row, centroids.exact[at], support)
            if dense < least:
                winner, least = at, dense
    return winner


@kernel
def assign_block(
    divergence: Any,
    csr: CsrView,
    centroids: Centroids,
    table: Table,
    short: bool,
    closings: Array,
    labels: Array,
    margins: Array,
    scratch: Scratch,
    moves: Array,
) -> tuple[int, int, int]:
    """Bring `labels` up to date. Return how many rows moved, were scored, and were ambiguous.

    A row's margin is how much farther any other centroid is than its own. `closings` has, for each label and
    last for none, the most that the centroids' moves can have taken from it. `moves` (3, rows) gets the rows
    that moved, with their old and their new labels.
    """
    moved = scored = ambiguous = 0
    for row in range(len(labels)):
        margin = margins[row] - closings[labels[row]]
        margins[row], moves[0, scored] = margin * (1 - 2.0**-50), row
        scored += not margin >= 0
    for pick in range(scored):
        row = np.int64(moves[0, pick])  # type: ignore[assignment]
        label = estimate(divergence, csr, row, table, scratch)
        margins[row] = scratch.verdict[MARGIN]
        if label < 0:
            label, margins[row] = _recheck(divergence, csr, row, centroids, short, scratch), 0
            ambiguous += 1
        moves[1, pick], moves[2, pick], labels[row] = labels[row], label, label
    for pick in range(scored):  # apart from the loop above, which it would make wait for each label
        for line in range(3):
            moves[line, moved] = moves[line, pick]
        moved += moves[1, pick] != moves[2, pick]
    return moved, scored, ambiguous


@kernel
def capped_distances(
    divergence: Any,
    csr: CsrView,
    centroids: Centroids,
    table: Table,
    caps: Array,
    scratch: Scratch,
    out: Array,
) -> None:
    for row in range(len(caps)):
        estimate(divergence, csr, row, table, scratch)
        for at in range(len(out)):
            out[at, row] = caps[row]
            if scratch.lowers[at] + scratch.verdict[LEAST_OWN] < caps[row]:
                out[at, row] = min(caps[row], distance(divergence, csr, row, centroids, at, scratch))
