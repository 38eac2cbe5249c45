"""Following the centroids with a tile's bounds, and marking the rows that those no longer settle.

`bounds` begin at the tile's first row. Whatever they say, a centroid that has not moved cannot win a row from
another that has not moved.
"""

import math
from collections.abc import Iterator
from typing import Any

from chimod_server.devices.cpu.lanes import LANES, looked_up
from chimod_server.devices.cpu.vector import F32, I32, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.dense.picks import mark, strip_of
from chimod_server.modules.ml_kmeans.kernels.dense.records import INFINITE, MOVERS, NO_HOME, RESIDUAL, SHOWN
from chimod_server.modules.ml_kmeans.kernels.error import DOWN, UP

AHEAD = 8 * LANES  # rows whose bounds are on their way from memory


def group_of(slot: Value, centroids: Any) -> Value:
    width: Value = centroids.width
    return slot >> (width - 1).call("ctpop").to(I32)


def _one_or_more(code: Code, groups: Value) -> Iterator[Value]:
    """The number of groups. One group gets a copy of the code, from which LLVM drops the loops over them."""
    with code.either(groups < 2) as (one, more):
        with one:
            yield code.index(1)
        with more:
            yield groups


def _lowered(lower: Value, drift: Value) -> Value:
    return (lower - drift) * DOWN


@vector_code(separate=True)
def mark_active(code: Code, bounds: Any, count: Value, centroids: Any, tile: Any) -> None:
    """Raise the upper bounds, and mark the rows that some group might win.

    A single group's lower bounds are lowered here too. With more, `mark_rivals` does that.
    """
    for groups in _one_or_more(code, bounds.lower.shape[0]):
        for row, live in code.masked_strips(count, LANES):
            slot = bounds.slot.load(row, LANES, live)
            drift = looked_up(centroids.drift, slot)
            upper, still = (bounds.upper.load(row, LANES, live) + drift) * UP, drift.equals(0)
            floor = still.where(upper.like(math.inf), -math.inf)  # of the groups that have not moved
            least = Variable(code.constant(F32, math.inf, LANES))
            with code.loop(0, groups) as group:
                lowers, moved = bounds.lower[group], centroids.group_drift.load(group)
                lower = _lowered(lowers.load(row, LANES, live), moved)
                unless_moved = ((~moved.equals(0)).to(I32) << 31 | INFINITE).view(F32)
                least.value = least.value.min(lower.max(floor.min(unless_moved)))
                lowers.prefetch(row + AHEAD)
                with code.when(groups.equals(1)):
                    lowers.store(row, lower, live)
            active = least.value <= upper
            mark(tile.active, row, active, live)
            bounds.upper.store(row, upper, live)
            tile.winner.store(row, slot)
            with code.when(~groups.equals(1)):
                tile.home.store(row, (active & ~still).where(group_of(slot, centroids), NO_HOME))
                tile.near.store(row, code.constant(F32, 0, LANES))
            bounds.slot.prefetch(row + AHEAD)
            bounds.upper.prefetch(row + AHEAD)


@vector_code(separate=True)
def mark_rivals(
    code: Code, bounds: Any, count: Value, centroids: Any, group: Value, fresh: Value, tile: Any
) -> None:
    """Mark the rows that any centroid of the group might win, and those that only one that has moved might.

    The other rows' bounds are lowered, but for those whose home this is: they are new already.
    """
    lowers, moved = bounds.lower[group], centroids.group_drift.load(group)
    drift, movers = (~fresh).where(moved, 0), centroids.sizes[MOVERS].load(group)
    all_moved = movers.equals(centroids.sizes[SHOWN].load(group)) & ~moved.equals(0)
    with code.either(all_moved) as branches:
        for branch, whole in zip(branches, (True, False), strict=True):
            with branch:
                for row, live in code.masked_strips(count, LANES):
                    lower, upper = (each.load(row, LANES, live) for each in (lowers, bounds.upper))
                    home, lowered = tile.home.load(row, LANES), _lowered(lower, drift)
                    at_home, reached = home.equals(group.to(I32)), lowered <= upper
                    # A plain choice between the two would become a masked store, which is slow.
                    lowers.store(row, lowered.max((at_home | reached).where(lower, -math.inf)), live)
                    rival = by_any = reached & ~at_home
                    if not whole:
                        by_any = rival & (lower <= upper) & ~home.equals(NO_HOME)
                        mark(tile.rivals[MOVERS], row, rival & ~by_any, live)
                    mark(tile.rivals[SHOWN], row, by_any, live)


@vector_code(separate=True)
def mark_unquantized(code: Code, quantized: Any, count: Value, stale: Value, tile: Any) -> None:
    """Mark the active rows that are not yet quantized. If the quantized rows are `stale`, none is."""
    for row, live in code.masked_strips(count, LANES):
        lacking = quantized.scales[RESIDUAL].load(row, LANES, live).equals(0) | stale
        tile.marked.store(strip_of(row), lacking.mask_bits().to(I32) & tile.active.load(strip_of(row)))


@vector_code(separate=True)
def mark_movers(code: Code, slots: Buffer, count: Value, fresh: Value, tile: Any) -> None:
    """Mark the rows whose winner is not their slot, or all if they are `fresh`."""
    for row, live in code.masked_strips(count, LANES):
        moved = ~tile.winner.load(row, LANES).equals(slots.load(row, LANES, live))
        mark(tile.marked, row, moved | fresh, live)
