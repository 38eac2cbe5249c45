"""Rank the centroids through one of Lloyd's filters: score all, thin out the candidates, measure the rest."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.devices.cpu.references import by_reference, thread_part
from chimod_server.devices.cpu.team import Team, parallel_for, team_for
from chimod_server.devices.cpu.thread_pool import CORES
from chimod_server.devices.cpu.vector import I1, Code, Value, vector_code
from chimod_server.modules.ml_kmeans.kernels.dense.filters import NOT_QUANTIZED, Filter
from chimod_server.modules.ml_kmeans.kernels.dense.quantize import quantize, quantized_words
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import (
    QUANTIZED_RANGE,
    Direct,
    Int8,
    Int16,
    Quantizer,
)
from chimod_server.modules.ml_kmeans.kernels.dense.recheck import (
    UNDERFLOW,
    cutoff_at,
    rough_distance,
    rough_stretch,
    upper_bound,
)
from chimod_server.modules.ml_kmeans.kernels.dense.records import (
    PANEL,
    SCALES,
    Centroids,
    Quantized,
    Targets,
    View,
)
from chimod_server.modules.ml_kmeans.kernels.error import CEILING
from chimod_server.modules.ml_kmeans.kernels.ranking.answers import (
    collect_totals,
    finish_tile,
    measure_candidates,
    measure_labelled,
    tile_height,
    write_nearest,
)
from chimod_server.modules.ml_kmeans.kernels.ranking.order import NO_SCORE, nth_distance
from chimod_server.modules.ml_kmeans.kernels.ranking.records import (
    HEIGHT,
    SURPLUS,
    THREAD_GAP,
    Forms,
    Method,
    Ranked,
    scratch_forms,
    slots_for,
)
from chimod_server.modules.ml_kmeans.kernels.ranking.scoring import list_candidates, score_tile, set_limits
from chimod_server.passes.resources import FixedBudget
from chimod_server.passes.validation import magnitudes_of
from clio_client.contract.blocks import Array

LEAST_QUANTIZED = 9  # centroids that can repay quantizing a row
BUCKETS_A_PLACE = 8  # with so many, few of the nearest share a bucket
LARGEST_BUCKET = 16  # scores; all those of a bucket are read again if its least is within the cutoff
MOST_UNTHINNED = 4 / 3  # candidates for each place; so few are quicker to measure than to thin out
TILE_ROWS, TILE_BYTES = 64, 1 << 19
VALUE_SECONDS = 2e-10  # to write one of a panel


@by_reference
class Tile(NamedTuple):
    """One thread's `Scratch`, and more. Scores are the bits of their magnitudes, which order as those do."""

    candidates: Array  # first as slots
    keys: Array
    distances: Array
    totals: Array
    rows: Array  # with `scales`, the tile's `Quantized`
    scales: Array
    table: Array  # (rows, slots) int32: every score
    minima: Array  # (rows, buckets or more) int32: the least in each bucket
    # An item for each row:
    likely: Array  # int32: a score that its nearest few by the filter are within
    cutoff: Array  # int32: a score that its truly nearest few are within
    squared_error: Array  # float32: Q of its error bound
    linear_error: Array  # float32: A
    stretch: Array  # float32: R


