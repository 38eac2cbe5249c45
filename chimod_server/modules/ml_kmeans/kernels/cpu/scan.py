"""Score some picked rows against one group of centroids, and keep each row's two least scores.

A score is packed as its float32 bits, which order as integers do, with the centroid's place in the low ones.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from chimod_server.devices.cpu.vector import (
    F32,
    I32,
    REGISTERS,
    VECTOR_BYTES,
    Bundle,
    Code,
    Value,
    Variable,
    fold_each,
    vector_code,
)
from chimod_server.modules.ml_kmeans.kernels.cpu.records import BATCH, PANEL
from chimod_server.modules.ml_kmeans.kernels.cpu.scores import Differences, scores_of

INFINITE = 0x7F800000
AHEAD = 64  # rows of one cache line that it takes to hide the latency of memory
DEEP = 20  # words in a row, from which two panels at once repay the registers that they spill
LINES = 8  # cache lines of each row that are fetched ahead; the CPU's own prefetcher takes it from there


@vector_code()
def scan(code: Code, view: Any, group: Value, picked: Value, tile: Any) -> None:
    scanner = _Scan(code, view, group, picked, tile)
    if not isinstance(scanner.scores, Differences):
        return scanner.by_panels()
    # Panels waste their empty lanes, and pairs must sum across theirs. Take whichever issues less.
    row_bytes = view.rows.shape[1] * view.rows.item_bytes
    by_pairs = (scanner.live + 1 >> 1) * ((row_bytes + 63 >> 6) * 2 + 7)
    by_panels = (scanner.live + PANEL - 1 >> 4) * ((row_bytes >> 2) + 4) + 12
    with code.either(by_pairs < by_panels) as (few, many):
        with few:
            scanner.by_pairs(scanner.scores)
        with many:
            scanner.by_panels()


class _Scan:
    def __init__(self, code: Code, view: Any, group: Value, picked: Value, tile: Any) -> None:
        self._code, self._centroids, self._tile = code, view.centroids, tile
        self._group, self._picked, self._first = group, picked, group * view.centroids.width
        self.live = (view.centroids.exact.shape[0] - self._first).min(view.centroids.width)
        self.scores = scores_of(view)

    def by_panels(self) -> None:
        """Sixteen centroids in the lanes, against one column of each row at a time."""
        code, scores = self._code, self.scores
        vectors = PANEL * scores.rows.item_bytes // VECTOR_BYTES
        for _, picks in self._batches(min(BATCH, REGISTERS // 2 // vectors)):
            least = [self._no_scores(PANEL) for _ in picks]
            rest = code.index(0)
            if 32 * vectors == REGISTERS:  # room to use each row's column twice
                rest = (scores.panels.shape[1] < DEEP).where(rest, self.live + PANEL - 1 & -2 * PANEL)
                with code.loop(0, rest, 2 * PANEL) as place:
                    self._score_panels([place, place + PANEL], picks, least)
            with code.loop(rest, self.live, PANEL) as place:
                self._score_panels([place], picks, least)
            self._store(picks, fold_each([(one.value, two.value) for one, two in least], _least_two))

    def _score_panels(self, places: list[Value], picks: list[Value], least: list[list[Variable]]) -> None:
        code, scores = self._code, self.scores
        panels = [scores.panels[self._first + place >> 4] for place in places]
        totals = [[Variable(scores.start(pick)) for _ in places] for pick in picks]
        with code.loop(0, scores.panels.shape[1]) as column:
            values = [panel.load(column * PANEL, PANEL) for panel in panels]
            for pick, each in zip(picks, totals, strict=True):
                for value, total in zip(values, each, strict=True):
                    total.value = scores.add(total.value, value, scores.rows[pick].load(column))
        for pick, each, two in zip(picks, totals, least, strict=True):
            for place, total in zip(places, each, strict=True):
                score = scores.score(total.value, pick, self._first + place)
                self._keep(two, score, code.counting(PANEL) + place.to(I32))

    def by_pairs(self, scores: Differences) -> None:
        """A row's columns in the lanes, against two centroids at a time."""
        code, centroids = self._code, self._centroids
        lanes = VECTOR_BYTES // scores.rows.item_bytes
        for at, picks in self._batches(REGISTERS // 4):
            least = self._no_scores(len(picks))
            with code.loop(0, self.live, 2) as place:
                slots = [self._first + place + i for i in range(2)]
                pair = [centroids.exact[centroids.ids.load(slot).max(0)] for slot in slots]
                totals = [[Variable(scores.zero(lanes)) for _ in picks] for _ in pair]
                # Each pair fetches two rows of the next batch, so that memory works while the core does.
                later = at + len(picks) + (place & len(picks) - 1)
                coming = [scores.rows[self._tile.picks.load(later + i)] for i in range(2)]
                for column, mask in code.masked_strips(scores.rows.shape[1], lanes):
                    for ahead in coming:
                        ahead.prefetch(column)
                    values = [centroid.load(column, lanes, mask) for centroid in pair]
                    for r, pick in enumerate(picks):
                        row = scores.rows[pick].load(column, lanes, mask)
                        for value, each in zip(values, totals, strict=True):
                            each[r].value = scores.add(each[r].value, value, row)
                for i, (slot, each) in enumerate(zip(slots, totals, strict=True)):
                    (sums,) = fold_each([(total.value,) for total in each], lambda a, b: (a[0] + b[0],))
                    shown = centroids.hidden.load(slot).equals(0)
                    self._keep(least, shown.where(sums.to(F32), math.inf), (place + i).to(I32))
            self._store(picks, (least[0].value, least[1].value))

    def _batches(self, height: int) -> Iterator[tuple[Value, list[Value]]]:
        code, rows, picks = self._code, self.scores.rows, self._tile.picks
        lines = (rows.shape[1] * rows.item_bytes + 63 >> 6).min(LINES)
        ahead = (code.index(AHEAD) / lines & -BATCH).max(2 * BATCH)
        with code.loop(ahead * -1, self._picked, height) as at:
            with code.when(at + ahead < self._picked):
                coming = [rows[picks.load(at + ahead + i)] for i in range(height)]
                with code.loop(0, lines) as line:
                    for row in coming:
                        row.prefetch(line * (64 // rows.item_bytes))
            with code.when(~(at < 0)):
                yield at, [picks.load(at + i) for i in range(height)]

    def _no_scores(self, lanes: int) -> list[Variable]:
        return [Variable(self._code.constant(I32, INFINITE, lanes)) for _ in range(2)]

    def _keep(self, least: list[Variable], score: Value, place: Value) -> None:
        # The sign goes too: a score just below zero is no further from the truth for it.
        packed = score.view(I32) & (self._centroids.place_mask ^ 0x7FFFFFFF).to(I32) | place
        one, two = least
        two.value = two.value.min(one.value.max(packed))
        one.value = one.value.min(packed)

    def _store(self, picks: list[Value], least: Bundle) -> None:
        for lane, pick in enumerate(picks):
            self._tile.firsts[self._group].store(pick, least[0].lane(lane))
            self._tile.seconds[self._group].store(pick, least[1].lane(lane))


def _least_two(a: Bundle, b: Bundle) -> Bundle:
    return a[0].min(b[0]), a[0].max(b[0]).min(a[1].min(b[1]))
