"""Distances between pairs of dense rows, a square at a time, for methods that need every pair.

A distance adds its terms in column order, in the panel's type. So it has the same bits from either end, and
on every machine.
"""

from collections.abc import Callable, Iterator

from chimod_server.devices.cpu.vector import VECTOR_BYTES, Buffer, Code, Value, Variable

SIDE = 16  # rows along each side of a square
TOTALS = 8  # vectors of sums that stay in registers
# Between unit rows, the squared distance is twice the cosine distance.
EUCLIDEAN, COSINE, CITYBLOCK = range(3)
FORMULAS = {"euclidean": EUCLIDEAN, "cosine": COSINE, "cityblock": CITYBLOCK}


def each_power(code: Code, formula: Value) -> Iterator[bool]:
    """Yields whether terms are squared, inside the run-time branch where that holds."""
    with code.either(formula.equals(CITYBLOCK)) as branches:
        for branch, squared in zip(branches, (False, True), strict=True):
            with branch:
                yield squared


def add_term(total: Variable, gap: Value, squared: bool) -> None:
    total.value = gap.call("fma", gap, total.value) if squared else total.value + abs(gap)


def take_roots(formula: Value, square: Buffer) -> None:
    with square.code.when(formula.equals(EUCLIDEAN)), square.code.loop(0, SIDE) as line:
        square[line].store(0, square[line].load(0, SIDE).call("sqrt"))


def dense_square(
    row: Callable[[Value], Buffer], dims: Value, formula: Value, panel: Buffer, square: Buffer
) -> None:
    """`square[i]` gets the distances from `row(i)` to the rows in `panel`, which is (dims, SIDE)."""
    code, lanes = panel.code, min(SIDE, 2 * VECTOR_BYTES // panel.item_bytes)
    height = TOTALS * VECTOR_BYTES // (lanes * panel.item_bytes)
    for squared in each_power(code, formula):
        with code.loop(0, SIDE, lanes) as lane, code.loop(0, SIDE, height) as line:
            rows = [row(line + i) for i in range(height)]
            totals = [Variable(code.constant(panel.kind, 0, lanes)) for _ in rows]
            with code.loop(0, dims) as column:
                others = panel.load(column * SIDE + lane, lanes)
                for each, total in zip(rows, totals, strict=True):
                    add_term(total, others - each.load(column).to(panel.kind), squared)
            for i, total in enumerate(totals):
                square[line + i].store(lane, total.value)
    take_roots(formula, square)
