"""A pass with no bounds and no quantizer: every row meets every centroid, in the rows' own type.

Each lane holds a row. Only a row whose two least scores are within rounding of each other needs float64.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numba import types

from chimod_server.devices.cpu.lanes import transposed
from chimod_server.devices.cpu.references import by_reference
from chimod_server.devices.cpu.vector import (
    F32,
    F64,
    I32,
    VECTOR_BYTES,
    Buffer,
    Code,
    Value,
    Variable,
    vector_code,
)
from chimod_server.modules.ml_kmeans.kernels.dense.recheck import lowest_bit
from chimod_server.numerics.distances import exact_distance
from chimod_server.numerics.row_sums import move_row
from clio_client.contract.blocks import Array

PANEL_BYTES = 2 * VECTOR_BYTES  # of one column of a panel of rows
SIDE = 4  # centroids that are scored together; also the side of the squares that are transposed


@by_reference
class SmallState(NamedTuple):
    norm: Any
    rows: Array
    panels: Array  # (panels, dims padded to SIDE, lanes): the rows, transposed
    centroids: Array
    scores: Array  # (threads, k padded to SIDE, lanes): of the panel that each is at
    stretch: Array  # (): two scores this many times apart are in the order of their exact distances
    winners: Array  # (panels * lanes,) int32: the nearest centroids, before the rows move to them
    labels: Array  # int32; -1 at first
    counts: Array
    counts_before: Array  # of the last iteration that a kernel finished
    changed: Array
    sums: Array
    magic: Array


def stretch_for(dims: int, dtype: np.dtype[Any]) -> float:
    """A score and an exact distance each take at most dims + 2 roundings, and two of each are compared."""
    return math.exp((dims + 4) * 2.0 ** (-21 if dtype.itemsize == 4 else -50))


@vector_code(separate=True)
def fill_panel(code: Code, state: Any, panel: Value) -> None:
    """The last row fills the lanes that are left over."""
    (count, dims), lanes = state.rows.shape, _lanes(state)
    with code.loop(0, lanes, SIDE) as lane:
        rows = [state.rows[(panel * lanes + lane + i).min(count - 1)] for i in range(SIDE)]
        for column, mask in code.masked_strips(dims, SIDE):
            for i, values in enumerate(transposed([row.load(column, SIDE, mask) for row in rows])):
                state.panels[panel][column + i].store(lane, values)


@vector_code(separate=True)
def find_winners(code: Code, state: Any, panel: Value, scores: Buffer) -> None:
    """For the rows of one panel. `scores` is the thread's own."""
    (count, dims), kind, lanes = state.rows.shape, state.rows.kind, _lanes(state)
    first, cutoffs = panel * lanes, code.room(kind, 1, lanes)[0]
    winner, least, second = _score_panel(code, state, panel, scores)
    underflow = dims.to(kind) * (2.0**-124 if kind == F32 else 2.0**-1020)
    cutoff = least * state.stretch.to(kind) + underflow
    state.winners.store(first, winner)
    cutoffs.store(0, cutoff)
    live = code.counting(lanes) < (count - first).to(I32)
    for lane in _set_bits(code, live & (second <= cutoff)):
        nearest = _nearest(code, state, state.rows[first + lane], scores, lane, cutoffs.load(lane))
        state.winners.store(first + lane, nearest)


@vector_code(types.int64, separate=True)
def move_to_winners(code: Code, state: Any) -> Value:
    """Returns the rows that moved."""
    moved, lanes = Variable(code.index(0)), _lanes(state)
    for first, live in code.padded_strips(state.rows.shape[0], lanes):
        stays = state.winners.load(first, lanes).equals(state.labels.load(first, lanes, live))
        for lane in _set_bits(code, live & ~stays):
            _move(code, state, first + lane, state.winners.load(first + lane))
            moved.value += 1
    return moved.value


def _lanes(state: Any) -> int:
    return int(PANEL_BYTES // state.rows.item_bytes)


def _score_panel(code: Code, state: Any, panel: Value, scores: Buffer) -> tuple[Value, Value, Value]:
    """Fill `scores`. Returns each row's best centroid, and its two least scores."""
    (k, dims), kind, lanes = state.centroids.shape, state.rows.kind, _lanes(state)
    least, second = (Variable(code.constant(kind, math.inf, lanes)) for _ in range(2))
    winner = Variable(code.constant(I32, 0, lanes))
    with code.loop(0, k, SIDE) as first:
        centroids = [state.centroids[(first + i).min(k - 1)] for i in range(SIDE)]
        totals = [
            Variable((first + i < k).where(code.constant(kind, 0), math.inf).spread(lanes))
            for i in range(SIDE)
        ]
        with code.loop(0, dims) as column:
            values = state.panels[panel][column].load(0, lanes)
            for centroid, total in zip(centroids, totals, strict=True):
                total.value = state.norm.add_term(total.value, values - centroid.load(column))
        for i, total in enumerate(totals):
            scores[first + i].store(0, total.value)
            winner.value = (total.value < least.value).where((first + i).to(I32), winner.value)
            second.value = second.value.min(least.value.max(total.value))
            least.value = least.value.min(total.value)
    return winner.value, least.value, second.value


def _nearest(code: Code, state: Any, row: Buffer, scores: Buffer, lane: Value, cutoff: Value) -> Value:
    """By the contract's own formula, among the centroids that score no more than `cutoff`."""
    least, winner = Variable(code.constant(F64, math.inf)), Variable(code.constant(I32, 0))
    with (
        code.loop(0, state.centroids.shape[0]) as cluster,
        code.when(scores[cluster].load(lane) <= cutoff),
    ):
        distance = exact_distance.emit(code, state.norm, row, state.centroids[cluster])
        winner.value = (distance < least.value).where(cluster.to(I32), winner.value)
        least.value = least.value.min(distance)
    nearest: Value = winner.value
    return nearest


def _move(code: Code, state: Any, row: Value, new: Value) -> None:
    def count_in(cluster: Value, change: int) -> None:
        state.counts.store(cluster, state.counts.load(cluster) + change)
        state.changed.store(cluster, code.constant(state.changed.kind, 1))

    old, values = state.labels.load(row), state.rows[row]
    state.labels.store(row, new)
    count_in(new, 1)
    with code.when(~(old < 0)):
        count_in(old, -1)
    move_row(values, code.constant(F64, 1), state.magic, state.sums, new, old, values)


def _set_bits(code: Code, mask: Value) -> Iterator[Value]:
    """A loop over the lanes of a mask that are set."""
    left = Variable(mask.mask_bits())
    with code.loop(0, left.value.call("ctpop")):
        yield lowest_bit.emit(code, left.value)
        left.value &= left.value - 1
