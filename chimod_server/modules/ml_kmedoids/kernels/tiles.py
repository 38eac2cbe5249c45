"""Filling tiles, which are (panels, rows, LANES): the distances from the rows to some candidates."""

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.lanes import transposed
from chimod_server.devices.cpu.vector import (
    I64,
    Buffer,
    Code,
    Value,
    vector_code,
)
from chimod_server.devices.cpu.vector_kernel import vector_kernel
from chimod_server.numerics.pair_distances import SIDE, dense_square
from clio_client.contract.blocks import Array

LANES = SIDE  # whatever the machine: which swap is made depends on which candidates are weighed together


@vector_code()
def _measure(code: Code, points: Buffer, count: Value, formula: Value, panel: Buffer, out: Buffer) -> None:
    with code.loop(0, count, SIDE) as at:
        dense_square(points.after(at).__getitem__, panel.shape[0], formula, panel, out.after(at))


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
