"""How each filter estimates a distance. A *pick* is a row's number within its tile."""

from __future__ import annotations

from typing import Any

from chimod_server.devices.cpu.vector import F32, I32, Buffer, Value
from chimod_server.modules.ml_kmeans.kernels.cpu.codings import Coded, Direct, Int8
from chimod_server.modules.ml_kmeans.kernels.cpu.norms import Norm
from chimod_server.modules.ml_kmeans.kernels.cpu.records import NORM, OFFSET, PANEL, UNIT


class Differences:
    """A sum over the columns' differences, in the rows' own type."""

    def __init__(self, norm: Norm, rows: Buffer, panels: Buffer) -> None:
        self._norm, self.rows, self.panels = norm, rows, panels

    def zero(self, lanes: int = PANEL) -> Value:
        return self.rows.code.constant(self.rows.kind, 0, lanes)

    def start(self, pick: Value) -> Value:
        return self.zero()

    def add(self, total: Value, centroids: Value, row: Value) -> Value:
        return self._norm.add_term(total, centroids - row)

    def score(self, total: Value, pick: Value, slot: Value) -> Value:
        return total.to(F32)


class Products:
    """|x|^2 + |c|^2 - 2 x.c, from the exact product of two codes."""

    def __init__(self, coding: Coded, codes: Any, first: Value, coded: Any) -> None:
        self._coding, self._facts, self._first, self._slots = coding, codes.facts, first, coded.codes.facts
        self.rows: Buffer = codes.words.after(first)
        self.panels: Buffer = coded.panels

    def _fact(self, fact: int, pick: Value) -> Value:
        facts: Buffer = self._facts[fact].after(self._first)
        return facts.load(pick)

    def zero(self) -> Value:
        return self.rows.code.constant(I32, 0, PANEL)

    def start(self, pick: Value) -> Value:
        return (
            self._fact(OFFSET, pick).to(I32).spread(PANEL) if isinstance(self._coding, Int8) else self.zero()
        )

    def add(self, total: Value, centroids: Value, row: Value) -> Value:
        return self._coding.add_products(total, centroids, row.spread(PANEL))

    def score(self, total: Value, pick: Value, slot: Value) -> Value:
        slots: Buffer = self._slots
        unit, norm = (slots[fact].load(slot, PANEL) for fact in (UNIT, NORM))
        return (total.to(F32) * (unit * -2)).call(
            "fmuladd", self._fact(UNIT, pick), norm + self._fact(NORM, pick)
        )


Scores = Differences | Products


def scores_of(view: Any) -> Scores:
    """For a `View`, inside vector code."""
    if isinstance(view.coding, Direct):
        return Differences(view.norm, view.rows, view.centroids.panels)
    return Products(view.coding, view.codes, view.first_code, view.coded)
