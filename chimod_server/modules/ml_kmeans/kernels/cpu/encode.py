"""The int16 copy of a row or a centroid."""

from __future__ import annotations

from typing import Any

from chimod_server.devices.cpu.vector import F32, I16, I32, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.cpu.records import NORM, RESIDUAL, UNIT
from chimod_server.modules.ml_kmeans.kernels.error import FLOOR, ROUNDOFF

LENGTH = 32700.0  # of every code: no value overflows int16, and no product of two codes overflows int32
LANES = 16


def code_words(dims: int) -> int:
    """The int32 words in one code."""
    return -(-dims // LANES) * LANES // 2


def length_error(dims: Value) -> Value:
    """G: the relative error of a squared length as `encode` finds it, and of a score's last few steps."""
    return ((dims >> 4) + 24).to(F32) * (1.02 * ROUNDOFF)


@vector_code()
def encode(code: Code, vector: Buffer, origin: Buffer, codes: Any, at: Value) -> None:
    """Write `vector` as code number `at`."""
    dims, words = vector.shape[0], codes.words[at]
    squares, code_squares, residual_squares = (Variable(code.constant(F32, 0, LANES)) for _ in range(3))

    def centred(column: Value, mask: Value | None) -> Value:
        return (vector.load(column, LANES, mask) - origin.load(column, LANES, mask)).to(F32)

    def add_square(total: Variable, value: Value) -> None:
        total.value = value.call("fmuladd", value, total.value)

    for column, mask in code.masked_strips(dims, LANES):
        add_square(squares, centred(column, mask))
    norm = squares.value.total()
    length = norm.call("sqrt")
    scale = code.constant(F32, LENGTH) / length.max(FLOOR)
    for column, mask in code.masked_strips(dims, LANES):
        scaled = centred(column, mask) * scale
        whole = scaled.call("rint")
        words.store(column >> 1, whole.to(I32).to(I16))
        add_square(code_squares, whole)
        add_square(residual_squares, scaled - whole)

    # A unit that gives the code the vector's own length lets both forms of the error bound hold at once.
    code_length = code_squares.value.total().call("sqrt")
    residual = (residual_squares.value.total().call("sqrt") + abs(code_length - length * scale)) / scale
    codes.facts[UNIT].store(at, length / code_length.max(1))
    codes.facts[NORM].store(at, norm)
    codes.facts[RESIDUAL].store(at, residual * 1.02 + length * length_error(dims) * 2 + 2 * FLOOR)
