"""Filling tiles. Every machine gets the same bits: a distance adds its terms in column order."""

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.lanes import transposed
from chimod_server.devices.cpu.vector import (
    I64,
    REGISTERS,
    VECTOR_BYTES,
    Buffer,
    Code,
    Value,
    Variable,
    vector_code,
)
from chimod_server.devices.cpu.vector_kernel import vector_kernel
from clio_client.contract.blocks import Array

LANES = 16  # whatever the machine: which swap is made depends on which candidates are weighed together
FORMULAS = {"euclidean": 0, "cosine": 1, "cityblock": 2}


@vector_code()
def _measure(code: Code, points: Buffer, count: Value, formula: Value, panel: Buffer, out: Buffer) -> None:
    """Between unit rows, the squared distance is twice the cosine distance, which changes no decision."""
    height = min(8, REGISTERS * VECTOR_BYTES // (2 * LANES * panel.item_bytes))
    with code.loop(0, count, height) as at:
        rows = [points[at + i] for i in range(height)]
        totals = [Variable(code.constant(panel.kind, 0, LANES)) for _ in rows]
        with code.either(formula.equals(FORMULAS["cityblock"])) as branches:
            for branch, squared in zip(branches, (False, True), strict=True):
                with branch, code.loop(0, panel.shape[0]) as column:
                    values = panel.load(column * LANES, LANES)
                    for row, total in zip(rows, totals, strict=True):
                        gap = values - row.load(column)
                        total.value = gap.call("fma", gap, total.value) if squared else total.value + abs(gap)
        with code.when(formula.equals(FORMULAS["euclidean"])):
            for total in totals:
                total.value = total.value.call("sqrt")
        for i, total in enumerate(totals):
            out.store((at + i) * LANES, total.value)


@kernel
def measure(points: Array, count: int, picks: Array, formula: int, panel: Array, tile: Array) -> None:
    """From the first `count` points, a multiple of 16, to those in `picks`. `panel` is scratch."""
    for number in range(len(picks)):
        for lane in range(LANES):
            point = points[picks[number, lane]]
            for column in range(len(point)):
                panel[column, lane] = point[column]
        _measure(points, count, formula, panel, tile[number])


@vector_kernel
def mirror(code: Code, matrix: Buffer, start: Value, stop: Value) -> None:
    """In the tile of all candidates, copy to the earlier panels what these know of their points."""
    with code.loop(0, start) as other, code.loop(start, stop) as number:
        square = [matrix[number][other * LANES + i].load(0, LANES) for i in range(LANES)]
        for i, line in enumerate(transposed(square)):
            matrix[other][number * LANES + i].store(0, line)


@vector_kernel
def gather(code: Code, rows: Buffer, picks: Buffer, tile: Buffer, start: Value) -> None:
    """From rows of a precomputed matrix, which begin at row `start` of the tile. Negative values become 0."""
    with code.loop(0, rows.shape[0], LANES) as first, code.loop(0, picks.shape[0]) as number:
        columns, column = picks[number].load(0, LANES), picks[number].load(0)
        is_run = columns.equals(code.counting(LANES).to(I64) + column).mask_bits().equals(2**LANES - 1)
        with code.loop(first, (first + LANES).min(rows.shape[0])) as row:
            out = tile[number][start + row]
            with code.either(is_run) as (run, apart):
                with run:
                    out.store(0, rows[row].load(column, LANES).max(0))
                with apart:
                    out.store(0, rows[row].gather(columns).max(0))
