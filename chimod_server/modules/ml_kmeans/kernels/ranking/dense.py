"""Rank the centroids for a block of dense rows: filter, thin out the candidates, and measure the rest."""

from typing import Any

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import kernel, part, typed_by
from chimod_server.devices.cpu.lanes import LANES
from chimod_server.devices.cpu.references import thread_part
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.devices.cpu.vector import F32, F64, I1, I32, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.dense.quantize import quantize
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import Direct, Quantizer
from chimod_server.modules.ml_kmeans.kernels.dense.recheck import (
    UNDERFLOW,
    cutoff_at,
    rough_distance,
    rough_stretch,
    upper_bound,
)
from chimod_server.modules.ml_kmeans.kernels.dense.records import PANEL, SCALES, Quantized, Targets, View
from chimod_server.modules.ml_kmeans.kernels.error import CEILING, UP
from chimod_server.modules.ml_kmeans.kernels.ranking.order import nth_least, write_least
from chimod_server.modules.ml_kmeans.kernels.ranking.records import (
    CANDIDATES,
    FARTHEST,
    NO_SCORE,
    Limits,
    Scratch,
)
from chimod_server.modules.ml_kmeans.kernels.ranking.scoring import (
    HEIGHT,
    list_candidates,
    score_tile,
    set_limits,
)
from chimod_server.numerics.distances import SIDE, side_by_side, write_distances
from chimod_server.numerics.norms import Norm
from clio_client.contract.blocks import Array

BUCKETS_A_PLACE = 8  # with so many, few of the nearest share a bucket
LARGEST_BUCKET = 16  # scores; all those of a bucket are read again if its least is within the cutoff


@typed_by(lambda team, block, targets, *_: (type(targets.norm), type(targets.quantizer), block.itemsize))
@kernel
def rank_block(
    team: Team,
    block: Array,
    targets: Targets,
    scratches: Scratch,
    top: int,
    roots: bool,
    labels: Array,
    distances: Array,
) -> tuple[float, float]:
    """Write `top` labels and distances a row, end to end. Returns the sum of the threads' `Scratch.tally`.

    The greatest distance is infinite if a row is not finite, and then the answers mean nothing.
    """
    norm, quantizer, centroids, panels = (
        targets.norm,
        targets.quantizer,
        targets.centroids.exact,
        targets.panels,
    )
    scratch, k = thread_part(scratches, team.thread), len(centroids)
    table, minima, scales, tally = scratch.scores[0], scratch.scores[1], scratch.scales, scratch.tally
    likely, cutoff = scales[SCALES].view(np.int32), scales[SCALES + 1].view(np.int32)
    limits = Limits(likely, cutoff, scales[SCALES + 2], scales[SCALES + 3], scales[SCALES + 4])
    buckets = (min(k, max(BUCKETS_A_PLACE * top, k // LARGEST_BUCKET)) + PANEL - 1) // PANEL * PANEL
    height = min(len(table), max(1, -(-len(block) // (team.size * HEIGHT))) * HEIGHT)
    for start in parallel_for(team, len(block), height):
        rows = block[start : start + height]
        view = View(norm, quantizer, rows, Quantized(scratch.words, scales), targets.centroids, panels)
        for at in range(len(rows) if _is_coded(quantizer) else 0):
            quantize(
                quantizer,
                rows[at],
                panels.origin,
                view.quantized,
                at,
                block[min(start + at + 2, len(block) - 1)],
            )
        score_tile(view, table, minima, buckets)
        set_limits(view, minima, buckets, top, limits)
        for at in range(len(rows)):
            first = (start + at) * top
            count = list_candidates(table[at], minima[at], buckets, k, cutoff[at], scratch.lists)
            tally[CANDIDATES] += count
            if _is_coded(quantizer) and 3 * count > 4 * top and cutoff[at] != NO_SCORE:
                count = _thin_out(view, at, table[at], limits, count, top, scratch)
            if count == 1:
                labels[first] = scratch.lists[0, 0]
                continue
            _measure(norm, rows[at], centroids, scratch.lists[0], count, scratch.distances)
            write_least(
                scratch.distances,
                scratch.lists[0],
                count,
                distances[first : first + top],
                labels[first : first + top],
            )
        if top == 1:  # most rows had one candidate, and eight rows side by side fill the lanes
            _measure_each(norm, rows, centroids, labels[start:], distances[start:])
        written = distances[start * top : (start + len(rows)) * top]
        tally[FARTHEST] = max(tally[FARTHEST], _finish(written, roots))
    candidates = farthest = 0.0
    for thread in range(0 if team.call else team.size):
        tally = scratches.tally[thread]
        candidates, farthest = candidates + tally[CANDIDATES], max(farthest, tally[FARTHEST])
        tally[CANDIDATES] = tally[FARTHEST] = 0
    return candidates, farthest


@vector_code(types.float64)
def _finish(code: Code, distances: Buffer, roots: Value) -> Value:
    """Take their square roots, if asked. Returns the greatest that there was, or infinity for a NaN."""
    greatest = Variable(code.constant(F64, 0, SIDE))
    for at, live in code.masked_strips(distances.shape[0], SIDE):
        some = distances.load(at, SIDE, live)
        greatest.value = some.min(np.inf).max(greatest.value)
        with code.when(roots):
            distances.store(at, some.call("sqrt"), live)
    return greatest.value.folded(Value.max)


@vector_code(types.boolean)
def _is_coded(code: Code, quantizer: Quantizer) -> Value:
    return code.constant(I1, not isinstance(quantizer, Direct))


@part
def _thin_out(
    view: Any, at: int, scores: Array, limits: Limits, count: int, top: int, scratch: Scratch
) -> int:
    """Keep the candidates that rough distances cannot rule out, and return how many those are.

    The filter's favourites go first: their distances rule out others by score alone.
    """
    row, centroids, rough = view.rows[at], view.centroids.exact, scratch.distances
    candidates, stretch = scratch.lists[0], rough_stretch(row)
    done, cutoff, farthest = 0, limits.likely[at], np.inf
    for _ in range(2):
        stop = done
        for i in range(done, count):
            candidate = candidates[i]
            candidates[i], candidates[stop] = candidates[stop], candidate
            stop += scores[candidate] <= cutoff
        for i in range(done, stop):
            ahead = centroids[candidates[min(i + 1, stop - 1)]]
            rough[i] = rough_distance(view.norm, row, centroids[candidates[i]], ahead)
        if stop > done:
            farthest = _nth_distance(rough, stop, top, scratch.lists[1]) * stretch + UNDERFLOW
        done, cutoff = stop, cutoff_at(view.norm, limits, at, upper_bound(view.norm, farthest))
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
    return nth_least(code, keys, count + LANES - 1 & -LANES, n).view(F32).to(distances.kind)


@vector_code()
def _measure(
    code: Code, norm: Norm, row: Buffer, centroids: Buffer, labels: Buffer, count: Value, out: Buffer
) -> None:
    """The exact distances of one row to some centroids. `out` is padded."""
    with code.loop(0, count, SIDE) as at:
        pairs = [(row, centroids[labels.load((at + i).min(count - 1))]) for i in range(SIDE)]
        out.store(at, side_by_side(norm, pairs, row))


_measure_each = vector_code()(write_distances)
