"""Steps on one row. Splitting and routing share its distances to two pivots, so they always agree."""

from numba import types

from chimod_server.devices.cpu.lanes import WIDE_LANES, totals_of
from chimod_server.devices.cpu.vector import F64, Buffer, Code, Value, Variable, vector_code

STRIP_BYTES = 64  # whatever the machine, so that every machine adds the same terms in the same order


def emit_squares(code: Code, row: Buffer, left: Buffer, right: Buffer) -> tuple[Value, Value]:
    """The squared distance to each pivot, worked out in the pivots' type and returned as float64."""
    lanes, dims = STRIP_BYTES // left.item_bytes, row.shape[0]

    def zeros(width: int) -> list[Variable]:
        return [Variable(code.constant(left.kind, 0, width)) for _ in range(2)]

    def add(totals: list[Variable], column: Value, mask: Value | None = None) -> None:
        for pivot, total in zip((left, right), totals, strict=True):
            width = total.value.lanes
            gap = row.load(column, width, mask).to(left.kind) - pivot.load(column, width, mask)
            total.value = gap.call("fma", gap, total.value)

    totals, whole = zeros(lanes), dims & -4 * lanes
    with code.when(~whole.equals(0)):  # four strips at a time hide the latency of the additions
        wide = zeros(4 * lanes)
        with code.loop(0, whole, 4 * lanes) as column:
            add(wide, column)
        for total, each in zip(totals, wide, strict=True):
            a, b, c, d = (each.value.shuffled(range(i * lanes, (i + 1) * lanes)) for i in range(4))
            total.value = (a + b) + (c + d)
    for column, mask in code.masked_strips(dims - whole, lanes):
        add(totals, whole + column, mask)
    both = totals_of([total.value for total in totals])
    return both.to(F64).lane(0), both.to(F64).lane(1)


@vector_code(types.UniTuple(types.float64, 2))
def squares_to_both(code: Code, row: Buffer, left: Buffer, right: Buffer) -> Value:
    return code.tuple_of(*emit_squares(code, row, left, right))


@vector_code()
def copy_row(code: Code, source: Buffer, target: Buffer) -> None:
    for column, lanes in code.strips(source.shape[0], WIDE_LANES):
        target.store(column, source.load(column, lanes))
