"""From a scan's scores to each row's winner, its bounds, and the doubts that are left.

A group's lower bound leaves out the row's winner, and takes it in again when it is beaten. A row's home is
scanned first, since that gives it the upper bound with which most other groups can be skipped.
"""

from typing import Any

from numba import types

from chimod_server.devices.cpu.lanes import REGISTER_LANES, append_lanes, gathered, scatter
from chimod_server.devices.cpu.vector import F32, I32, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.dense.bounds import group_of
from chimod_server.modules.ml_kmeans.kernels.dense.errors import Errors
from chimod_server.modules.ml_kmeans.kernels.dense.picks import pad, some_picks
from chimod_server.modules.ml_kmeans.kernels.dense.records import MOVERS


class _Group:
    """Reads packed scores, and notes doubts."""

    def __init__(self, view: Any, group: Value, tile: Any, doubts: Value) -> None:
        self._width: Value = view.centroids.width.to(I32)
        self._tile, self._number, self.doubts = tile, group.to(I32), Variable(doubts)

    def score(self, packed: Value) -> Value:
        return (packed & self._width * -1).view(F32)

    def slot(self, packed: Value) -> Value:
        return self._number * self._width + (packed & self._width - 1)

    def doubt(self, open_: Value, rows: Value, bound: Value, slot: Value | None = None) -> None:
        """Note, for the `open_` lanes, a slot or else the rest of this group."""
        tile, what = self._tile, slot or ~self._number.spread(rows.lanes)
        with tile.chosen.code.set_bits(open_.mask_bits()) as lane:
            for items, value in (tile.doubt_rows, rows), (tile.doubt_slots, what), (tile.doubt_bounds, bound):
                items.store(self.doubts.value, value.lane(lane))
            self.doubts.value += 1


@vector_code(types.int64, separate=True)
def take_home(
    code: Code, view: Any, bounds: Any, number: Value, picks: Buffer, count: Value, doubts: Value, tile: Any
) -> Value:
    """The group's best becomes each row's winner. Returns how many doubts there are now."""
    group, errors = _Group(view, number, tile, doubts), Errors(view, tile.expansion_error)
    for at, live in code.padded_strips(count, REGISTER_LANES):
        rows, first = some_picks(picks, at), tile.firsts.load(at, REGISTER_LANES)
        error = errors.of_rows(rows, view.norm.root(group.score(first)))
        upper = error.above(group.score(first))
        others = error.below(group.score(tile.seconds.load(at, REGISTER_LANES)))
        picked = picks.load(at, REGISTER_LANES)
        scatter(tile.winner, rows, group.slot(first))
        scatter(bounds.upper, rows, upper)
        scatter(bounds.lower[number], rows, others)
        with code.when(~bounds.lower.shape[0].equals(1)):
            scatter(tile.near, rows, error.below(group.score(first)))
        group.doubt(live & (others <= upper), picked, others)
    return group.doubts.value


@vector_code(types.int64, separate=True)
def take_rivals(
    code: Code, view: Any, bounds: Any, number: Value, which: Value, count: Value, doubts: Value, tile: Any
) -> Value:
    """For the chosen rows, and a group that is not their home. Returns how many doubts there are now."""
    group, errors, lowers = (
        _Group(view, number, tile, doubts),
        Errors(view, tile.expansion_error),
        bounds.lower[number],
    )

    # Most rows only gain a new lower bound.
    with code.loop(0, count, REGISTER_LANES) as at:
        rows = some_picks(tile.chosen, at)
        error = errors.of_rows(rows, upper := gathered(bounds.upper, rows))
        lower = Variable(near := error.below(group.score(tile.firsts.load(at, REGISTER_LANES))))
        with code.when(which.equals(MOVERS)):
            lower.value = near.min(gathered(lowers, rows))
        scatter(lowers, rows, lower.value)
        tile.marked.store(at / REGISTER_LANES, (near <= upper).mask_bits().to(I32))

    challenged = Variable(code.index(0))
    with code.loop(0, count, REGISTER_LANES) as at:
        live = (code.index(1) << (count - at).min(REGISTER_LANES)) - 1
        bits = code.index(tile.marked.load(at / REGISTER_LANES)) & live
        challenged.value = append_lanes(
            tile.challenged, challenged.value, bits, at, code.index(1), REGISTER_LANES
        )
    pad(tile.challenged, challenged.value)

    for at, live in code.padded_strips(challenged.value, REGISTER_LANES):
        places = some_picks(tile.challenged, at)
        rows, first = [tile.chosen.load(place) for place in places], gathered(tile.firsts, places)
        error = errors.of_rows(rows, upper := gathered(bounds.upper, rows))
        others = error.below(group.score(gathered(tile.seconds, places)))
        holder = gathered(tile.winner, rows), gathered(tile.near, rows)
        challenger, far = (
            (group.slot(first), error.below(group.score(first))),
            error.above(group.score(first)),
        )
        wins, upper = far < upper, far.min(upper)
        loser, loser_near = (wins.where(*pair) for pair in zip(holder, challenger, strict=True))
        homes, picked = group_of(loser, view.centroids), gathered(tile.chosen, places)
        for items, new, old in zip((tile.winner, tile.near), challenger, holder, strict=True):
            scatter(items, rows, wins.where(new, old))
        scatter(bounds.upper, rows, upper)
        with code.when(~which.equals(MOVERS)):
            scatter(lowers, rows, others)
        stride = bounds.lower.strides[0] / lowers.item_bytes
        cells = [code.index(homes.lane(i)) * stride + code.index(row) for i, row in enumerate(rows)]
        scatter(bounds.lower, cells, loser_near.min(gathered(bounds.lower, cells)))
        group.doubt(live & (loser_near <= upper), picked, loser_near, loser)
        group.doubt(live & (others <= upper), picked, others)
    return group.doubts.value
