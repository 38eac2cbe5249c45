"""Seeding's squared distances, from rows where they lie to a *panel*: one vector's worth of points.

Panels are (count, dims, lanes), in the measuring type.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from chimod_server.devices.cpu.jit import frozen, kernel
from chimod_server.devices.cpu.memory import aligned
from chimod_server.devices.cpu.vector import (
    F64,
    I32,
    I64,
    REGISTERS,
    VECTOR_BYTES,
    Buffer,
    Code,
    Value,
    Variable,
    vector_code,
)
from clio_client.contract.blocks import Array, Block

PANEL_BYTES = 64  # of one column
HEIGHT = min(8, REGISTERS * VECTOR_BYTES // 2 // PANEL_BYTES)  # rows measured together
ROW_SECONDS, COLUMN_SECONDS = 2e-9, 2e-10
WHOLE = 2.0**52  # adding it leaves a smaller number, rounded to an integer, in the low bits


class Squares:
    """The `ApproximateDistances` of dense rows. Stopping at the caps would save it nothing."""

    def __init__(self, points: Array, dtype: np.dtype[Any]) -> None:
        lanes, self._count = PANEL_BYTES // dtype.itemsize, len(points)
        self._panels = aligned((-(-len(points) // lanes), points.shape[1], lanes), dtype)
        for number, panel in enumerate(self._panels):
            some = points[number * lanes : (number + 1) * lanes]
            panel[:, : len(some)] = some.T
        self.row_seconds = panel_seconds(points.shape[1]) / lanes

    def capped(self, block: Block, caps: Array) -> Array:
        out = np.empty((len(block), len(self._panels) * self._panels.shape[2]), self._panels.dtype)
        table(frozen(block.array), self._panels, out)
        return out[:, : self._count].T


def panel_seconds(dims: int) -> float:
    """About what it costs to measure one row against one panel."""
    return ROW_SECONDS + dims * COLUMN_SECONDS


def units(masses: Value, scale: Value) -> Value:
    return masses.call("fma", scale, WHOLE).view(I64) - scale.like(WHOLE).view(I64)


def lanes_of(panel: Buffer) -> int:
    return PANEL_BYTES // panel.item_bytes


def panel_squares(code: Code, rows: list[Buffer], panel: Buffer, ahead: Any = None) -> Iterator[Value]:
    """`ahead(column)` is a row to prefetch at that column."""
    lanes = lanes_of(panel)
    totals = [Variable(code.constant(panel.kind, 0, lanes)) for _ in rows]
    with code.loop(0, panel.shape[0]) as column:
        values = panel.load(column * lanes, lanes)
        if ahead:
            ahead(column).prefetch(column)
        for row, total in zip(rows, totals, strict=True):
            gap = values - row.load(column).to(panel.kind)
            total.value = gap.call("fma", gap, total.value)
    return (total.value for total in totals)


@vector_code()
def _table(code: Code, rows: Buffer, panels: Buffer, out: Buffer) -> None:
    with code.loop(0, rows.shape[0], HEIGHT) as at, code.loop(0, panels.shape[0]) as number:
        picks, panel = [(at + i).min(rows.shape[0] - 1) for i in range(HEIGHT)], panels[number]
        for pick, squares in zip(
            picks, panel_squares(code, [rows[pick] for pick in picks], panel), strict=True
        ):
            out[pick].store(number * lanes_of(panel), squares)


@kernel
def table(rows: Array, panels: Array, out: Array) -> None:
    """`out` is (rows, panels x lanes)."""
    _table(rows, panels, out)


@vector_code()
def try_picks(
    code: Code,
    rows: Buffer,
    weights: Buffer,
    picks: Buffer,
    count: Value,
    panel: Buffer,
    label: Value,
    scale: Value,
    nearest: Buffer,
    owner: Buffer,
    gains: Buffer,
) -> None:
    """Lane 0 is the centre called `label`; add to `gains` what each other lane would take off."""
    lanes, last = lanes_of(panel), count - 1
    sums = Variable(code.constant(I64, 0, lanes))
    factors = [Variable(code.constant(F64, 1)) for _ in range(HEIGHT)]
    with code.loop(0, count, HEIGHT) as at:
        chosen = [picks.load((at + i).min(last)) for i in range(HEIGHT)]
        with code.when(~weights.shape[0].equals(0)):
            for factor, pick in zip(factors, chosen, strict=True):
                factor.value = weights.load(pick)

        def ahead(column: Value) -> Buffer:
            return rows[picks.load((at + HEIGHT + (column & HEIGHT - 1)).min(last))]

        for i, squares in enumerate(panel_squares(code, [rows[pick] for pick in chosen], panel, ahead)):
            pick = chosen[i]
            before, after = nearest.load(pick), squares.lane(0)
            owner.store(pick, (after < before).where(label.to(I32), owner.load(pick)))
            nearest.store(pick, now := before.min(after))
            gain = (now - squares).max(0).to(F64) * factors[i].value
            once = (at + i <= last).where(scale, 0)  # the last row also fills up the last batch
            sums.value += units(gain, once)
    gains.store(0, gains.load(0, lanes) + sums.value)
