"""From a tile of rows to each one's candidates: the centroids that the filter cannot rule out.

A row's scores are dealt out among *buckets* by their slot's number. If the least scores of n buckets are
within some limit, then so are n scores; so a limit for the n nearest is found among the buckets alone.
"""

from typing import Any

from numba import types

from chimod_server.devices.cpu.lanes import LANES, append_lanes
from chimod_server.devices.cpu.vector import (
    F32,
    I32,
    REGISTERS,
    VECTOR_BYTES,
    Code,
    Value,
    Variable,
    vector_code,
)
from chimod_server.modules.ml_kmeans.kernels.dense.errors import Errors
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import Direct
from chimod_server.modules.ml_kmeans.kernels.dense.recheck import lowest_bit
from chimod_server.modules.ml_kmeans.kernels.dense.records import NORM, PANEL
from chimod_server.modules.ml_kmeans.kernels.dense.scores import Differences, Products, Scores, scores_of
from chimod_server.modules.ml_kmeans.kernels.error import CEILING
from chimod_server.modules.ml_kmeans.kernels.ranking.order import NO_SCORE, nth_least
from chimod_server.modules.ml_kmeans.kernels.ranking.records import HEIGHT

MOST_PANELS = 4  # that one row alone is scored against together
LONGEST_SQUARED = 2.0**117  # of a row whose quantized form and scores cannot overflow


def totals_in_registers(item_bytes: int) -> int:
    """How many vectors of totals, with a lane for each slot of a panel, fill half of the registers."""
    return REGISTERS * VECTOR_BYTES // 2 // (PANEL * item_bytes)


