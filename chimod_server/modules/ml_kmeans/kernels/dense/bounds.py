"""The bookkeeping around a scan, a *strip* of 16 rows at a time. `bounds` begin at the tile's first row."""

import math
from typing import Any

from numba import types

from chimod_server.devices.cpu.lanes import LANES, looked_up
from chimod_server.devices.cpu.vector import F32, I32, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.dense.errors import Errors
from chimod_server.modules.ml_kmeans.kernels.dense.picks import chosen, mark, strip_scores
from chimod_server.modules.ml_kmeans.kernels.dense.records import RESIDUAL, UNSCANNED
from chimod_server.modules.ml_kmeans.kernels.dense.scores import scores_of
from chimod_server.modules.ml_kmeans.kernels.error import DOWN, UP

CROWDED = 32  # bytes in a row, up to which so many share a cache line that all are worth fetching


@vector_code(separate=True)
def forget(code: Code, bounds: Any, count: Value) -> None:
    """Bounds that hold for any centroids."""
    for row, live in code.padded_strips(count, LANES):
        bounds.slot.store(row, code.constant(I32, 0, LANES), live)
        bounds.upper.store(row, code.constant(F32, 0, LANES), live)
        with code.loop(0, bounds.lower.shape[0]) as group:
            bounds.lower[group].store(row, code.constant(F32, 0, LANES), live)


@vector_code(types.int64, separate=True)
def raise_uppers(code: Code, bounds: Any, count: Value, drifts: Buffer, share: Value, tile: Any) -> Value:
    """Allow for the moves of the rows' own centroids. Choose those whose bound grows by over this share."""
    for row, live in code.padded_strips(count, LANES):
        upper = bounds.upper.load(row, LANES, live)
        drift = looked_up(drifts, bounds.slot.load(row, LANES, live))
        tile.upper.store(row, (upper + drift) * UP)
        mark(tile.marked, row, live & (upper * share.to(F32) < drift))
    return chosen(tile, count)


def _lowered(bounds: Any, group_drift: Buffer, group: Value, row: Value, live: Value) -> Value:
    lower: Value = bounds.lower[group].load(row, LANES, live)
    return lower.call("fmuladd", DOWN, group_drift.load(group) * -1)


@vector_code(separate=True)
def pick(code: Code, bounds: Any, count: Value, group_drift: Buffer, width: Value, tile: Any) -> None:
    """For each group, mark the unsettled rows that it might win or that it holds now."""
    groups, place_bits = bounds.lower.shape[0], (width - 1).call("ctpop").to(I32)
    code.assume(~(groups < 1))
    for row, live in code.padded_strips(count, LANES):
        upper, least = tile.upper.load(row, LANES), Variable(code.constant(F32, math.inf, LANES))
        with code.loop(0, groups) as group:
            least.value = least.value.min(_lowered(bounds, group_drift, group, row, live))
        unsettled = live & (least.value <= upper)
        home = unsettled.where(bounds.slot.load(row, LANES, live) >> place_bits, -1)
        tile.home.store(row, home)
        with code.loop(0, groups) as group:
            rival = _lowered(bounds, group_drift, group, row, live) <= upper
            mark(tile.marks[group], row, unsettled & rival | home.equals(group.to(I32)))


@vector_code(types.int64, separate=True)
def uncoded(code: Code, codes: Any, count: Value, stale: Value, tile: Any) -> Value:
    """Choose the unsettled rows that have no code. If the codes are `stale`, none has."""
    for row, live in code.padded_strips(count, LANES):
        lacking = codes.facts[RESIDUAL].load(row, LANES, live).equals(0) | stale
        mark(tile.marked, row, lacking & ~(tile.home.load(row, LANES) < 0))
    return chosen(tile, count)


@vector_code(types.int64, separate=True)
def conclude(code: Code, view: Any, bounds: Any, tile: Any) -> Value:
    """Turn scores into winners and bounds. Choose the rows that have no clear winner."""
    centroids, count, groups = view.centroids, view.rows.shape[0], bounds.lower.shape[0]
    scanned_rows = scores_of(view).rows
    errors = Errors(view)
    width: Value = centroids.width.to(I32)
    code.assume(~(groups < 1))

    def unpacked(score: Value) -> Value:
        return (score & width * -1).view(F32)

    for row, live in code.padded_strips(count, LANES):
        best, beside, runner_up, home = (Variable(code.constant(I32, UNSCANNED, LANES)) for _ in range(4))
        with code.loop(0, groups) as group:
            one, two = (strip_scores(each, tile, group, row) for each in (tile.firsts, tile.seconds))
            better = one < best.value
            home.value, beside.value = (
                better.where(group.to(I32), home.value),
                better.where(two, beside.value),
            )
            runner_up.value = runner_up.value.min(one.max(best.value))
            best.value = best.value.min(one)
        scanned, error = best.value < UNSCANNED, errors.of_strip(row, live, unpacked(best.value))
        upper = error.above(unpacked(best.value))
        cutoff = error.cutoff(upper).view(I32) | width - 1
        doubt = scanned & (runner_up.value.min(beside.value) <= cutoff)
        mark(tile.marked, row, doubt)
        error.store(tile, row)
        tile.cutoff.store(row, cutoff)
        winner = home.value * width + (best.value & width - 1)
        tile.winner.store(row, scanned.where(winner, bounds.slot.load(row, LANES, live)))
        bounds.upper.store(row, scanned.where(upper, tile.upper.load(row, LANES)), live)
        with (
            code.when(scanned_rows.strides[0] <= CROWDED),
            code.loop(0, scanned_rows.strides[0] * LANES, 64) as byte,
        ):
            scanned_rows[count + row].bytes_on(byte).prefetch(code.index(0))
        for state in (bounds.upper, bounds.slot):
            state.prefetch(count + row)  # for the next tile
        sure_home = (~doubt).where(home.value, -1)
        with code.loop(0, groups) as group:
            one = strip_scores(tile.firsts, tile, group, row)
            lower = error.below(unpacked(sure_home.equals(group.to(I32)).where(beside.value, one)))
            lower = (one < UNSCANNED).where(lower, _lowered(bounds, centroids.group_drift, group, row, live))
            bounds.lower[group].store(row, lower, live)
            bounds.lower[group].prefetch(count + row)
    return chosen(tile, count)


@vector_code(types.int64, separate=True)
def movers(code: Code, slots: Buffer, count: Value, fresh: Value, tile: Any) -> Value:
    """Choose the rows whose winner is not their slot, or all if they are `fresh`."""
    for row, live in code.padded_strips(count, LANES):
        mark(
            tile.marked,
            row,
            live & (~tile.winner.load(row, LANES).equals(slots.load(row, LANES, live)) | fresh),
        )
    return chosen(tile, count)
