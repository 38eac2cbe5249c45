"""One pass over a block of rows: skip by margins, filter, verify, and move the rows that changed cluster."""

from __future__ import annotations

from typing import Any

import numpy as np

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.modules.ml_kmeans.kernels.runs import Runs
from chimod_server.modules.ml_kmeans.kernels.table.estimate import estimate
from chimod_server.modules.ml_kmeans.kernels.table.exact import dense_distance, distance, row_of
from chimod_server.modules.ml_kmeans.kernels.table.records import (
    CUTOFF,
    LEAST_OWN,
    MARGIN,
    SHORT,
    Centroids,
    Scratch,
    Table,
)
from clio_client.contract.blocks import Array


@part
def _settle(
    divergence: Any, row: Array, columns: Array, centroids: Centroids, short: bool, scratch: Scratch
) -> int:
    """The nearest of the filter's candidates."""
    winner, least, least_dense = -1, np.inf, -1.0
    for at in range(len(centroids.exact)):
        if scratch.lowers[at] > scratch.verdict[CUTOFF]:
            continue
        found, dense = distance(divergence, row, columns, centroids, at, scratch), -1.0
        wins = found < least
        if short and abs(found - least) <= found * (len(row) + SHORT) * 2.0**-50:  # the formulas may disagree
            if least_dense < 0:
                least_dense = dense_distance(divergence, row, columns, centroids, winner)
            dense = dense_distance(divergence, row, columns, centroids, at)
            wins = dense < least_dense
        if wins:
            winner, least, least_dense = at, found, dense
    return winner


@kernel
def assign_block(
    divergence: Any,
    runs: Runs,
    centroids: Centroids,
    table: Table,
    short: bool,
    closings: Array,
    labels: Array,
    margins: Array,
    scratch: Scratch,
) -> tuple[int, int]:
    """Bring `labels` up to date. Return how many rows were scored, and how many of those were in doubt.

    A row's margin is how much farther any other centroid is than its own. `closings` has, for each label,
    the most by which the centroids' moves can have closed it.
    """
    scored = doubtful = 0
    for at in range(len(labels)):
        if labels[at] >= 0 and closings[labels[at]] <= margins[at]:
            margins[at] = (margins[at] - closings[labels[at]]) * (1 - 2.0**-50)
            continue
        row, columns = row_of(runs, at)
        labels[at] = estimate(divergence, row, columns, table, scratch)
        margins[at] = scratch.verdict[MARGIN]
        scored += 1
        if labels[at] < 0:
            labels[at], margins[at] = _settle(divergence, row, columns, centroids, short, scratch), 0
            doubtful += 1
    return scored, doubtful


@kernel
def capped_distances(
    divergence: Any, runs: Runs, centroids: Centroids, table: Table, caps: Array, scratch: Scratch, out: Array
) -> None:
    for at in range(len(caps)):
        row, columns = row_of(runs, at)
        estimate(divergence, row, columns, table, scratch)
        for label in range(len(out)):
            out[label, at] = caps[at]
            if scratch.lowers[label] + scratch.verdict[LEAST_OWN] < caps[at]:
                out[label, at] = min(caps[at], distance(divergence, row, columns, centroids, label, scratch))
