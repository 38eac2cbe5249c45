"""The integer code of a row or a centroid."""

from typing import Any

import numpy as np

from chimod_server.devices.cpu.memory import reused
from chimod_server.devices.cpu.vector import F32, I32, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import INT8_BIAS, Direct, Int8, Quantizer
from chimod_server.modules.ml_kmeans.kernels.dense.records import (
    FACTS,
    HEADER,
    NORM,
    OFFSET,
    RESIDUAL,
    UNIT,
    Codes,
)
from chimod_server.modules.ml_kmeans.kernels.error import FLOOR, ROUNDOFF

COLUMNS = 32  # at a time: two vectors or more, so that one total does not wait for itself


def code_words(quantizer: Quantizer, dims: int) -> int:
    """The int32 words in one code."""
    if isinstance(quantizer, Direct):
        return 0
    step = quantizer.words_a_step()
    return HEADER + -(-dims // (quantizer.columns_a_word() * step)) * step


def new_codes(quantizer: Quantizer, count: int, dims: int, spare: int = 0) -> Codes:
    words = reused((count, code_words(quantizer, dims)), np.int32, spare)
    facts = reused((FACTS, count), np.float32, spare)
    facts[NORM : RESIDUAL + 1] = 0
    return Codes(words, facts)


def length_error(dims: Value) -> Value:
    """G: the relative error of a squared length as `encode` finds it, and of a score's last few steps."""
    return ((dims >> 4) + 24).to(F32) * (1.02 * ROUNDOFF)


@vector_code(separate=True)
def encode_rows(code: Code, view: Any, count: Value, tile: Any) -> None:
    """Those that are chosen."""
    with code.loop(0, count) as i:
        row, ahead = tile.chosen.load(i), view.rows[tile.chosen.load(i + 2)]
        _encode(code, view.quantizer, view.rows[row], view.coded.origin, view.codes, row, ahead)


def _encode(
    code: Code, quantizer: Quantizer, vector: Buffer, origin: Buffer, codes: Any, at: Value, ahead: Buffer
) -> None:
    """Write `vector` as code number `at`, and meanwhile fetch `ahead`, which is to be encoded soon."""
    if isinstance(quantizer, Direct):
        return
    dims, words = vector.shape[0], codes.words[at]
    squares, peak, code_sum, code_squares, residual_squares = (
        Variable(code.constant(F32, 0, COLUMNS)) for _ in range(5)
    )

    def centred(column: Value, mask: Value | None) -> Value:
        return (vector.load(column, COLUMNS, mask) - origin.load(column, COLUMNS, mask)).to(F32)

    def add_square(total: Variable, value: Value) -> None:
        total.value = value.call("fmuladd", value, total.value)

    for column, mask in code.masked_strips(dims, COLUMNS):
        add_square(squares, value := centred(column, mask))
        peak.value = peak.value.max(abs(value))
    norm = squares.value.total()
    length = norm.call("sqrt")
    scale = quantizer.scale(length.max(FLOOR), peak.value.folded(Value.max).max(FLOOR))
    for column, mask in code.masked_strips(dims, COLUMNS):
        ahead.prefetch(column, COLUMNS)
        scaled = centred(column, mask) * scale
        whole = scaled.call("rint")
        items = whole.to(I32) + INT8_BIAS * isinstance(quantizer, Int8)
        packed, word = items.to(quantizer.item()).view(I32), column / quantizer.columns_a_word() + HEADER
        words.store(word, packed, mask and code.counting(packed.lanes) < (words.shape[0] - word).to(I32))
        code_sum.value += whole
        add_square(code_squares, whole)
        add_square(residual_squares, scaled - whole)

    # A unit that gives the code the vector's own length lets both forms of the error bound hold at once.
    code_length = code_squares.value.total().call("sqrt")
    residual = (residual_squares.value.total().call("sqrt") + abs(code_length - length * scale)) / scale
    for fact, value in (UNIT, length / code_length.max(1)), (NORM, norm):
        codes.facts[fact].store(at, value)
        words.store(fact, value)
    codes.facts[RESIDUAL].store(at, residual * 1.02 + length * length_error(dims) * 2 + 2 * FLOOR)
    if isinstance(quantizer, Int8):
        codes.facts[OFFSET].store(at, code_sum.value.total() * -INT8_BIAS)


encode = vector_code()(_encode)
