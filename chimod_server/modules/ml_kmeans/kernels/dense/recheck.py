"""Deciding the rows that the filter left in doubt, among their candidates only.

Candidates are ranked roughly, in the rows' own type. Only near-ties need the contract's float64.
"""

from functools import reduce
from typing import Any

from numba import types

from chimod_server.devices.cpu.lanes import LANES, in_lanes
from chimod_server.devices.cpu.vector import F32, F64, I32, I64, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.dense.bounds import group_of
from chimod_server.modules.ml_kmeans.kernels.dense.errors import Error, Errors
from chimod_server.modules.ml_kmeans.kernels.dense.picks import strip_of
from chimod_server.modules.ml_kmeans.kernels.dense.records import PANEL
from chimod_server.modules.ml_kmeans.kernels.dense.scores import scores_of
from chimod_server.modules.ml_kmeans.kernels.error import CEILING, DOWN, FLOOR, ROUNDOFF, UP
from chimod_server.numerics.distances import exact_distance
from chimod_server.numerics.norms import Norm

CHAINS = 4  # independent totals, to hide the latency of an addition
COLUMNS = 32  # of a rough distance at a time
UNDERFLOW = FLOOR * FLOOR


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


@vector_code(types.int64, separate=True)
def mark_doubtful(code: Code, uppers: Buffer, rows: Value, doubts: Value, tile: Any) -> Value:
    """Drop the doubts that later scores have ended, and mark the others' rows. Returns how many are left."""
    fields = tile.doubt_rows, tile.doubt_slots, tile.doubt_bounds
    left = Variable(code.index(0))
    with code.loop(0, rows, LANES) as row:
        tile.marked.store(strip_of(row), code.constant(I32, 0))
    with code.loop(0, doubts) as doubt:
        row, _, bound = values = [items.load(doubt) for items in fields]
        for items, value in zip(fields, values, strict=True):
            items.store(left.value, value)
        open_: Value = bound <= uppers.load(row)
        tile.marked.store(strip_of(row), tile.marked.load(strip_of(row)) | open_.to(I32) << (row & LANES - 1))
        left.value += open_.to(I64)
    return left.value


@vector_code(types.int64, separate=True)
def recheck(code: Code, view: Any, bounds: Any, count: Value, doubts: Value, tile: Any) -> Value:
    """Make the chosen rows' winners certain. Returns the steps taken."""
    centroids, errors, steps = view.centroids, Errors(view), Variable(count)
    with code.loop(0, count) as i:
        row = tile.chosen.load(i)
        distance = _rough_range(view, row, tile.winner.load(row), view.rows[tile.chosen.load(i + 2)])
        _note_distance(view, bounds, tile, row, *distance)

    with code.loop(0, doubts) as doubt:
        row, what = tile.doubt_rows.load(doubt), code.index(tile.doubt_slots.load(doubt))
        upper, alone = bounds.upper.load(row), ~(what < 0)
        with code.when(tile.doubt_bounds.load(doubt) <= upper):
            first = alone.where(what, ~what * centroids.width)
            stop = alone.where(first + 1, (first + centroids.width).min(centroids.exact.shape[0]))
            with code.loop(first, stop, PANEL) as start:
                candidates = Variable(code.index(1))
                with code.when(~alone):
                    cutoff = errors.of_rows([row], upper).cutoff(upper).view(I32).spread(1).lane(0)
                    candidates.value = _within(code, view, row, start, cutoff)
                    steps.value += 1
                with code.set_bits(candidates.value) as place:
                    slot = (start + place).to(I32)
                    with code.when(
                        centroids.hidden.load(slot).equals(0) & ~slot.equals(tile.winner.load(row))
                    ):
                        _challenge(view, bounds, tile, row, slot)
                        steps.value += 1
    return steps.value


def _centroid(view: Any, slot: Value) -> Buffer:
    centroid: Buffer = view.centroids.exact[view.centroids.ids.load(slot)]
    return centroid


def _rough_range(view: Any, row: Value, slot: Value, ahead: Buffer) -> tuple[Value, Value]:
    """Where the contract's distance lies."""
    code, values = ahead.code, view.rows[row]
    rough = rough_distance.emit(code, view.norm, values, _centroid(view, slot), ahead)
    stretch = rough_stretch.emit(code, values)
    return rough.min(CEILING) / stretch - UNDERFLOW, rough * stretch + UNDERFLOW


def _note_distance(view: Any, bounds: Any, tile: Any, row: Value, low: Value, high: Value) -> None:
    """Of a row's winner."""
    tile.ranges[row].store(0, in_lanes([low, high]))
    bounds.upper.store(row, upper_bound.emit(tile.near.code, view.norm, high))
    tile.near.store(row, (view.norm.root(low.max(0).min(CEILING)) * DOWN - FLOOR).to(F32))


def _challenge(view: Any, bounds: Any, tile: Any, row: Value, slot: Value) -> None:
    """Make `slot` the row's winner if it is nearer."""
    code, ids, winner = tile.near.code, view.centroids.ids, tile.winner.load(row)
    low, high = map(Variable, _rough_range(view, row, slot, view.rows[row]))
    least, most = (tile.ranges[row].load(end) for end in (0, 1))
    wins = Variable(high.value < least)
    with code.when(~wins.value & (low.value <= most)):
        known = Variable(least)
        with code.when(least < most):
            known.value = exact_distance.emit(code, view.norm, view.rows[row], _centroid(view, winner))
            tile.ranges[row].store(0, known.value.spread(2))
        low.value = high.value = exact_distance.emit(code, view.norm, view.rows[row], _centroid(view, slot))
        wins.value = (low.value < known.value) | low.value.equals(known.value) & (
            ids.load(slot) < ids.load(winner)
        )
    with code.when(wins.value):
        lowers = bounds.lower[group_of(winner, view.centroids)]
        lowers.store(row, lowers.load(row).min(tile.near.load(row)))
        tile.winner.store(row, slot)
        _note_distance(view, bounds, tile, row, low.value, high.value)
