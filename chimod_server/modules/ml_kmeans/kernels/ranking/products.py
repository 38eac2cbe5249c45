"""The nearest of a few centroids, by products in the rows' own type: no row has to be quantized.

With rows and centroids measured from the centroids' mean, a *score* is |c|^2 - 2 x.c. Beside the
contract's distance less |x|^2, it is off by at most (dims + 4) (|x| + |c|)^2 times a rounding.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.devices.cpu.lanes import folds_of, totals_of
from chimod_server.devices.cpu.memory import aligned
from chimod_server.devices.cpu.references import by_reference, thread_part
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.devices.cpu.vector import (
    F64,
    I32,
    VECTOR_BYTES,
    Buffer,
    Code,
    Value,
    Variable,
    vector_code,
)
from chimod_server.modules.ml_kmeans.kernels.dense.recheck import UNDERFLOW, lowest_bit
from chimod_server.modules.ml_kmeans.kernels.dense.records import PANEL
from chimod_server.modules.ml_kmeans.kernels.ranking.answers import (
    collect_totals,
    finish_tile,
    measure_candidates,
    measure_labelled,
    tile_height,
)
from chimod_server.modules.ml_kmeans.kernels.ranking.records import (
    HEIGHT,
    SURPLUS,
    Forms,
    Method,
    Ranked,
    Scratch,
    scratch_forms,
    slots_for,
)
from chimod_server.modules.ml_kmeans.kernels.ranking.scoring import totals_in_registers
from clio_client.contract.blocks import Array

MOST_SLOTS, MOST_DIMS = 1 << 10, 1 << 13
HIT = 1 << 20  # a row's tally gains this, and the slot, for each candidate; all the slots add up to less
ROUNDING = {4: 2.0**-24, 8: 2.0**-51}  # by the bytes of a type; it covers the contract's own too
FEW_ROWS = 3  # that are quicker one by one than padded to HEIGHT
CHAINS = 4  # independent totals of a lone row, to hide the latency of an addition
TILE_ROWS, TILE_VALUES = 256, 1 << 13


@by_reference
class Panels(NamedTuple):
    values: Array  # (slots / 16, dims + 1, 16): -2 c and then |c|^2, which is infinite for padding
    origin: Array  # (dims,)
    longest: Array  # () float64: the greatest |c|


def _panels_of(ranked: Ranked) -> Panels:
    dims, kind = ranked.exact.shape[1], ranked.exact.dtype
    values = aligned((slots_for(len(ranked.firsts)) // PANEL, dims + 1, PANEL), kind)
    origin = np.zeros(dims, kind)
    return Panels(values, origin, np.array(_write_panels(ranked.exact, ranked.firsts, origin, values)))


@kernel
def _write_panels(exact: Array, firsts: Array, origin: Array, values: Array) -> float:
    dims, longest, share = len(origin), 0.0, 1 / len(firsts)
    for index in firsts:
        for column in range(dims):
            origin[column] += exact[index, column] * share
    for slot in range(len(values) * PANEL):
        panel, lane, square = values[slot // PANEL], slot % PANEL, math.inf
        if slot < len(firsts):
            centroid, square = exact[firsts[slot]], 0.0
            for column in range(dims):
                gap = centroid[column] - origin[column]
                panel[column, lane] = -2.0 * gap
                square += 1.0 * gap * gap
            longest = max(longest, square)
        panel[dims, lane] = square
    return math.sqrt(longest)


def _forms(k: int, slots: int, dims: int, kind: Any) -> Forms:
    # An odd number of cache lines, or the rows would crowd one set.
    return scratch_forms(k, rows=((HEIGHT, slots_for(dims) | PANEL), kind), table=((HEIGHT + 1, slots), kind))


@kernel
def _label_block(
    team: Team, ranked: Ranked, scratches: Scratch, block: Array, labels: Array, distances: Array
) -> tuple[float, float]:
    scratch = thread_part(scratches, team.thread)
    most = min(TILE_ROWS, (TILE_VALUES // (block.shape[1] * HEIGHT) + 1) * HEIGHT)
    height = tile_height(team, len(block), most)
    for start in parallel_for(team, len(block), height):
        first, stop = start, min(start + height, len(block))
        while first < stop:
            count = 1 if stop - first <= FEW_ROWS else min(HEIGHT, stop - first)
            ambiguous = _label(ranked, block[first : first + count], scratch, labels[first:])
            while ambiguous:
                at = lowest_bit(ambiguous)
                labels[first + at] = _recheck(ranked, block[first + at], at, scratch)
                ambiguous &= ambiguous - 1
            first += count
        measure_labelled(ranked, block[start:stop], labels[start:], distances[start:])
        finish_tile(ranked, distances[start:stop], scratch.totals)
    return collect_totals(team, scratches)


@part
def _recheck(ranked: Ranked, row: Array, at: int, scratch: Scratch) -> int:
    count, nearest = 0, 0
    for slot in range(len(ranked.firsts)):
        scratch.candidates[count] = ranked.firsts[slot]
        count += not scratch.table[at, slot] > scratch.table[HEIGHT, at]
    measure_candidates(ranked, row, scratch, count)
    scratch.totals[SURPLUS] += count
    for i in range(1, count):
        if scratch.distances[i] < scratch.distances[nearest]:
            nearest = i
    return int(scratch.candidates[nearest])


@vector_code(types.int64)
def _label(code: Code, ranked: Any, rows: Buffer, scratch: Any, labels: Buffer) -> Value:
    """Returns a bit for each row that has several candidates. The table's last row gets the cutoffs."""
    ambiguous = Variable(code.index(0))
    with code.either(rows.shape[0].equals(1)) as branches:
        for branch, height in zip(branches, (1, HEIGHT), strict=True):
            with branch:
                ambiguous.value = _Tile(ranked, rows, scratch, height).label(labels)
    return ambiguous.value


