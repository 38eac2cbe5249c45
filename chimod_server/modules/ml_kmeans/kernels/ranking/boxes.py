"""Rank many centroids for narrow rows by searching a tree of boxes, the nearest box first.

A leaf is a panel of neighbouring centroids, and a node is a panel of the boxes around its 16 children. The
distance to a box is the contract's distance to its nearest point. No rounding can make that greater than
the distance to another of its points, so there is no error to allow for.
"""

import math
import sys
from typing import Any, NamedTuple

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.devices.cpu.references import by_reference, thread_part
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.devices.cpu.vector import F64, I32, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.dense.recheck import UNDERFLOW, lowest_bit
from chimod_server.modules.ml_kmeans.kernels.dense.records import PANEL
from chimod_server.modules.ml_kmeans.kernels.ranking.answers import (
    collect_totals,
    finish_tile,
    tile_height,
    write_nearest,
)
from chimod_server.modules.ml_kmeans.kernels.ranking.order import nth_distance
from chimod_server.modules.ml_kmeans.kernels.ranking.records import (
    SURPLUS,
    Forms,
    Method,
    Ranked,
    Scratch,
    scratch_forms,
)
from chimod_server.modules.ml_kmeans.kernels.ranking.unfiltered import panel_distances, panels_of
from clio_client.contract.blocks import Array

TILE_ROWS = 32
MOST_LEVELS = 8
NO_LIMIT = sys.float_info.max  # padding, and boxes that have been searched, lie beyond it


@by_reference
class Tree(NamedTuple):
    leaves: Array  # (slots / 16, dims, 16)
    ids: Array  # int32: the centroid in each slot that is in use
    lows: Array  # (nodes, dims, 16): the nodes just above the leaves come first, and the root last
    highs: Array
    starts: Array  # (levels,) int64: the first node of each


def _tree_of(ranked: Ranked) -> Tree:
    ids = ranked.firsts[_halved(ranked.exact[ranked.firsts])]
    low = high = points = ranked.exact[ids]
    lows: list[Array] = []
    highs: list[Array] = []
    while len(low) > PANEL or not lows:
        children = np.arange(0, len(low), PANEL)
        low, high = np.minimum.reduceat(low, children), np.maximum.reduceat(high, children)
        lows.append(panels_of(low))
        highs.append(panels_of(high))
    starts = np.cumsum([0, *map(len, lows[:-1])])
    return Tree(panels_of(points), ids, np.concatenate(lows), np.concatenate(highs), starts)