def _forms(k: int, slots: int, dims: int, kind: Any) -> Forms:
    """Wide rows need a tall tile, to share the cost of reading each panel; narrow ones, a tile in cache."""
    slots |= PANEL  # an odd number of cache lines, or the rows would crowd one set
    words = quantized_words(Int16(), dims) if k >= LEAST_QUANTIZED else 1
    rows = max(TILE_BYTES // (4 * (slots + words)), min(dims // 4, TILE_BYTES // words))
    rows = min(max(rows // HEIGHT * HEIGHT, HEIGHT), TILE_ROWS)
    each_row = (rows + THREAD_GAP,)
    return scratch_forms(
        k,
        rows=((rows, words), "i4"),
        scales=((SCALES, *each_row), "f4"),
        **dict.fromkeys(("table", "minima"), ((rows, slots), "i4")),
        **dict.fromkeys(("likely", "cutoff"), (each_row, "i4")),
        **dict.fromkeys(("squared_error", "linear_error", "stretch"), (each_row, "f4")),
    )


def _targets_of(quantizer: Quantizer, ranked: Ranked) -> Targets | None:
    """The distinct centroids, in their own order."""
    exact, count = ranked.exact, len(ranked.firsts)
    low, high = QUANTIZED_RANGE
    if not (isinstance(quantizer, Direct) or low < magnitudes_of(exact).largest < high):
        return None
    ids, hidden = np.full(slots_for(count), -1, np.int32), np.arange(slots_for(len(exact))) >= count
    ids[:count] = ranked.firsts
    unused = dict.fromkeys(Centroids._fields, np.empty(0))  # they serve centroids that move
    slotted = Centroids(**unused)._replace(
        exact=exact, ids=ids, hidden=hidden, stale=~hidden, width=np.array(PANEL)
    )
    made = Filter(quantizer, slotted, 0, 0, FixedBudget(0))
    made.follow(team_for(exact.size * VALUE_SECONDS, CORES), every=True)
    quantized = made.centroids.quantized._replace(words=NOT_QUANTIZED.words)  # the panels have them too
    return Targets(ranked.norm, quantizer, slotted, made.centroids._replace(quantized=quantized))


@kernel
def _rank_block(
    team: Team, ranked: Ranked, scratches: Tile, block: Array, labels: Array, distances: Array
) -> tuple[float, float]:
    scratch, targets, slots = thread_part(scratches, team.thread), ranked.layout, len(ranked.firsts)
    candidates, quantized = scratch.candidates, Quantized(scratch.rows, scratch.scales)
    top = len(labels) // len(block)
    places = min(top, slots)
    buckets = min(slots, max(BUCKETS_A_PLACE * places, slots // LARGEST_BUCKET))
    buckets = -(-buckets // PANEL) * PANEL
    height = tile_height(team, len(block), len(scratch.table))
    for start in parallel_for(team, len(block), height):
        rows = block[start : start + height]
        view = View(ranked.norm, targets.quantizer, rows, quantized, targets.centroids, targets.panels)
        for at in range(len(rows)):
            ahead = block[min(start + at + 2, len(block) - 1)]
            quantize(view.quantizer, rows[at], view.panels.origin, quantized, at, ahead)
        score_tile(view, scratch, buckets)
        set_limits(view, scratch, buckets, places)
        for at in range(len(rows)):
            count = list_candidates(scratch, at, buckets, slots)
            scratch.totals[SURPLUS] += count - places
            crowded = count > MOST_UNTHINNED * places
            if _is_quantized(view.quantizer) and crowded and scratch.cutoff[at] != NO_SCORE:
                count = _thin_out(view, at, count, places, scratch)
            if count == top == 1:
                labels[start + at] = ranked.firsts[candidates[0]]
                continue
            for i in range(count):
                candidates[i] = ranked.firsts[candidates[i]]
            measure_candidates(ranked, rows[at], scratch, count)
            out = slice((start + at) * top, (start + at + 1) * top)
            write_nearest(ranked, scratch, scratch.distances, count, labels[out], distances[out])
        if top == 1:  # most rows had one candidate, and eight rows side by side fill the lanes
            measure_labelled(ranked, rows, labels[start:], distances[start:])
        finish_tile(ranked, distances[start * top : (start + len(rows)) * top], scratch.totals)
    return collect_totals(team, scratches)


@vector_code(types.boolean)
def _is_quantized(code: Code, quantizer: Quantizer) -> Value:
    return code.constant(I1, not isinstance(quantizer, Direct))


@part
def _thin_out(view: Any, at: int, count: int, top: int, scratch: Tile) -> int:
    """Keep the candidates that rough distances cannot rule out, and return how many those are.

    The filter's favourites go first: their distances rule out others by score alone.
    """
    row, centroids, ids = view.rows[at], view.centroids.exact, view.centroids.ids
    scores, candidates, rough = scratch.table[at], scratch.candidates, scratch.distances
    stretch, done, cutoff, farthest = rough_stretch(row), 0, scratch.likely[at], np.inf
    for _ in range(2):
        stop = done
        for i in range(done, count):
            candidate = candidates[i]
            candidates[i], candidates[stop] = candidates[stop], candidate
            stop += scores[candidate] <= cutoff
        for i in range(done, stop):
            ahead = centroids[ids[candidates[min(i + 1, stop - 1)]]]
            rough[i] = rough_distance(view.norm, row, centroids[ids[candidates[i]]], ahead)
        if stop > done:
            farthest = nth_distance(rough, stop, top, scratch.keys) * stretch + UNDERFLOW
        done, cutoff = stop, cutoff_at(view.norm, scratch, at, upper_bound(view.norm, farthest))
    kept = 0
    for i in range(done):
        candidates[kept] = candidates[i]
        kept += min(rough[i], CEILING) / stretch - UNDERFLOW <= farthest
    return kept


DIRECT, INT16, INT8 = (
    Method(_rank_block, partial(_targets_of, each()), _forms, Tile) for each in (Direct, Int16, Int8)
)
