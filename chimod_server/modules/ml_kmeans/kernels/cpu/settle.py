"""Deciding a row that the filter left in doubt, among its candidates only."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import part
from chimod_server.devices.cpu.vector import F32, F64, I32, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.cpu.bounds import cutoff_at
from chimod_server.modules.ml_kmeans.kernels.cpu.distances import exact_distance
from chimod_server.modules.ml_kmeans.kernels.cpu.norms import Norm
from chimod_server.modules.ml_kmeans.kernels.cpu.records import PANEL, Tile, View
from chimod_server.modules.ml_kmeans.kernels.cpu.scores import scores_of
from chimod_server.modules.ml_kmeans.kernels.error import CEILING, FLOOR, ROUNDOFF, UP
from clio_client.contract.blocks import Array

CHAINS = 4  # independent totals, to hide the latency of an addition
UNDERFLOW = FLOOR * FLOOR


@vector_code(types.int64)
def _within(code: Code, view: Any, pick: Value, slot: Value, cutoff: Value) -> Value:
    """Score one row against the panel at `slot` again, and set a bit for each score up to `cutoff`."""
    scores = scores_of(view)
    row, panel = scores.rows[pick], scores.panels[slot >> 4]
    totals = [Variable(scores.start(pick)), *(Variable(scores.zero()) for _ in range(CHAINS - 1))]

    def add(total: Variable, column: Value) -> None:
        total.value = scores.add(total.value, panel.load(column * PANEL, PANEL), row.load(column))

    with code.loop(0, panel.shape[0] & -CHAINS, CHAINS) as column:
        for i, total in enumerate(totals):
            add(total, column + i)
    with code.loop(panel.shape[0] & -CHAINS, panel.shape[0]) as column:
        add(totals[0], column)
    score = scores.score(reduce(Value.__add__, (total.value for total in totals)), pick, slot)
    return (abs(score).view(I32) <= cutoff.to(I32)).mask_bits()


@vector_code(types.float64)
def _rough_distance(code: Code, norm: Norm, row: Buffer, centroid: Buffer, ahead: Buffer) -> Value:
    """In the rows' own type, a lane for every sixteenth column. Meanwhile fetch the row `ahead`."""
    total = Variable(code.constant(row.kind, 0, PANEL))
    for column, mask in code.masked_strips(row.shape[0], PANEL):
        ahead.prefetch(column, PANEL)
        total.value = norm.add_term(
            total.value, row.load(column, PANEL, mask) - centroid.load(column, PANEL, mask)
        )
    return total.value.total().to(F64)


@vector_code(types.int64)
def _lowest_bit(code: Code, bits: Value) -> Value:
    return (~bits & bits - 1).call("ctpop")


@vector_code(types.float32)
def _upper_bound(code: Code, norm: Norm, total: Value) -> Value:
    return (norm.root(total) * UP + FLOOR).to(F32)


@vector_code(types.float64)
def _rough_stretch(code: Code, row: Buffer) -> Value:
    return ((row.shape[0] >> 4) + 12).to(F64) * (1.1 * ROUNDOFF) + 1


@part
def tightened(norm: Any, row: Array, centroid: Array, ahead: Array) -> Any:
    """A fresh upper bound on the distance between the two."""
    return _upper_bound(norm, _rough_distance(norm, row, centroid, ahead) * _rough_stretch(row))


@part
def settle(view: View, at: int, ahead: Array, tile: Tile) -> tuple[int, Any, int]:
    """The slot of the row's nearest centroid, an upper bound on its distance, and the steps taken.

    Candidates are ranked roughly, the filter's favourite first; only near-ties need float64.
    """
    norm, row, centroids = view.norm, view.rows[at], view.centroids
    stretch, favourite = _rough_stretch(row), tile.winner[at]
    winner, low, high = -1, np.inf, np.inf  # the winner's distance lies from low to high
    upper, cutoff, steps = np.float32(np.inf), tile.cutoff[at], 0
    for group in range(-1, len(tile.firsts)):
        alone = group < 0 or tile.seconds[group, at] > cutoff
        if group < 0:
            first, stop = favourite, favourite + 1
        elif tile.firsts[group, at] > cutoff:
            continue
        elif alone:
            first = group * centroids.width + (tile.firsts[group, at] & centroids.place_mask)
            stop = first + (first != favourite)
        else:
            first, stop = group * centroids.width, min((group + 1) * centroids.width, len(centroids.exact))
        for start in range(first, stop, PANEL):
            candidates = 1 if alone else _within(view, at, start, cutoff)
            steps += not alone
            while candidates:
                slot = start + _lowest_bit(candidates)
                candidates &= candidates - 1
                if centroids.hidden[slot] or slot == winner:
                    continue
                steps += 1
                centroid = centroids.exact[centroids.ids[slot]]
                rough = _rough_distance(norm, row, centroid, ahead)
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
                upper = _upper_bound(norm, high)
                cutoff = min(cutoff, cutoff_at(norm, tile, at, upper) | centroids.place_mask)
    return winner, upper, steps
