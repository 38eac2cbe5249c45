"""The bookkeeping around a scan, a strip of rows at a time. `bounds` begin at the tile's first row."""

from collections.abc import Iterator
from typing import Any

from chimod_server.devices.cpu.lanes import looked_up
from chimod_server.devices.cpu.memory import LINE
from chimod_server.devices.cpu.vector import F32, I32, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.dense.errors import Errors
from chimod_server.modules.ml_kmeans.kernels.dense.picks import also_mark, is_marked, mark, strip_scores
from chimod_server.modules.ml_kmeans.kernels.dense.records import RESIDUAL, STRIP, UNSCANNED
from chimod_server.modules.ml_kmeans.kernels.dense.scores import scores_of
from chimod_server.modules.ml_kmeans.kernels.error import DOWN, UP

CROWDED = 32  # bytes in a row, up to which so many share a cache line that all are worth fetching


def _one_or_more(code: Code, groups: Value) -> Iterator[Value]:
    """The number of groups. One group gets a copy of the code, from which LLVM drops the loops over them."""
    with code.either(groups < 2) as (one, more):
        with one:
            yield code.index(1)
        with more:
            yield groups


@vector_code(separate=True)
def forget(code: Code, bounds: Any, count: Value) -> None:
    """Bounds that hold for any centroids."""
    for row, live in code.padded_strips(count, STRIP):
        bounds.slot.store(row, code.constant(I32, 0, STRIP), live)
        bounds.upper.store(row, code.constant(F32, 0, STRIP), live)
        with code.loop(0, bounds.lower.shape[0]) as group:
            bounds.lower[group].store(row, code.constant(F32, 0, STRIP), live)


@vector_code(separate=True)
def raise_uppers(code: Code, bounds: Any, count: Value, drifts: Buffer, share: Value, tile: Any) -> None:
    """Allow for the moves of the rows' own centroids. Mark those whose bound grows by over this share."""
    for row, live in code.padded_strips(count, STRIP):
        upper = bounds.upper.load(row, STRIP, live)
        drift = looked_up(drifts, bounds.slot.load(row, STRIP, live))
        tile.upper.store(row, (upper + drift) * UP)
        tile.home.store(row, (~drift.equals(0)).to(I32))  # for `pick`
        mark(tile.marked, row, live & (upper * share.to(F32) < drift))


def _lowered(bounds: Any, group_drift: Buffer, group: Value, row: Value, live: Value) -> Value:
    lower: Value = bounds.lower[group].load(row, STRIP, live)
    return lower.call("fmuladd", DOWN, group_drift.load(group) * -1)


@vector_code(separate=True)
def pick(code: Code, bounds: Any, count: Value, group_drift: Buffer, width: Value, tile: Any) -> None:
    """For each group, mark the active rows that it might win or that it holds now.

    Whatever the bounds say, a group that has not moved cannot win a row from a centroid that has not moved.
    """
    place_bits = (width - 1).call("ctpop").to(I32)

    def is_rival(group: Value, row: Value, live: Value, upper: Value, still: Value) -> Value:
        could_win = _lowered(bounds, group_drift, group, row, live) <= upper
        return could_win & ~(still & group_drift.load(group).equals(0))

    for groups in _one_or_more(code, bounds.lower.shape[0]):
        for row, live in code.padded_strips(count, STRIP):
            upper, still = tile.upper.load(row, STRIP), tile.home.load(row, STRIP).equals(0)
            active = Variable(code.index(0))
            with code.loop(0, groups) as group:
                active.value |= mark(tile.marks[group], row, live & is_rival(group, row, live, upper, still))
            home = is_marked(active.value).where(bounds.slot.load(row, STRIP, live) >> place_bits, -1)
            tile.home.store(row, home)
            with code.when(~groups.equals(1)), code.loop(0, groups) as group:
                also_mark(tile.marks[group], row, home.equals(group.to(I32)))


@vector_code(separate=True)
def mark_active(code: Code, count: Value, tile: Any) -> None:
    """Mark the rows that `pick` has marked for some group."""
    for row, live in code.padded_strips(count, STRIP):
        mark(tile.marked, row, live & ~(tile.home.load(row, STRIP) < 0))


