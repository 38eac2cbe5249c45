"""What splitting and routing ask of a row. Both use the same distances, so they always agree.

`rows` is a dense array or a `CsrView`, and a kernel is compiled for each.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numba import types

from chimod_server.devices.cpu.jit import frozen, kernel
from chimod_server.devices.cpu.vector import F64, I1, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans import emit_squares
from chimod_server.numerics.csr_view import CsrView, csr_view
from chimod_server.numerics.row_sums import PADDING, add_values, move_row
from clio_client.contract.blocks import Array, Block, Csr

AHEAD = 4  # rows between the one that is added and the one that is fetched


def rows_of(block: Block) -> Array | CsrView:
    rows: Array | CsrView = csr_view(block.values) if isinstance(block.values, Csr) else frozen(block.values)
    return rows


@contextmanager
def _each_stored(code: Code, rows: Any, row: Value) -> Iterator[tuple[Value, Value]]:
    """The columns and values of a sparse row."""
    with code.loop(rows.starts.load(row), rows.starts.load(row + 1)) as at:
        yield code.index(rows.columns.load(at)), rows.data.load(at).to(F64)


@kernel
def write_squared_norms(pivots: Array, norms: Array) -> None:
    """Only sparse rows need them. Two are added at a time, as each addition waits for the one before it."""
    for at in range(0, len(pivots), 2):
        other, first, second = min(at + 1, len(pivots) - 1), 0.0, 0.0
        for column in range(pivots.shape[1]):
            first += (1.0 * pivots[at, column]) * pivots[at, column]
            second += (1.0 * pivots[other, column]) * pivots[other, column]
        norms[at], norms[other] = first, second


@vector_code(types.boolean)
def is_sparse(code: Code, rows: Any) -> Value:
    return code.constant(I1, not isinstance(rows, Buffer))


def _sparse_square(code: Code, rows: Any, row: Value, pivot: Buffer, norm: Value) -> Value:
    """Columns that the row lacks add the rest of the pivot's squared norm: exactly 0 if there are none."""
    gaps, covered = Variable(code.constant(F64, 0)), Variable(code.constant(F64, 0))
    with _each_stored(code, rows, row) as (column, value):
        other = pivot.load(column).to(F64)
        gaps.value += (value - other) * (value - other)
        covered.value += other * other
    return gaps.value + (norm - covered.value).max(0)


@vector_code(types.UniTuple(types.float64, 2))
def squares(
    code: Code, rows: Any, row: Value, pivots: Buffer, norms: Buffer, left: Value, right: Value
) -> Value:
    """The row's squared distances to two of the pivots."""
    if isinstance(rows, Buffer):
        return code.tuple_of(*emit_squares(code, rows[row], pivots[left], pivots[right]))
    return code.tuple_of(
        *(_sparse_square(code, rows, row, pivots[at], norms.load(at)) for at in (left, right))
    )


@vector_code()
def add_to_float_sum(code: Code, rows: Any, row: Value, weight: Value, sums: Buffer) -> None:
    """`sums` is float64, and padded."""
    if isinstance(rows, Buffer):
        for column, mask in code.masked_strips(rows.shape[1], PADDING):
            values = rows[row].load(column, PADDING, mask).to(F64)
            sums.store(column, values.call("fma", weight, sums.load(column, PADDING)))
    else:
        with _each_stored(code, rows, row) as (column, value):
            sums.store(column, value.call("fma", weight, sums.load(column)))


@vector_code()
def add_to_exact_sum(
    code: Code, rows: Any, row: Value, weight: Value, magic: Buffer, sums: Buffer, to: Value
) -> None:
    if isinstance(rows, Buffer):
        move_row(rows[row], weight, magic, sums, to, code.index(-1), rows[row + AHEAD])
    else:
        with _each_stored(code, rows, row) as (column, value):
            add_values(value * weight, column, magic, sums, to, code.index(-1))


@vector_code()
def copy_to(code: Code, rows: Any, row: Value, pivot: Buffer) -> None:
    is_dense = isinstance(rows, Buffer)
    with code.loop(0, pivot.shape[0]) as column:
        pivot.store(
            column, rows[row].load(column).to(pivot.kind) if is_dense else code.constant(pivot.kind, 0)
        )
    if not is_dense:
        with _each_stored(code, rows, row) as (column, value):
            pivot.store(column, value.to(pivot.kind))
