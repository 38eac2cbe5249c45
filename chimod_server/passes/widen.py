"""Rows that are held in a narrow type, as the floats that kernels read. No value changes."""

from dataclasses import replace
from typing import Any

import numpy as np
from llvmlite import ir

from chimod_server.devices.cpu.jit import frozen, kernel
from chimod_server.devices.cpu.vector import (
    F32,
    HAS_HALF_FLOATS,
    I8,
    I16,
    I32,
    I64,
    VECTOR_BYTES,
    Buffer,
    Code,
    Value,
    vector_code,
)
from clio_client.contract.blocks import NARROW_TYPES, Array, Csr, is_narrow

WIDENED_BYTES = 2 << 20  # in one block: it stays in cache, and is long enough to hide the Python around it
LANES = VECTOR_BYTES // 4
ROW_VALUES = 32  # going to a row that is picked costs about as much as widening this many values
AHEAD = 8  # picks, to hide the latency of memory
PREFETCH_BYTES = 2048  # the same when all rows are widened
LAID_OUT = 0x101  # NumPy's flags for C order and alignment, which are quicker to test together

_NO_PICKS = np.zeros(AHEAD + 1, np.int32)


def widened(values: Any, dtype: np.dtype[Any]) -> Any:
    """An array or a `Csr` of any numbers as aligned floats in C order, copied only if need be."""
    if isinstance(values, Csr):
        return replace(values, data=values.data.astype(dtype, copy=False))
    if not is_narrow(values.dtype):
        return values if values.dtype == dtype and is_laid_out(values) else values.astype(dtype, order="C")
    out = np.empty(values.shape, dtype)
    _widen_all(type_number(values.dtype), bytes_of(values), out, _NO_PICKS)
    return out


def is_laid_out(values: Array) -> bool:
    return values.flags.num & LAID_OUT == LAID_OUT


def bytes_of(rows: Array) -> Array:
    """(rows, bytes in a row), read-only."""
    raw: Array = frozen(np.ascontiguousarray(rows).view(np.uint8))
    return raw


def type_number(dtype: np.dtype[Any]) -> int:
    """A kernel is told the type at run time, so that one compiled form serves them all."""
    return NARROW_TYPES.index(dtype.type.__name__)


@kernel
def _widen_all(number: int, raw: Array, out: Array, no_picks: Array) -> None:
    widen_rows(number, raw, out, no_picks, len(raw))


@vector_code(separate=True)
def widen_rows(code: Code, number: Value, raw: Buffer, out: Buffer, picks: Buffer, count: Value) -> None:
    """Write at least `count` picked rows of `raw`, which has this `type_number`, to the same rows of `out`.

    A `count` of all the rows needs no picks. Otherwise `picks` must be readable for AHEAD items further.
    """
    dims = out.shape[1]
    total, count = raw.shape[0] * dims, count.min(raw.shape[0])
    every = total <= count * (dims + ROW_VALUES)
    # A row's last vector runs on into the next row, which is harmless, and quicker than a mask.
    runs, span = every.where(count.min(1), count), every.where(total, dims + LANES - 1 & -LANES)
    for each, name in enumerate(NARROW_TYPES):
        kind = I8 if name.endswith("8") else I16
        size = kind.width // 8
        with code.when(number.equals(each)), code.loop(0, runs) as run:
            start = (~every).where(picks.load(run).to(I64) * dims, 0)
            ahead = (~every).where(picks.load(run + AHEAD).to(I64) * dims * size, PREFETCH_BYTES)
            for at, lanes in code.strips(span.min(total - start), LANES):
                raw.prefetch(ahead + at * size)
                bits = raw.load((start + at) * size, lanes * size).view(kind)
                out.store(start + at, _as_float(name, bits).to(out.kind))


def _as_float(name: str, bits: Value) -> Value:
    words = bits.to(I32)
    if name == "bfloat16":
        return (words << 16).view(F32)
    if name == "float16":
        return _by_instruction(bits) if HAS_HALF_FLOATS else _from_half(words)
    return (words & (1 << bits.kind.width) - 1 if name.startswith("u") else words).to(F32)


def _by_instruction(bits: Value) -> Value:
    halves = bits.builder.bitcast(bits.ir, ir.VectorType(ir.HalfType(), bits.lanes))
    return bits.made(bits.builder.fpext(halves, ir.VectorType(F32, bits.lanes)))


def _from_half(words: Value) -> Value:
    """By integer arithmetic, for a processor that has no instruction for it."""
    rebias, top_exponent = (127 - 15) << 23, 0x1F << 23
    moved = (words & 0x7FFF) << 13
    exponent, normal = moved & top_exponent, moved + rebias
    normal = exponent.equals(top_exponent).where(normal + rebias, normal)  # infinity and NaN
    # A subnormal is read as 2**-14 * (1 + its fraction), and the 1 is then taken off, which is exact.
    subnormal = ((normal + (1 << 23)).view(F32) - 2.0**-14).view(I32)
    return (exponent.equals(0).where(subnormal, normal) | (words >> 15) << 31).view(F32)