class _Tile:
    """`height` rows, of which the last may be repeated to fill up."""

    def __init__(self, ranked: Any, rows: Buffer, scratch: Any, height: int) -> None:
        self._code, self._rows, self._height = rows.code, rows, height
        self._panels, self._firsts = ranked.layout, ranked.firsts
        self._centred, self._table = scratch.rows, scratch.table
        self._lanes = max(HEIGHT, VECTOR_BYTES // rows.item_bytes)
        self._code.assume(~(rows.shape[1] < 1) & ~(self._panels.values.shape[0] < 1))

    def label(self, labels: Buffer) -> Value:
        code, rows, height = self._code, self._rows, self._height
        reach = self._lengths() + self._panels.longest.to(rows.kind)
        together = min(height, totals_in_registers(rows.item_bytes))
        least = [each for first in range(0, height, together) for each in self._score(first, together)]
        # Two scores can each be off. The square overflows before a score can, and then all are candidates.
        share = (rows.shape[1] + 8).to(F64) * (0.55 * ROUNDING[rows.item_bytes])
        cutoffs = folds_of(least, Value.min) + ((reach * 2) * (reach * 2) * share.to(rows.kind) + UNDERFLOW)
        self._table[HEIGHT].store(0, cutoffs)
        tallies = self._tallies()
        live = code.counting(height) < rows.shape[0].to(I32)
        clear = tallies < 2 * HIT
        labels.store(0, self._firsts.gather(clear.where(tallies & HIT - 1, 0)), live)
        return (live & ~clear).mask_bits()

    def _lengths(self) -> Value:
        """Also writes the centred rows."""
        code, rows, lanes = self._code, self._rows, self._lanes
        given = [rows[code.index(i).min(rows.shape[0] - 1)] for i in range(self._height)]
        squares = [Variable(code.constant(rows.kind, 0, lanes)) for _ in given]
        for column, mask in code.masked_strips(rows.shape[1], lanes):
            origin = self._panels.origin.load(column, lanes, mask)
            for i, (row, square) in enumerate(zip(given, squares, strict=True)):
                self._centred[i].store(column, gap := row.load(column, lanes, mask) - origin)
                square.value = gap.call("fmuladd", gap, square.value)
        return totals_of([square.value for square in squares]).call("sqrt")

    def _score(self, first: int, count: int) -> list[Value]:
        """Write the scores of some rows. Returns the least in each lane, for each of them."""
        code, kind, dims, lanes = self._code, self._rows.kind, self._rows.shape[1], self._lanes
        rows, chains = range(first, first + count), CHAINS if self._height == 1 else 1
        least = [Variable(code.constant(kind, math.inf, lanes)) for _ in rows]
        with code.loop(0, self._panels.values.shape[0]) as number:
            panel = self._panels.values[number]
            starts = panel[dims].load(0, PANEL), *[code.constant(kind, 0, PANEL)] * (chains - 1)
            totals = [[Variable(start) for start in starts] for _ in rows]

            def add(column: Value, chain: int) -> None:
                values = panel.load(column * PANEL, PANEL)
                for row, each in zip(rows, totals, strict=True):
                    each[chain].value = values.call(
                        "fmuladd", self._centred[row].load(column), each[chain].value
                    )

            with code.loop(0, dims & -chains, chains) as column:
                self._rows[HEIGHT + first].prefetch(column * count)
                for chain in range(chains):
                    add(column + chain, chain)
            with code.loop(dims & -chains, dims) as column:
                add(column, 0)
            for row, (total, *others), best in zip(rows, totals, least, strict=True):
                scores = sum((other.value for other in others), total.value)
                self._table[row].store(number * PANEL, scores)
                for lane in range(0, PANEL, lanes):
                    best.value = best.value.min(scores.shuffled(range(lane, lane + lanes)))
        return [best.value for best in least]

    def _tallies(self) -> Value:
        code, lanes, table = self._code, self._lanes, self._table
        cutoffs = [table[HEIGHT].load(row) for row in range(self._height)]
        tallies = [Variable(code.constant(I32, 0, lanes)) for _ in cutoffs]
        with code.loop(0, table.shape[1], lanes) as slot:
            hits = code.counting(lanes) + HIT + slot.to(I32)
            for row, (cutoff, tally) in enumerate(zip(cutoffs, tallies, strict=True)):
                tally.value += (~(cutoff < table[row].load(slot, lanes))).where(hits, 0)
        return totals_of([tally.value for tally in tallies])


PRODUCTS = Method(_label_block, _panels_of, _forms)
