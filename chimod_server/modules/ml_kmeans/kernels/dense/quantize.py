"""Rows and centroids as small integers."""

from typing import Any

import numpy as np

from chimod_server.devices.cpu.lanes import REGISTER_LANES, folds_of, scatter, totals_of
from chimod_server.devices.cpu.memory import reused
from chimod_server.devices.cpu.vector import F32, I32, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.dense.picks import lead_for
from chimod_server.modules.ml_kmeans.kernels.dense.projection import Projection
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import INT8_BIAS, Direct, Int8, Int16, Quantizer
from chimod_server.modules.ml_kmeans.kernels.dense.records import (
    BATCH,
    HEADER,
    NORM,
    OFFSET,
    RESIDUAL,
    SCALES,
    UNIT,
    Quantized,
)
from chimod_server.modules.ml_kmeans.kernels.error import FLOOR, ROUNDOFF

COLUMNS = 32  # at a time, of all the vectors, so that one total does not wait for itself
TOGETHER = 4  # rows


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
    return ((dims >> 2) + 24).to(F32) * (1.02 * ROUNDOFF)


@vector_code(separate=True)
def quantize_rows(code: Code, view: Any, count: Value, tile: Any) -> None:
    """Those that are chosen."""
    lead = lead_for(view.rows, TOGETHER, BATCH - TOGETHER)
    with code.loop(0, count, TOGETHER) as at:
        picks, coming = (
            [tile.chosen.after(first).load(i) for i in range(TOGETHER)] for first in (at, at + lead)
        )
        rows, ahead = ([view.rows[pick] for pick in each] for each in (picks, coming))
        quantize_for(view.quantizer, rows, view.panels, view.quantized, picks, ahead)


def quantize_for(
    quantizer: Quantizer,
    vectors: list[Buffer],
    panels: Any,
    quantized: Any,
    places: list[Value],
    ahead: list[Buffer],
) -> None:
    origin, code = panels.origin, vectors[0].code
    if not isinstance(quantizer, Int16):
        _quantize_some(quantizer, vectors, origin, origin.shape[0], quantized, places, ahead)
        return
    with code.either(panels.axes.shape[1].equals(0)) as (whole, projected):
        with whole:
            _quantize_some(quantizer, vectors, origin, origin.shape[0], quantized, places, ahead)
        with projected:
            projection = Projection(vectors, origin, panels.axes, ahead)
            _quantize_some(
                quantizer, projection.coordinates, None, panels.axes.shape[1], quantized, places, ahead
            )
            projection.restore(quantized, places, length_error(origin.shape[0]))


@vector_code()
def quantize(
    code: Code, quantizer: Quantizer, vector: Buffer, origin: Buffer, quantized: Any, at: Value, ahead: Buffer
) -> None:
    """Write `vector` as number `at`, and meanwhile fetch `ahead`, which is to be quantized soon."""
    _quantize_some(quantizer, [vector], origin, origin.shape[0], quantized, [at], [ahead])


def _quantize_some(
    quantizer: Quantizer,
    vectors: list[Buffer],
    origin: Buffer | None,
    dims: Value,
    quantized: Any,
    places: list[Value],
    ahead: list[Buffer],
) -> None:
    if isinstance(quantizer, Direct):
        return
    code, lanes = vectors[0].code, max(REGISTER_LANES, COLUMNS // len(vectors))
    words = [quantized.words[place] for place in places]
    squares, peaks, whole_sums, whole_squares, residual_squares = (
        [Variable(code.constant(F32, 0, lanes)) for _ in vectors] for _ in range(5)
    )

    def centred(i: int, column: Value, mask: Value | None) -> Value:
        values = vectors[i].load(column, lanes, mask)
        return (values - origin.load(column, lanes, mask)).to(F32) if origin else values

    def add_square(total: Variable, value: Value) -> None:
        total.value = value.call("fmuladd", value, total.value)

    def totals(each: list[Variable]) -> Value:
        return totals_of([total.value for total in each])

    for column, mask in code.masked_strips(dims, lanes):
        for i in range(len(vectors)):
            add_square(squares[i], value := centred(i, column, mask))
            peaks[i].value = peaks[i].value.max(abs(value))
    peak = folds_of([each.value for each in peaks], Value.max)
    length = (norm := totals(squares)).call("sqrt")
    scale = quantizer.scale(length.max(FLOOR), peak.max(FLOOR))
    for column, mask in code.masked_strips(dims, lanes):
        word = column / quantizer.columns_a_word() + HEADER
        for i in range(len(vectors)):
            ahead[i].prefetch(column, lanes)
            scaled = centred(i, column, mask) * scale.lane(i)
            whole = scaled.call("rint")
            packed = (whole.to(I32) + INT8_BIAS * isinstance(quantizer, Int8)).to(quantizer.item()).view(I32)
            words[i].store(
                word, packed, mask and code.counting(packed.lanes) < (words[i].shape[0] - word).to(I32)
            )
            whole_sums[i].value += whole
            add_square(whole_squares[i], whole)
            add_square(residual_squares[i], scaled - whole)

    # A unit that keeps the vector's own length lets both forms of the error bound hold at once.
    whole_length = totals(whole_squares).call("sqrt")
    residual = (totals(residual_squares).call("sqrt") + abs(whole_length - length * scale)) / scale
    for which, values in (UNIT, length / whole_length.max(1)), (NORM, norm):
        scatter(quantized.scales[which], places, values)
        for i, each in enumerate(words):
            each.store(which, values.lane(i))
    scatter(quantized.scales[RESIDUAL], places, residual * 1.02 + length * length_error(dims) * 2 + 2 * FLOOR)
    if isinstance(quantizer, Int8):
        scatter(quantized.scales[OFFSET], places, totals(whole_sums) * -INT8_BIAS)
