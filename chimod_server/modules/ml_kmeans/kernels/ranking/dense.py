"""Rank the centroids for a block of dense rows: filter, thin out the candidates, and measure the rest."""

from typing import Any

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.devices.cpu.lanes import LANES
from chimod_server.devices.cpu.references import thread_part
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.devices.cpu.vector import F32, I1, I32, Buffer, Code, Value, vector_code
from chimod_server.modules.ml_kmeans.kernels.dense.quantize import quantize
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import Direct, Quantizer
from chimod_server.modules.ml_kmeans.kernels.dense.recheck import (
    UNDERFLOW,
    cutoff_at,
    rough_distance,
    rough_stretch,
    upper_bound,
)
from chimod_server.modules.ml_kmeans.kernels.dense.records import PANEL, Quantized, Targets, View
from chimod_server.modules.ml_kmeans.kernels.error import CEILING, UP
from chimod_server.modules.ml_kmeans.kernels.ranking.answers import collect_totals, finish_tile, write_nearest
from chimod_server.modules.ml_kmeans.kernels.ranking.order import nth_least
from chimod_server.modules.ml_kmeans.kernels.ranking.records import (
    CANDIDATES,
    NO_SCORE,
    Distinct,
    Scratch,
)
from chimod_server.modules.ml_kmeans.kernels.ranking.scoring import (
    list_candidates,
    score_tile,
    set_limits,
    tile_height,
)
from chimod_server.numerics.distances import SIDE, exact_distance, side_by_side, write_distances
from chimod_server.numerics.norms import Norm
from clio_client.contract.blocks import Array

BUCKETS_A_PLACE = 8  # with so many, few of the nearest share a bucket
LARGEST_BUCKET = 16  # scores; all those of a bucket are read again if its least is within the cutoff
MOST_UNTHINNED = 4 / 3  # candidates for each place; so few are quicker to measure than to thin out


@kernel
def rank_block(
    team: Team,
    block: Array,
    targets: Targets,
    distinct: Distinct,
    scratches: Scratch,
    top: int,
    roots: bool,
    labels: Array,
    distances: Array,
) -> tuple[float, float]:
    """Write `top` labels and distances a row, end to end. Returns the items of `Scratch.totals`.

    The greatest distance is infinite if a row is not finite, and then the answers mean nothing.
    """
    norm, centroids = targets.norm, targets.centroids.exact
    scratch, slots = thread_part(scratches, team.thread), len(distinct.firsts)
    candidates, quantized = scratch.candidates, Quantized(scratch.words, scratch.scales)
    places = min(top, slots)
    buckets = min(slots, max(BUCKETS_A_PLACE * places, slots // LARGEST_BUCKET))
    buckets = -(-buckets // PANEL) * PANEL
    height = tile_height(team, len(block), len(scratch.scores))
    for start in parallel_for(team, len(block), height):
        rows = block[start : start + height]
        view = View(norm, targets.quantizer, rows, quantized, targets.centroids, targets.panels)
        for at in range(len(rows)):
            ahead = block[min(start + at + 2, len(block) - 1)]
            quantize(view.quantizer, rows[at], view.panels.origin, quantized, at, ahead)
        score_tile(view, scratch, buckets)
        set_limits(view, scratch, buckets, places)
        for at in range(len(rows)):
            count = list_candidates(scratch, at, buckets, slots)
            scratch.totals[CANDIDATES] += count - places
            crowded = count > MOST_UNTHINNED * places
            if _is_quantized(view.quantizer) and crowded and scratch.cutoff[at] != NO_SCORE:
                count = _thin_out(view, at, count, places, scratch)
            if count == top == 1:
                labels[start + at] = distinct.firsts[candidates[0]]
                continue
            for i in range(count):
                candidates[i] = distinct.firsts[candidates[i]]
            _measure(norm, rows[at], centroids, candidates, count, scratch.distances)
            out = slice((start + at) * top, (start + at + 1) * top)
            write_nearest(distinct, scratch, scratch.distances, count, labels[out], distances[out])
        if top == len(rows) == 1:
            distances[start] = exact_distance(norm, rows[0], centroids[labels[start]])
        elif top == 1:  # most rows had one candidate, and eight rows side by side fill the lanes
            _measure_each(norm, rows, centroids, labels[start:], distances[start:])
        finish_tile(distances[start * top : (start + len(rows)) * top], roots, scratch.totals)
    return collect_totals(team, scratches)


@vector_code(types.boolean)
def _is_quantized(code: Code, quantizer: Quantizer) -> Value:
    return code.constant(I1, not isinstance(quantizer, Direct))


@part
def _thin_out(view: Any, at: int, count: int, top: int, scratch: Scratch) -> int:
    """Keep the candidates that rough distances cannot rule out, and return how many those are.

    The filter's favourites go first: their distances rule out others by score alone.
    """
    row, centroids, ids = view.rows[at], view.centroids.exact, view.centroids.ids
    scores, candidates, rough = scratch.scores[at], scratch.candidates, scratch.distances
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
            farthest = _nth_distance(rough, stop, top, scratch.keys) * stretch + UNDERFLOW
        done, cutoff = stop, cutoff_at(view.norm, scratch, at, upper_bound(view.norm, farthest))
    kept = 0
    for i in range(done):
        candidates[kept] = candidates[i]
        kept += min(rough[i], CEILING) / stretch - UNDERFLOW <= farthest
    return kept


@vector_code(types.float64)
def _nth_distance(code: Code, distances: Buffer, count: Value, n: Value, keys: Buffer) -> Value:
    """At least the n-th least of some distances, but for what underflows in float32."""
    for at, live in code.padded_strips(count, LANES):
        rounded_up = (distances.load(at, LANES, live) * UP).to(F32)
        keys.store(at, live.where(rounded_up.view(I32), NO_SCORE))
    return nth_least(code, keys, (count + LANES - 1) / LANES * LANES, n).view(F32).to(distances.kind)


@vector_code()
def _measure(
    code: Code, norm: Norm, row: Buffer, centroids: Buffer, labels: Buffer, count: Value, out: Buffer
) -> None:
    """The exact distances of one row to some centroids. `out` is padded."""
    with code.loop(0, count, SIDE) as at:
        pairs = [(row, centroids[labels.load((at + i).min(count - 1))]) for i in range(SIDE)]
        out.store(at, side_by_side(norm, pairs, row))


_measure_each = vector_code()(write_distances)