def _halved(points: Array) -> Array:
    """An order in which each run whose length is a power of two is cut in half across its widest column."""
    size = 1 << (len(points) - 1).bit_length()
    columns = np.full((points.shape[1], size), np.nan, points.dtype)  # padding, which stays in the last runs
    columns[:, : len(points)] = points.T
    order = np.arange(size)
    while size > PANEL:
        runs = columns.take(order, axis=1).reshape(len(columns), -1, size)
        widest = (np.fmax.reduce(runs, axis=2) / 2 - np.fmin.reduce(runs, axis=2) / 2).argmax(axis=0)
        places = runs[widest, np.arange(len(widest))].argpartition(size // 2, axis=1)
        order = np.take_along_axis(order.reshape(-1, size), places, axis=1).reshape(-1)
        size //= 2
    return order[order < len(points)]


def _forms(k: int, slots: int, dims: int, kind: Any) -> Forms:
    """The table has the distance to each box of the node that is being searched, at each level."""
    return scratch_forms(k, rows=((1, 1), kind), table=((4 * MOST_LEVELS, PANEL), "f8"))


@kernel
def _rank_block(
    team: Team, ranked: Ranked, scratches: Scratch, block: Array, labels: Array, distances: Array
) -> tuple[float, float]:
    scratch, top = thread_part(scratches, team.thread), len(labels) // len(block)
    places, height = min(top, len(ranked.firsts)), tile_height(team, len(block), TILE_ROWS)
    for start in parallel_for(team, len(block), height):
        stop = min(start + height, len(block))
        for row in range(start, stop):
            count, out = _search(ranked, block[row], places, scratch), slice(row * top, (row + 1) * top)
            if count < places:  # the row is not finite
                distances[row * top] = math.inf
            else:
                write_nearest(ranked, scratch, scratch.distances, count, labels[out], distances[out])
        finish_tile(ranked, distances[start * top : stop * top], scratch.totals)
    return collect_totals(team, scratches)


@part
def _search(ranked: Ranked, row: Array, top: int, scratch: Scratch) -> int:
    """List candidates that include the `top` nearest, with their distances, and return how many."""
    starts, gaps = ranked.layout.starts, scratch.table
    level, node, limit, count, crowd, visits = len(starts) - 1, 0, NO_LIMIT, 0, top, 0
    _measure_boxes(ranked, row, starts[level], gaps[level])
    while level < len(starts):
        child = _take_nearest(gaps[level], limit)
        visits += child >= 0
        if child < 0:
            level, node = level + 1, node // PANEL
        elif level:
            level, node = level - 1, node * PANEL + child
            _measure_boxes(ranked, row, starts[level] + node, gaps[level])
        else:
            count = _add_leaf(ranked, row, node * PANEL + child, limit, top == 1, scratch, count)
            if count >= crowd:
                count, limit = _keep_nearest(scratch, count, top, limit)
                crowd = count + count // 2 + 1
    scratch.totals[SURPLUS] += visits
    return count


@part
def _keep_nearest(scratch: Scratch, count: int, top: int, limit: float) -> tuple[int, float]:
    """Lower the limit as far as the candidates allow. Returns how many are left, and the limit."""
    distances, kept = scratch.distances, 0
    farthest = (
        distances[count - 1] if top == 1 else nth_distance(distances, count, top, scratch.keys) + UNDERFLOW
    )
    limit = min(limit, farthest)
    for i in range(count):
        scratch.candidates[kept], distances[kept] = scratch.candidates[i], distances[i]
        kept += distances[kept] <= limit
    return kept, limit


@vector_code()
def _measure_boxes(code: Code, ranked: Any, row: Buffer, node: Value, gaps: Buffer) -> None:
    lows, highs, total = (
        ranked.layout.lows[node],
        ranked.layout.highs[node],
        Variable(code.constant(F64, 0, PANEL)),
    )
    with code.loop(0, row.shape[0]) as column:
        value = row.load(column)
        nearest = lows.load(column * PANEL, PANEL).max(highs.load(column * PANEL, PANEL).min(value))
        total.value += ranked.norm.term(value.to(F64) - nearest.to(F64))
    gaps.store(0, total.value)


@vector_code(types.int64)
def _take_nearest(code: Code, gaps: Buffer, limit: Value) -> Value:
    """The nearest box that has not been taken, or -1 if that is beyond the limit."""
    found = gaps.load(0, PANEL)
    child = Variable(code.index(-1))
    with code.when(~(found <= limit).mask_bits().equals(0)):
        nearest: Value = lowest_bit.emit(code, found.equals(found.folded(Value.min)).mask_bits())
        gaps.store(0, (~code.counting(PANEL).equals(nearest.to(I32))).where(found, math.inf))
        child.value = nearest
    return child.value


@vector_code(types.int64)
def _add_leaf(
    code: Code,
    ranked: Any,
    row: Buffer,
    leaf: Value,
    limit: Value,
    best_only: Value,
    scratch: Any,
    count: Value,
) -> Value:
    """Add its centroids that are within the limit to the `count` candidates, and return the new count."""
    (found,) = panel_distances(ranked.norm, [row], ranked.layout.leaves[leaf])
    stop = Variable(count)
    with code.when(~(found <= limit).mask_bits().equals(0)):
        (kept := code.room(F64, 1, PANEL)[0]).store(0, found)
        bits = Variable((found <= best_only.where(found.folded(Value.min), limit)).mask_bits())
        stop.value += bits.value.call("ctpop")
        with code.loop(count, stop.value) as at:
            lane = lowest_bit.emit(code, bits.value)
            scratch.candidates.store(at, ranked.layout.ids.load(leaf * PANEL + lane))
            scratch.distances.store(at, kept.load(lane))
            bits.value &= bits.value - 1
    return stop.value


BOXES = Method(_rank_block, _tree_of, _forms)
