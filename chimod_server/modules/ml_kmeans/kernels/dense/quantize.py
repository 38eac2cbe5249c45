"""Rows and centroids as small integers."""

from typing import Any

import numpy as np

from chimod_server.devices.cpu.memory import reused
from chimod_server.devices.cpu.vector import F32, I32, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import INT8_BIAS, Direct, Int8, Quantizer
from chimod_server.modules.ml_kmeans.kernels.dense.records import (
    HEADER,
    NORM,
    OFFSET,
    RESIDUAL,
    SCALES,
    UNIT,
    Quantized,
)
from chimod_server.modules.ml_kmeans.kernels.error import FLOOR, ROUNDOFF

COLUMNS = 32  # at a time: two vectors or more, so that one total does not wait for itself


def quantized_words(quantizer: Quantizer, dims: int) -> int:
    """The int32 words in one quantized vector."""
    if isinstance(quantizer, Direct):
        return 0
    step = quantizer.words_a_step()
    return HEADER + -(-dims // (quantizer.columns_a_word() * step)) * step


def new_quantized(quantizer: Quantizer, count: int, dims: int, spare: int = 0) -> Quantized:
    words = reused((count, quantized_words(quantizer, dims)), np.int32, spare)
    scales = reused((SCALES, count), np.float32, spare)
    scales[NORM : RESIDUAL + 1] = 0
    return Quantized(words, scales)


def length_error(dims: Value) -> Value:
    """G: the relative error of a squared length as `quantize` finds it, and of a score's last few steps."""
    return ((dims >> 4) + 24).to(F32) * (1.02 * ROUNDOFF)


@vector_code(separate=True)
def quantize_rows(code: Code, view: Any, count: Value, tile: Any) -> None:
    """Those that are chosen."""
    with code.loop(0, count) as i:
        row, ahead = tile.chosen.load(i), view.rows[tile.chosen.load(i + 2)]
        quantize.emit(code, view.quantizer, view.rows[row], view.panels.origin, view.quantized, row, ahead)


@vector_code()
def quantize(
    code: Code, quantizer: Quantizer, vector: Buffer, origin: Buffer, quantized: Any, at: Value, ahead: Buffer
) -> None:
    """Write `vector` as number `at`, and meanwhile fetch `ahead`, which is to be quantized soon."""
    if isinstance(quantizer, Direct):
        return
    dims, words = vector.shape[0], quantized.words[at]
    squares, peak, whole_sum, whole_squares, residual_squares = (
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
        whole_sum.value += whole
        add_square(whole_squares, whole)
        add_square(residual_squares, scaled - whole)

    # A unit that keeps the vector's own length lets both forms of the error bound hold at once.
    whole_length = whole_squares.value.total().call("sqrt")
    residual = (residual_squares.value.total().call("sqrt") + abs(whole_length - length * scale)) / scale
    for which, value in (UNIT, length / whole_length.max(1)), (NORM, norm):
        quantized.scales[which].store(at, value)
        words.store(which, value)
    quantized.scales[RESIDUAL].store(at, residual * 1.02 + length * length_error(dims) * 2 + 2 * FLOOR)
    if isinstance(quantizer, Int8):
        quantized.scales[OFFSET].store(at, whole_sum.value.total() * -INT8_BIAS)
