"""Rank a few centroids by measuring them all, with a lane for each: no term has to be transposed."""

from typing import Any

import numpy as np

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.memory import aligned
from chimod_server.devices.cpu.references import thread_part
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.devices.cpu.vector import (
    F64,
    REGISTERS,
    VECTOR_BYTES,
    Buffer,
    Code,
    Value,
    Variable,
    vector_code,
)
from chimod_server.modules.ml_kmeans.kernels.dense.records import PANEL
from chimod_server.modules.ml_kmeans.kernels.ranking.answers import (
    collect_totals,
    finish_tile,
    tile_height,
    write_nearest,
)
from chimod_server.modules.ml_kmeans.kernels.ranking.records import (
    HEIGHT,
    Forms,
    Method,
    Ranked,
    Scratch,
    scratch_forms,
    slots_for,
)
from chimod_server.numerics.norms import Norm
from clio_client.contract.blocks import Array

TILE_ROWS = 64
# The rows and slots that are measured together: their totals fill half of the registers.
TOGETHER, WIDTH = REGISTERS // 4, 2 * VECTOR_BYTES // 8


def panels_of(points: Array) -> Array:
    """(slots / 16, dims, 16). The padding lies infinitely far away."""
    padded = np.full((slots_for(len(points)), points.shape[1]), np.inf, points.dtype)
    padded[: len(points)] = points
    panels = aligned((len(padded) // PANEL, points.shape[1], PANEL), points.dtype)
    panels[:] = padded.reshape(len(panels), PANEL, -1).swapaxes(1, 2)
    return panels


def panel_distances(
    norm: Norm, rows: list[Buffer], panel: Buffer, first: Value | int = 0, lanes: int = PANEL
) -> list[Value]:
    """The exact distances of each row to `lanes` points of a panel, from the `first` on."""
    code = panel.code
    totals = [Variable(code.constant(F64, 0, lanes)) for _ in rows]
    # Where multipliers are separate from adders they would be half idle, so they subtract too. LLVM must
    # not see that this is -1.
    minus_one = ((panel.shape[0] >> 62) - 1).to(F64)
    code.assume(~(panel.shape[0] < 1))
    with code.loop(0, panel.shape[0]) as column:
        points = panel.load(column * PANEL + first, lanes).to(F64)
        for i, (row, total) in enumerate(zip(rows, totals, strict=True)):
            value = row.load(column).to(F64)
            total.value += norm.term(value - points if i % 2 else points.call("fmuladd", minus_one, value))
    return [total.value for total in totals]


def _forms(k: int, slots: int, dims: int, kind: Any) -> Forms:
    return scratch_forms(k, rows=((HEIGHT, slots_for(dims) + 8), "f8"), table=((HEIGHT, slots), "f8"))


@kernel
def _rank_block(
    team: Team, ranked: Ranked, scratches: Scratch, block: Array, labels: Array, distances: Array
) -> tuple[float, float]:
    scratch, slots, top = thread_part(scratches, team.thread), len(ranked.firsts), len(labels) // len(block)
    height = tile_height(team, len(block), TILE_ROWS)
    for start in parallel_for(team, len(block), height):
        stop = min(start + height, len(block))
        for first in range(start, stop, HEIGHT):
            rows = block[first : min(first + HEIGHT, stop)]
            _measure_all(ranked, rows, scratch)
            for at in range(len(rows)):
                for slot in range(slots):
                    scratch.candidates[slot] = ranked.firsts[slot]
                out = slice((first + at) * top, (first + at + 1) * top)
                write_nearest(ranked, scratch, scratch.table[at], slots, labels[out], distances[out])
        finish_tile(ranked, distances[start * top : stop * top], scratch.totals)
    return collect_totals(team, scratches)


@vector_code()
def _measure_all(code: Code, ranked: Any, rows: Buffer, scratch: Any) -> None:
    panels, count, widened, table = ranked.layout, rows.shape[0], scratch.rows, scratch.table
    with code.loop(0, count) as row:
        for column, mask in code.masked_strips(rows.shape[1], 8):
            rows[row + HEIGHT].prefetch(column)
            widened[row].store(column, rows[row].load(column, 8, mask).to(F64))
    whole = count & -TOGETHER
    with code.loop(0, panels.shape[0]) as number:
        with code.loop(0, whole, TOGETHER) as first, code.loop(0, PANEL, WIDTH) as lane:
            some = [widened[first + i] for i in range(TOGETHER)]
            for i, found in enumerate(panel_distances(ranked.norm, some, panels[number], lane, WIDTH)):
                table[first + i].store(number * PANEL + lane, found)
        with code.loop(whole, count) as row:
            table[row].store(number * PANEL, *panel_distances(ranked.norm, [widened[row]], panels[number]))


UNFILTERED = Method(_rank_block, lambda ranked: panels_of(ranked.exact[ranked.firsts]), _forms)
