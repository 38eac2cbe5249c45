"""Score a group's picked rows against its centroids, and keep each row's two least scores.

A score is packed as its float32 bits, which order as integers do, with the centroid's place in the low ones.
Each step of the arithmetic also fetches a little of some later rows. Asking for them all at once would stall
the core, and then leave memory idle.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from numba import types

from chimod_server.devices.cpu.lanes import LANES, Bundle, columns_of, fold_each, numbers
from chimod_server.devices.cpu.memory import LINE
from chimod_server.devices.cpu.vector import (
    F32,
    I32,
    REGISTERS,
    VECTOR_BYTES,
    Buffer,
    Code,
    Value,
    Variable,
    vector_code,
)
from chimod_server.modules.ml_kmeans.kernels.dense.picks import listed
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import Int8
from chimod_server.modules.ml_kmeans.kernels.dense.records import BATCH, MAX_WIDTH, PANEL, SIDE
from chimod_server.modules.ml_kmeans.kernels.dense.scores import Differences, Products, scores_of

INFINITE = 0x7F800000
# Transposing a row repays its cost up to this many columns for each centroid, or this many quantized words.
NARROW_VALUES, NARROW_WORDS = 8, 16
MOST_TRANSPOSED = 96
AHEAD = 4096  # bytes of rows that it takes to hide the latency of memory


@vector_code(types.int64, separate=True)
def scan(code: Code, view: Any, group: Value, tile: Any) -> Value:
    """Returns the number of scores."""
    scanner = _Scan(code, view, group, tile)
    scores = scanner.scores
    if isinstance(scores, Products) and isinstance(view.quantizer, Int8):  # it is only tried on wide rows
        scanner.centroids_in_lanes(scores)
        return scanner.picked * scanner.live
    values = (scanner.live * NARROW_VALUES).min(MOST_TRANSPOSED)
    most = values if isinstance(scores, Differences) else NARROW_WORDS
    with code.either(scanner.depth <= most) as (narrow, wide):
        with narrow:
            scanner.rows_in_lanes()
        with wide:
            if isinstance(scores, Differences):
                scanner.columns_in_lanes(scores)
            else:
                scanner.centroids_in_lanes(scores)
    return scanner.picked * scanner.live


class _Scan:
    def __init__(self, code: Code, view: Any, group: Value, tile: Any) -> None:
        self._code, self._centroids, self._offsets = code, view.centroids, tile.chosen
        self._outputs = tile.firsts[group], tile.seconds[group]
        self._first = group * view.centroids.width
        self.live: Value = (view.centroids.exact.shape[0] - self._first).min(view.centroids.width)
        self.scores = scores = scores_of(view)
        self.depth = scores.panels.shape[1]
        self.picked = listed(tile.marks[group], view.rows.shape[0], scores.rows.strides[0], tile.chosen)
        # How many vectors of 16 totals fill half of the registers.
        self._room = REGISTERS * VECTOR_BYTES // 2 // (LANES * scores.rows.item_bytes)
        code.assume(~(self.depth < 1) & ~(self.live < 1))

    def _rows(self, at: Value, count: int) -> list[Buffer]:
        offsets = self._offsets.after(at)
        return [self.scores.rows.bytes_on(offsets.load(i)) for i in range(count)]

    def rows_in_lanes(self) -> None:
        """Transposing the rows costs a little, but then no lane is idle and none is summed with another."""
        code, scores = self._code, self.scores
        side = min(SIDE, self._room)
        strips = range(0, min(2, self._room // side) * LANES, LANES)
        columns = code.room(scores.rows.kind, MOST_TRANSPOSED, strips.stop)
        places = numbers(code, MAX_WIDTH + SIDE)  # to read one into all lanes costs no arithmetic
        lines = (scores.rows.strides[0] + LINE - 1) / LINE * strips.stop
        pace = (lines / 2 * side + self.live - 1) / self.live  # the other half come while rows are transposed
        with code.loop(0, self.picked, strips.stop) as at:
            fetch = self._fetcher(at, strips.stop)
            for column, mask in code.masked_strips(self.depth + scores.header, 4):
                with code.loop(0, strips.stop, LANES) as lane:
                    fetch(code.index(2))
                    pieces = [row.load(column, 4, mask) for row in self._rows(at + lane, LANES)]
                    for i, values in enumerate(columns_of(pieces)):
                        columns[column + i].store(lane, values)
            scales = [scores.of_rows(partial(_lanes_of, columns, strip)) for strip in strips]
            least = [self._no_scores(LANES) for _ in strips]
            with code.loop(self._first, self._first + self.live, side) as slot:
                panel = scores.panels[slot >> 4].bytes_on((slot & PANEL - 1) * scores.panels.item_bytes)
                centroids = [scores.of_slots(slot + i, 0) for i in range(side)]
                totals = [[Variable(scores.start(centroid)) for _ in strips] for centroid in centroids]
                fetch(pace)
                with code.loop(0, self.depth) as column:
                    lanes = [_lanes_of(columns, strip, column + scores.header) for strip in strips]
                    for i, each in enumerate(totals):
                        for total, values in zip(each, lanes, strict=True):
                            total.value = scores.add(total.value, panel.load(column * PANEL + i), values)
                for i, (centroid, each) in enumerate(zip(centroids, totals, strict=True)):
                    place = places.after(slot - self._first).load(i)
                    for total, row, two in zip(each, scales, least, strict=True):
                        self._keep(two, scores.score(total.value, row, centroid), place)
            for strip, (one, other) in zip(strips, least, strict=True):
                self._store(at + strip, (one.value, other.value))

    def centroids_in_lanes(self, scores: Products) -> None:
        """A panel against one word of each row at a time."""
        code, height = self._code, min(8, self._room)
        with code.loop(0, self.picked, height) as at:
            rows, coming = self._rows(at, height), self._offsets.after(at + 2 * height)
            least = [self._no_scores(PANEL) for _ in rows]
            rest = code.index(0)
            if self._room >= 2 * height:  # room to use each row's word twice
                rest = self.live + PANEL - 1 & -2 * PANEL
                with code.loop(0, rest, 2 * PANEL) as place:
                    self._score_panels(scores, [place, place + PANEL], rows, coming, least)
            with code.loop(rest, self.live, PANEL) as place:
                self._score_panels(scores, [place], rows, coming, least)
            self._store(at, fold_each([(one.value, two.value) for one, two in least], _least_two))

    def _score_panels(
        self,
        scores: Products,
        places: list[Value],
        rows: list[Buffer],
        coming: Buffer,
        least: list[list[Variable]],
    ) -> None:
        code = self._code
        panels = [scores.panels[self._first + place >> 4] for place in places]
        totals = [
            [Variable(scores.start(scores.of_slots(self._first + at, PANEL))) for at in places] for _ in rows
        ]
        with code.loop(0, self.depth, scores.step) as first:
            scores.rows.bytes_on(coming.load(first >> scores.step - 1 & len(rows) - 1)).prefetch(first)
            columns = [first + i for i in range(scores.step)]
            values = [[panel.load(column * PANEL, PANEL) for column in columns] for panel in panels]
            for row, each in zip(rows, totals, strict=True):
                words = [row.load(column + scores.header) for column in columns]
                for of_panel, total in zip(values, each, strict=True):
                    total.value = scores.add_all(total.value, list(zip(words, of_panel, strict=True)))
        for row, each, two in zip(rows, totals, least, strict=True):
            for place, total in zip(places, each, strict=True):
                score = scores.score(
                    total.value, scores.of_rows(row.load), scores.of_slots(self._first + place, PANEL)
                )
                self._keep(two, score, code.counting(PANEL) + place.to(I32))

    def columns_in_lanes(self, scores: Differences) -> None:
        """Rows and centroids as they lie, which suits a few centroids of any width."""
        code, centroids, height = self._code, self._centroids, REGISTERS // 2 // SIDE
        lanes = VECTOR_BYTES // scores.rows.item_bytes
        # Columns to fetch at each step, so that the coming rows last through all the centroids.
        pace = code.index(lanes - 1) / ((self.live + SIDE - 1) / SIDE) + 1
        ahead = (code.index(AHEAD) / scores.rows.strides[0]).max(2 * height).min(BATCH - height)
        with code.loop(0, self.picked, height) as at:
            rows, coming = self._rows(at, height), self._rows(at + ahead, height)
            fetched = Variable(code.index(0))
            least = self._no_scores(height)
            with code.loop(0, self.live, SIDE) as place:
                slots = [self._first + place + i for i in range(SIDE)]
                points = [centroids.exact[centroids.ids.load(slot).max(0)] for slot in slots]
                totals = [[Variable(scores.zero(lanes)) for _ in rows] for _ in points]
                for column, mask in code.masked_strips(self.depth, lanes):
                    values = [point.load(column, lanes, mask) for point in points]
                    for row in coming:
                        row.prefetch(fetched.value)
                    fetched.value += pace
                    for r, row in enumerate(rows):
                        piece = row.load(column, lanes, mask)
                        for value, each in zip(values, totals, strict=True):
                            each[r].value = scores.add(each[r].value, value, piece)
                for i, (slot, each) in enumerate(zip(slots, totals, strict=True)):
                    (sums,) = fold_each([(total.value,) for total in each], lambda a, b: (a[0] + b[0],))
                    shown = centroids.hidden.load(slot).equals(0)
                    self._keep(least, shown.where(sums.to(F32), math.inf), (place + i).to(I32))
            self._store(at, (least[0].value, least[1].value))

    def _fetcher(self, at: Value, height: int) -> Callable[[Value], None]:
        """Fetches a later batch: so many cache lines at a call, until it has them all."""
        code, rows = self._code, self.scores.rows
        coming, done = self._offsets.after((at + 2 * height).min(self.picked)), Variable(code.index(0))
        last = (rows.strides[0] + LINE - 1) / LINE * height - 1

        def fetch(lines: Value) -> None:
            with code.loop(0, lines):
                row, line = rows.bytes_on(coming.load(done.value & height - 1)), done.value & -height
                row.bytes_on(line * (LINE // height)).prefetch(code.index(0))
                done.value = (done.value + 1).min(last)

        return fetch

    def _no_scores(self, lanes: int) -> list[Variable]:
        return [Variable(self._code.constant(I32, INFINITE, lanes)) for _ in range(2)]

    def _keep(self, least: list[Variable], score: Value, place: Value) -> None:
        # The sign goes too: a score just below zero is no further from the truth for it.
        packed = score.view(I32) & (self._centroids.width * -1 & 0x7FFFFFFF).to(I32) | place
        one, two = least
        two.value = two.value.min(one.value.max(packed))
        one.value = one.value.min(packed)

    def _store(self, at: Value, least: Bundle) -> None:
        for output, scores in zip(self._outputs, least, strict=True):
            output.store(at, scores)


def _lanes_of(columns: Buffer, strip: int, column: Value | int) -> Value:
    return columns[column].load(strip, LANES)


def _least_two(a: Bundle, b: Bundle) -> Bundle:
    return a[0].min(b[0]), a[0].max(b[0]).min(a[1].min(b[1]))
