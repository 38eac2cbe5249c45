"""Deciding a row that the filter left ambiguous, among its candidates only."""

from functools import reduce
from typing import Any

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import part
from chimod_server.devices.cpu.vector import F32, F64, I32, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.dense.errors import Error
from chimod_server.modules.ml_kmeans.kernels.dense.picks import row_score
from chimod_server.modules.ml_kmeans.kernels.dense.records import PANEL, Tile, View
from chimod_server.modules.ml_kmeans.kernels.dense.scores import scores_of
from chimod_server.modules.ml_kmeans.kernels.error import CEILING, FLOOR, ROUNDOFF, UP
from chimod_server.numerics.distances import exact_distance
from chimod_server.numerics.norms import Norm
from clio_client.contract.blocks import Array

CHAINS = 4  # independent totals, to hide the latency of an addition
COLUMNS = 32  # of a rough distance at a time
UNDERFLOW = FLOOR * FLOOR


@vector_code(types.int64)
def _within(code: Code, view: Any, pick: Value, slot: Value, cutoff: Value) -> Value:
    """Score a row again, from `slot` to its panel's or group's end. Set a bit for each up to `cutoff`."""
    scores = scores_of(view)
    row, panel, slots = scores.rows[pick], scores.panels[slot >> 4], scores.of_slots(slot & -PANEL, PANEL)
    totals = [Variable(scores.start(slots)), *(Variable(scores.zero()) for _ in range(CHAINS - 1))]

    def add(total: Variable, column: Value) -> None:
        total.value = scores.add(
            total.value, panel.load(column * PANEL, PANEL), row.load(column + scores.header)
        )

    with code.loop(0, panel.shape[0] & -CHAINS, CHAINS) as column:
        for i, total in enumerate(totals):
            add(total, column + i)
    with code.loop(panel.shape[0] & -CHAINS, panel.shape[0]) as column:
        add(totals[0], column)
    whole = reduce(Value.__add__, (total.value for total in totals))
    score = scores.score(whole, scores.of_rows(row.load), slots)
    bits = (abs(score).view(I32) <= cutoff.to(I32)).mask_bits() >> (slot & PANEL - 1)
    width: Value = view.centroids.width
    return bits & (code.index(1) << width.min(PANEL)) - 1


@vector_code(types.int32)
def cutoff_at(code: Code, norm: Norm, tile: Any, row: Value, distance: Value) -> Value:
    """The greatest packed score, but for its place bits, of a centroid within `distance` of a row."""
    return Error.load(norm, tile, row).cutoff(distance).view(I32)


@vector_code(types.float64)
def rough_distance(code: Code, norm: Norm, row: Buffer, centroid: Buffer, ahead: Buffer) -> Value:
    """In the rows' own type, with the columns dealt out among lanes. Meanwhile fetch the row `ahead`."""
    total = Variable(code.constant(row.kind, 0, COLUMNS))
    for column, mask in code.masked_strips(row.shape[0], COLUMNS):
        ahead.prefetch(column, COLUMNS)
        gap = row.load(column, COLUMNS, mask) - centroid.load(column, COLUMNS, mask)
        total.value = norm.add_term(total.value, gap)
    return total.value.total().to(F64)


@vector_code(types.int64)
def lowest_bit(code: Code, bits: Value) -> Value:
    return (~bits & bits - 1).call("ctpop")


@vector_code(types.float32)
def upper_bound(code: Code, norm: Norm, total: Value) -> Value:
    return (norm.root(total) * UP + FLOOR).to(F32)


@vector_code(types.float64)
def rough_stretch(code: Code, row: Buffer) -> Value:
    return ((row.shape[0] >> 4) + 12).to(F64) * (1.1 * ROUNDOFF) + 1


@vector_code(separate=True)
def tighten(
    code: Code, norm: Norm, rows: Buffer, centroids: Any, slots: Buffer, count: Value, tile: Any
) -> None:
    """Give the chosen rows a fresh upper bound."""
    with code.loop(0, count) as i:
        row, ahead = tile.chosen.load(i), rows[tile.chosen.load(i + 2)]
        own = centroids.exact[centroids.ids.load(slots.load(row))]
        rough = rough_distance.emit(code, norm, rows[row], own, ahead)
        tile.upper.store(row, upper_bound.emit(code, norm, rough * rough_stretch.emit(code, rows[row])))


@part
def recheck(view: View, at: int, ahead: Array, tile: Tile) -> tuple[int, Any, int]:
    """The slot of the row's nearest centroid, an upper bound on its distance, and the steps taken.

    Candidates are ranked roughly, the filter's favourite first; only near-ties need float64.
    """
    norm, row, centroids = view.norm, view.rows[at], view.centroids
    stretch, favourite = rough_stretch(row), tile.winner[at]
    winner, low, high = -1, np.inf, np.inf  # the winner's distance lies from low to high
    upper, cutoff, steps = np.float32(np.inf), tile.cutoff[at], 0
    for group in range(-1, len(centroids.group_drift)):
        least = -1 if group < 0 else row_score(tile.firsts, tile, group, at)
        if least > cutoff:
            continue
        alone = group < 0 or row_score(tile.seconds, tile, group, at) > cutoff
        if group < 0:
            first, stop = favourite, favourite + 1
        elif alone:
            first = group * centroids.width + (least & centroids.width - 1)
            stop = first + (first != favourite)
        else:
            first, stop = group * centroids.width, min((group + 1) * centroids.width, len(centroids.exact))
        for start in range(first, stop, PANEL):
            candidates = 1 if alone else _within(view, at, start, cutoff)
            steps += not alone
            while candidates:
                slot = start + lowest_bit(candidates)
                candidates &= candidates - 1
                if centroids.hidden[slot] or slot == winner:
                    continue
                steps += 1
                centroid = centroids.exact[centroids.ids[slot]]
                rough = rough_distance(norm, row, centroid, ahead)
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
                upper = upper_bound(norm, high)
                cutoff = min(cutoff, cutoff_at(norm, tile, at, upper) | centroids.width - 1)
    return winner, upper, steps
