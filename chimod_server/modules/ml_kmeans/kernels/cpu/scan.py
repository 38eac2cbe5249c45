"""The filters: estimate the distances from some picked rows to one group, and keep each row's two least.

A score is packed as its float32 bits, which order as integers do, with the centroid's place in the low ones.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from chimod_server.devices.cpu.vector import (
    F32,
    F64,
    I16,
    I32,
    REGISTER_BYTES,
    Buffer,
    Code,
    Value,
    Variable,
    vector_code,
)
from chimod_server.modules.ml_kmeans.kernels.cpu.norms import Norm
from chimod_server.modules.ml_kmeans.kernels.cpu.records import BATCH, NORM, PANEL, UNIT

INFINITE = 0x7F800000

Pair = tuple[Value, Value]  # the least and the next, lane by lane
# Given some rows of the tile, returns what scores them against a panel.
Scorer = Callable[[list[Value]], Callable[[Value], list[Value]]]


@vector_code()
def scan_direct(
    code: Code, norm: Norm, rows: Buffer, centroids: Any, group: Value, picked: Value, tile: Any
) -> None:
    """Sum the differences in the rows' own type. The error is relative, so this suits any data."""

    def scorer(picks: list[Value]) -> Callable[[Value], list[Value]]:
        chosen = [rows[pick] for pick in picks]

        def score(panel: Value) -> list[Value]:
            totals = [Variable(code.constant(rows.kind, 0, PANEL)) for _ in picks]
            columns = centroids.panels[panel]
            with code.loop(0, rows.shape[1]) as column:
                values = columns.load(column * PANEL, PANEL)
                for row, total in zip(chosen, totals, strict=True):
                    total.value = norm.add_term(total.value, values - row.load(column))
            return [total.value.to(F32) for total in totals]

        return score

    _scan(code, scorer, rows, centroids, group, picked, tile)


@vector_code()
def scan_codes(
    code: Code, codes: Any, first: Value, centroids: Any, group: Value, picked: Value, tile: Any
) -> None:
    """|x|^2 + |c|^2 - 2 x.c, with an exact product of int16 codes: twice the columns an instruction."""

    def scorer(picks: list[Value]) -> Callable[[Value], list[Value]]:
        places = [code.index(pick) + first for pick in picks]
        chosen = [codes.words[place] for place in places]

        def score(panel: Value) -> list[Value]:
            dots = [Variable(code.constant(I32, 0, PANEL)) for _ in picks]
            columns = centroids.word_panels[panel]
            with code.loop(0, columns.shape[0]) as column:
                words = columns.load(column * PANEL, PANEL)
                for row, dot in zip(chosen, dots, strict=True):
                    dot.value += _pair_products(words, row.load(column).spread(PANEL))
            units, norms = (centroids.facts[fact].load(panel * PANEL, PANEL) for fact in (UNIT, NORM))
            return [
                (dot.value.to(F32) * units).call(
                    "fmuladd", codes.facts[UNIT].load(place), norms + codes.facts[NORM].load(place)
                )
                for dot, place in zip(dots, places, strict=True)
            ]

        return score

    _scan(code, scorer, codes.words, centroids, group, picked, tile, first)


def _pair_products(left: Value, right: Value) -> Value:
    """The form that LLVM turns into pmaddwd or, with the addition that follows, vpdpwssd."""
    products = left.view(I16).to(I32) * right.view(I16).to(I32)
    return products.shuffled(range(0, 2 * PANEL, 2)) + products.shuffled(range(1, 2 * PANEL, 2))


def _scan(
    code: Code,
    scorer: Scorer,
    rows: Buffer,
    centroids: Any,
    group: Value,
    picked: Value,
    tile: Any,
    first: Value | int = 0,
) -> None:
    item = 8 if rows.kind == F64 else 4
    height = min(BATCH, REGISTER_BYTES // 2 // (PANEL * item))
    panels = centroids.width / PANEL
    keep = (centroids.place_mask ^ 0x7FFFFFFF).to(I32)  # drops the sign too: a score just below 0 is fine
    with code.loop(0, picked, height) as at:
        picks = [tile.picks.load(at + i) for i in range(height)]
        score = scorer(picks)
        least = [[Variable(code.constant(I32, INFINITE, PANEL)) for _ in range(2)] for _ in picks]
        with code.loop(0, panels) as panel:
            places = code.counting(PANEL) + (panel * PANEL).to(I32)
            for scores, (one, two) in zip(score(group * panels + panel), least, strict=True):
                packed = scores.view(I32) & keep | places
                two.value = two.value.min(one.value.max(packed))
                one.value = one.value.min(packed)
        firsts, seconds = _least_of_each([(one.value, two.value) for one, two in least])
        for lane, pick in enumerate(picks):
            tile.firsts[group].store(pick, firsts.lane(lane))
            tile.seconds[group].store(pick, seconds.lane(lane))


def _least_of_each(pairs: list[Pair]) -> Pair:
    """Reduce every row's lanes at once: each step halves the lanes of a row and packs two vectors in one."""
    rows = len(pairs)
    while pairs[0][0].lanes > rows or len(pairs) > 1:
        if len(pairs) == 1:
            lanes, neighbours = pairs[0][0].lanes, [(pairs[0], pairs[0])]
        else:
            lanes, neighbours = 2 * PANEL, list(zip(pairs[::2], pairs[1::2], strict=True))
        pairs = []
        for left, right in neighbours:
            (a1, a2), (b1, b2) = (
                [
                    mine.shuffled(range(side, lanes, 2), theirs)
                    for mine, theirs in zip(left, right, strict=True)
                ]
                for side in (0, 1)
            )
            pairs.append((a1.min(b1), a1.max(b1).min(a2.min(b2))))
    return pairs[0]
