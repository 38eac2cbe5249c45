"""Rank a few centroids by measuring them all, with a lane for each: no term has to be transposed."""

from typing import Any

import numpy as np

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.references import thread_part
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.devices.cpu.vector import F64, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.dense.recheck import lowest_bit
from chimod_server.modules.ml_kmeans.kernels.dense.records import PANEL, Targets
from chimod_server.modules.ml_kmeans.kernels.ranking.answers import collect_totals, finish_tile, write_nearest
from chimod_server.modules.ml_kmeans.kernels.ranking.records import Distinct, Scratch
from chimod_server.modules.ml_kmeans.kernels.ranking.scoring import HEIGHT, tile_height, totals_in_registers
from clio_client.contract.blocks import Array

TILE_ROWS = 256


@kernel
def measure_block(
    team: Team,
    block: Array,
    targets: Targets,
    distinct: Distinct,
    scratches: Scratch,
    top: int,
    roots: bool,
    labels: Array,
    distances: Array,
) -> tuple[float, float]:
    """Like `rank_block`. The panels hold the centroids as float64."""
    scratch, slots = thread_part(scratches, team.thread), len(distinct.firsts)
    height = tile_height(team, len(block), TILE_ROWS)
    for start in parallel_for(team, len(block), height):
        stop = min(start + height, len(block))
        for first in range(start, stop, HEIGHT):
            rows = block[first : min(first + HEIGHT, stop)]
            _measure_all(targets, rows, scratch.table)
            if top == 1:
                _write_nearest_only(distinct, scratch.table[: len(rows)], labels[first:], distances[first:])
                continue
            for at in range(len(rows)):
                for slot in range(slots):
                    scratch.candidates[slot] = distinct.firsts[slot]
                out = slice((first + at) * top, (first + at + 1) * top)
                write_nearest(distinct, scratch, scratch.table[at], slots, labels[out], distances[out])
        finish_tile(distances[start * top : stop * top], roots, scratch.totals)
    return collect_totals(team, scratches)


@vector_code()
def _measure_all(code: Code, targets: Any, rows: Buffer, table: Buffer) -> None:
    """The last row may be measured again, to fill up."""
    panels, count, height = targets.panels.values, rows.shape[0], min(HEIGHT, totals_in_registers(8))
    code.assume(~(rows.shape[1] < 1))
    with code.loop(0, panels.shape[0]) as panel, code.loop(0, count, height) as at:
        picks = [(at + i).min(count - 1) for i in range(height)]
        totals = [Variable(code.constant(F64, 0, PANEL)) for _ in picks]
        with code.loop(0, rows.shape[1]) as column:
            rows[at + height].prefetch(column * height)
            values = panels[panel].load(column * PANEL, PANEL)
            for pick, total in zip(picks, totals, strict=True):
                total.value += targets.norm.term(rows[pick].load(column).to(F64) - values)
        for pick, total in zip(picks, totals, strict=True):
            table[pick].store(panel * PANEL, total.value)


@vector_code()
def _write_nearest_only(code: Code, distinct: Any, table: Buffer, labels: Buffer, distances: Buffer) -> None:
    """A row that is not finite gets an infinite distance."""
    slots = distinct.firsts.shape[0]
    with code.loop(0, table.shape[0]) as row:
        least, nearest = Variable(code.constant(F64, np.inf)), Variable(code.index(0))
        with code.loop(0, slots, PANEL) as first:
            some = table[row].load(first, PANEL)
            best = some.folded(Value.min)
            slot = first + lowest_bit.emit(code, some.equals(best).mask_bits())
            nearest.value = (best < least.value).where(slot, nearest.value)
            least.value = best.min(least.value)
        labels.store(row, distinct.firsts.load(nearest.value))
        distances.store(row, least.value)
