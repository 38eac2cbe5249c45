"""Choosing rows of a tile: first as a *mark* for each strip of rows, then as a list of picks.

These are separate loops because a load waits for an earlier store whose address is slow to come.
"""

from typing import Any

from numba import types

from chimod_server.devices.cpu.lanes import LANES, REGISTER_LANES, append_lanes
from chimod_server.devices.cpu.vector import I32, I64, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.dense.records import BATCH
from chimod_server.modules.ml_kmeans.kernels.dense.scores import scores_of

AHEAD = 4096  # bytes of rows that it takes to hide the latency of memory
TOGETHER = 4  # marks that are read before any is acted on


def strip_of(row: Value) -> Value:
    return row >> LANES.bit_length() - 1


def mark(marks: Buffer, row: Value, wanted: Value, live: Value | None = None) -> None:
    """A mark has a bit for each row of the strip."""
    marks.store(strip_of(row), (wanted & live if live else wanted).mask_bits().to(I32))


def pad(picks: Buffer, count: Value) -> None:
    """Kernels work on whole batches of picks, where it is harmless to meet the last one again."""
    picks.store(count, picks.load((count - 1).max(0)).spread(BATCH))


def lead_for(rows: Buffer, least: int, most: int) -> Value:
    """How many picks ahead to fetch rows."""
    return (rows.code.index(AHEAD) / (rows.shape[1] * rows.item_bytes)).min(most).max(least)


def some_picks(picks: Buffer, at: Value) -> list[Value]:
    """One for each lane of a register."""
    return [picks.after(at).load(lane) for lane in range(REGISTER_LANES)]


@vector_code(types.int64, separate=True)
def listed(code: Code, marks: Buffer, rows: Value, picks: Buffer) -> Value:
    """List the marked ones of so many rows, and return how many there are."""
    count, strips = Variable(code.index(0)), strip_of(rows + LANES - 1)
    with code.loop(0, strips, TOGETHER) as first:
        some = [(first + i < strips).where(marks.load(first + i).to(I64), 0) for i in range(TOGETHER)]
        for i, bits in enumerate(some):
            count.value = append_lanes(picks, count.value, bits, (first + i) * LANES, code.index(1))
    pad(picks, count.value)
    return count.value


@vector_code(separate=True)
def sort_by_home(code: Code, view: Any, count: Value, groups: Value, tile: Any) -> None:
    """Deal the chosen rows out to the lists of `tile.homes`. The last list takes those that have no home."""
    sizes, scored = tile.home_sizes, scores_of(view).rows
    with code.loop(0, groups + 1) as group:
        sizes.store(group, code.constant(I32, 0))
    with code.loop(0, count, REGISTER_LANES) as at:
        rows, places = some_picks(tile.chosen, at), []
        homes = [code.index(tile.home.load(row)) for row in rows]
        homes = [((at + i < count) & ~(home < 0)).where(home, groups) for i, home in enumerate(homes)]
        for home in homes:
            places.append(sizes.load(home))
            sizes.store(home, places[-1] + 1)
        for row, home, place in zip(rows, homes, places, strict=True):
            tile.homes[home].store(place, row)
            scored[row].prefetch(code.index(0))
    with code.loop(0, groups) as group:
        pad(tile.homes[group], code.index(sizes.load(group)))