@vector_code(separate=True)
def mark_unquantized(code: Code, quantized: Any, count: Value, stale: Value, tile: Any) -> None:
    """Mark the active rows that are not yet quantized. If the quantized rows are `stale`, none is."""
    for row, live in code.padded_strips(count, STRIP):
        lacking = quantized.scales[RESIDUAL].load(row, STRIP, live).equals(0) | stale
        mark(tile.marked, row, lacking & ~(tile.home.load(row, STRIP) < 0))


@vector_code(separate=True)
def conclude(code: Code, view: Any, bounds: Any, tile: Any) -> None:
    """Turn scores into winners and bounds. Mark the rows that have no clear winner."""
    count, errors = view.rows.shape[0], Errors(view)
    for groups in _one_or_more(code, bounds.lower.shape[0]):
        for row, live in code.padded_strips(count, STRIP):
            _conclude_strip(view, errors, bounds, groups, tile, row, live)
            _fetch_for_next_tile(scores_of(view).rows, bounds, count + row)


def _conclude_strip(
    view: Any, errors: Errors, bounds: Any, groups: Value, tile: Any, row: Value, live: Value
) -> None:
    code, centroids = view.rows.code, view.centroids
    width: Value = centroids.width.to(I32)

    def unpacked(score: Value) -> Value:
        return (score & width * -1).view(F32)

    # The least score and its group, the next least in that group, and the least in any other.
    best, home, beside, runner_up = (Variable(code.constant(I32, UNSCANNED, STRIP)) for _ in range(4))
    with code.loop(0, groups) as group:
        one, two = (strip_scores(each, tile, group, row) for each in (tile.firsts, tile.seconds))
        better = (one < best.value) | groups.equals(1)
        home.value = better.where(group.to(I32), home.value)
        beside.value = better.where(two, beside.value)
        runner_up.value = runner_up.value.min(one.max(best.value))
        best.value = best.value.min(one)
    scanned, error = best.value < UNSCANNED, errors.of_strip(row, live, unpacked(best.value))
    upper = error.above(unpacked(best.value))
    cutoff = error.cutoff(upper).view(I32) | width - 1
    ambiguous = scanned & (runner_up.value.min(beside.value) <= cutoff)

    sure_home = (~ambiguous).where(home.value, -1)
    with code.loop(0, groups) as group:
        one = strip_scores(tile.firsts, tile, group, row)
        lower = error.below(unpacked(sure_home.equals(group.to(I32)).where(beside.value, one)))
        lower = (one < UNSCANNED).where(lower, _lowered(bounds, centroids.group_drift, group, row, live))
        bounds.lower[group].store(row, lower, live)
        bounds.lower[group].prefetch(view.rows.shape[0] + row)  # for the next tile
    bounds.upper.store(row, scanned.where(upper, tile.upper.load(row, STRIP)), live)
    winner = home.value * width + (best.value & width - 1)
    tile.winner.store(row, scanned.where(winner, bounds.slot.load(row, STRIP, live)))
    mark(tile.marked, row, ambiguous)
    error.store(tile, row, STRIP)
    tile.cutoff.store(row, cutoff)


def _fetch_for_next_tile(rows: Buffer, bounds: Any, row: Value) -> None:
    code = rows.code
    with code.when(rows.strides[0] <= CROWDED), code.loop(0, rows.strides[0] * STRIP, LINE) as byte:
        rows[row].bytes_on(byte).prefetch(code.index(0))
    bounds.upper.prefetch(row)
    bounds.slot.prefetch(row)


@vector_code(separate=True)
def mark_movers(code: Code, slots: Buffer, count: Value, fresh: Value, tile: Any) -> None:
    """Mark the rows whose winner is not their slot, or all if they are `fresh`."""
    for row, live in code.padded_strips(count, STRIP):
        mark(
            tile.marked,
            row,
            live & (~tile.winner.load(row, STRIP).equals(slots.load(row, STRIP, live)) | fresh),
        )