@vector_code()
def score_tile(code: Code, view: Any, scratch: Any, buckets: Value) -> None:
    """Fill in the scores, and the minima of so many buckets. The last row may be scored again, to fill up."""
    scores, count, table, minima = scores_of(view), view.rows.shape[0], scratch.table, scratch.minima
    panels, bucket = scores.panels.shape[0], Variable(code.index(0))
    code.assume(~(scores.panels.shape[1] < 1))
    with code.loop(0, count) as row, code.loop(0, buckets, LANES) as place:
        minima[row].store(place, code.constant(I32, NO_SCORE, LANES))

    def sweep(first: Value, width: int, height: int) -> None:
        """Every row against `width` panels."""
        places = []
        for panel in range(width):
            places.append(((first + panel) * PANEL, bucket.value))
            bucket.value = (bucket.value + PANEL < buckets).where(bucket.value + PANEL, 0)

        def score_rows(at: Value, together: int) -> None:
            rows = [(at + i).min(count - 1) for i in range(together)]
            for row, found in zip(rows, _scored(code, scores, rows, first, width), strict=True):
                for (slot, place), score in zip(places, found, strict=True):
                    table[row].store(slot, score)
                    minima[row].store(place, score.min(minima[row].load(place, PANEL)))

        # A server's batches have few rows, so it pays to give the last of them a step of half the height.
        half = height // 2 if isinstance(scores, Products) else 0
        whole = (count + (height - half - 1)) & -height
        with code.loop(0, whole, height) as at:
            score_rows(at, height)
        if half:
            with code.when(whole < count):
                score_rows(whole, half)

    def cover(width: int, height: int) -> None:
        whole = panels & -width
        with code.loop(0, whole, width) as first:
            sweep(first, width, height)
        if width > 1:
            with code.loop(whole, panels) as first:
                sweep(first, 1, height)

    room = totals_in_registers(scores.rows.item_bytes)
    height = min(HEIGHT, room)
    with code.either(count < max(2, height // 2)) as (few, many):
        with few:
            cover(min(room, MOST_PANELS), 1)
        with many:
            cover(room // height, height)


def _scored(code: Code, scores: Scores, picks: list[Value], first: Value, count: int) -> list[list[Value]]:
    """For each of some rows, its scores against each of `count` panels."""
    rows, panels = [scores.rows[pick] for pick in picks], [scores.panels[first + i] for i in range(count)]
    slots = [scores.of_slots((first + i) * PANEL, PANEL) for i in range(count)]
    totals = [[Variable(scores.start(each)) for each in slots] for _ in rows]
    step = scores.step if isinstance(scores, Products) else 1
    with code.loop(0, scores.panels.shape[1], step) as column:
        if isinstance(scores, Differences):  # quantizing fetches the rows for the other filters
            scores.rows[picks[-1] + 1].prefetch(column * len(rows))
        values = [[panel.load((column + i) * PANEL, PANEL) for i in range(step)] for panel in panels]
        for row, row_totals in zip(rows, totals, strict=True):
            words = [row.load(column + i + scores.header) for i in range(step)]
            for of_panel, total in zip(values, row_totals, strict=True):
                if isinstance(scores, Products):
                    total.value = scores.add_all(total.value, list(zip(words, of_panel, strict=True)))
                else:
                    total.value = scores.add(total.value, *of_panel, *words)
    # A score just below zero is no further from the truth for losing its sign.
    return [
        [
            scores.score(total.value, scores.of_rows(row.load), each).view(I32) & NO_SCORE
            for total, each in zip(row_totals, slots, strict=True)
        ]
        for row, row_totals in zip(rows, totals, strict=True)
    ]


@vector_code()
def set_limits(code: Code, view: Any, scratch: Any, buckets: Value, top: Value) -> None:
    """A row whose scores say nothing, being too large or not numbers, gets a cutoff that lets all through."""
    count, errors = view.rows.shape[0], Errors(view)
    with code.loop(0, count) as row:
        scratch.likely.store(row, nth_least(code, scratch.minima[row], buckets, top))
    for row, live in code.padded_strips(count, LANES):
        likely = scratch.likely.load(row, LANES, live).view(F32)
        error = errors.of_strip(row, live, likely)
        cutoff = error.cutoff(error.above(likely))
        sound = cutoff < CEILING
        if not isinstance(view.quantizer, Direct):
            sound &= view.quantized.scales[NORM].load(row, LANES, live) < LONGEST_SQUARED
        scratch.cutoff.store(row, sound.where(cutoff.view(I32), NO_SCORE))
        error.store(scratch, row)


@vector_code(types.int64)
def list_candidates(code: Code, scratch: Any, row: Value, buckets: Value, slots: Value) -> Value:
    """List the slots whose scores are within a row's cutoff, and return how many there are.

    No branch depends on a single score, as the processor would often guess it wrong.
    """
    scores, minima, cutoff = scratch.table[row], scratch.minima[row], scratch.cutoff.load(row)
    candidates, hits, count = scratch.candidates, scratch.keys, Variable(code.index(0))
    depth = (slots - 1).to(I32) / buckets.to(I32) + 1  # scores in a bucket

    def hits_from(bucket: Value | int) -> Value:
        within: Value = minima.load(bucket, LANES) <= cutoff
        return within.mask_bits()

    def search(bucket: Value) -> None:
        with code.loop(0, depth) as place:
            slot = place * buckets + bucket
            candidates.store(count.value, slot.to(I32))
            count.value += code.index((scores.load(slot.min(slots - 1)) <= cutoff) & (slot < slots))

    with code.either(buckets.equals(LANES)) as (few, many):
        with few:  # nearly always one hit, which is not worth a list
            bits = Variable(hits_from(0))
            with code.loop(0, bits.value.call("ctpop")):
                search(lowest_bit.emit(code, bits.value))
                bits.value &= bits.value - 1
        with many:
            found = Variable(code.index(0))
            with code.loop(0, buckets, LANES) as first:
                found.value = append_lanes(hits, found.value, hits_from(first), first, code.index(1))
            with code.loop(0, found.value) as hit:
                search(code.index(hits.load(hit)))
    return count.value
