"""Deciding a row that the filter left in doubt, among its candidates only."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import part
from chimod_server.devices.cpu.vector import F32, F64, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.cpu.distances import exact_distance
from chimod_server.modules.ml_kmeans.kernels.cpu.norms import Norm
from chimod_server.modules.ml_kmeans.kernels.cpu.records import PANEL, SETTLING, Centroids, Tile
from chimod_server.modules.ml_kmeans.kernels.error import CEILING, FLOOR, ROUNDOFF
from clio_client.contract.blocks import Array

CHAINS = 4  # independent totals, to hide the latency of an addition
UNDERFLOW = FLOOR * FLOOR


@vector_code(types.int64)
def _within(code: Code, norm: Norm, row: Buffer, panel: Buffer, distance: Value) -> Value:
    """A bit for each centroid of a panel that may be no farther than `distance`."""
    dims = row.shape[0]
    totals = [Variable(code.constant(row.kind, 0, PANEL)) for _ in range(CHAINS)]

    def add(total: Variable, column: Value) -> None:
        total.value = norm.add_term(total.value, panel.load(column * PANEL, PANEL) - row.load(column))

    with code.loop(0, dims & -CHAINS, CHAINS) as column:
        for i, total in enumerate(totals):
            add(total, column + i)
    with code.loop(dims & -CHAINS, dims) as column:
        add(totals[0], column)
    limit = norm.term(distance + FLOOR) * (((dims >> 2) + 16).to(F32) * (1.1 * ROUNDOFF) + 1)
    scores = totals[0].value + totals[1].value + (totals[2].value + totals[3].value)
    return (scores.to(F32).min(CEILING) <= limit).mask_bits()


@vector_code(types.float64)
def _rough_distance(code: Code, norm: Norm, row: Buffer, centroid: Buffer) -> Value:
    """In the rows' own type, a lane for every sixteenth column."""
    total = Variable(code.constant(row.kind, 0, PANEL))
    for column, mask in code.masked_strips(row.shape[0], PANEL):
        total.value = norm.add_term(
            total.value, row.load(column, PANEL, mask) - centroid.load(column, PANEL, mask)
        )
    return total.value.total().to(F64)


@vector_code(types.int64)
def _lowest_bit(code: Code, bits: Value) -> Value:
    return (~bits & bits - 1).call("ctpop")


@part
def settle(
    norm: Any, row: Array, at: int, upper: float, centroids: Centroids, tile: Tile, work: Array
) -> int:
    """The slot of the row's nearest centroid. Candidates are ranked roughly; only near-ties need float64."""
    stretch = 1 + (len(row) // PANEL + 12) * 1.1 * ROUNDOFF
    winner, low, high = -1, np.inf, np.inf  # the winner's distance lies from low to high
    for group in range(len(tile.firsts)):
        if tile.firsts[group, at] > tile.cutoff[at]:
            continue
        first = group * centroids.width
        alone = tile.seconds[group, at] > tile.cutoff[at]
        top = first + (tile.firsts[group, at] & centroids.place_mask)
        for start in range(top if alone else first, top + 1 if alone else first + centroids.width, PANEL):
            candidates = 1 if alone else _within(norm, row, centroids.panels[start // PANEL], upper)
            work[SETTLING] += 1 if alone else PANEL
            while candidates:
                slot = start + _lowest_bit(candidates)
                candidates &= candidates - 1
                if centroids.hidden[slot]:
                    continue
                work[SETTLING] += 1
                centroid = centroids.exact[centroids.ids[slot]]
                rough = _rough_distance(norm, row, centroid)
                below, above = min(rough, CEILING) / stretch - UNDERFLOW, rough * stretch + UNDERFLOW
                if below > high:
                    continue
                if winner >= 0 and above >= low:
                    if low < high:
                        low = high = exact_distance(norm, row, centroids.exact[centroids.ids[winner]])
                    below = above = exact_distance(norm, row, centroid)
                    if above > low or (above == low and centroids.ids[slot] > centroids.ids[winner]):
                        continue
                winner, low, high = slot, below, above
    return winner
