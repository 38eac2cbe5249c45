"""Rows that are held in a narrow type, as the floats that kernels read. No value changes."""

from dataclasses import replace
from typing import Any

import numpy as np

from chimod_server.devices.cpu.jit import frozen, kernel, part
from chimod_server.devices.cpu.vector import F32, I8, I16, I32, VECTOR_BYTES, Buffer, Code, Value, vector_code
from clio_client.contract.blocks import NARROW_TYPES, Array, Csr, is_narrow

WIDENED_BYTES = 2 << 20  # in one block: it stays in cache, and is long enough to hide the Python around it


def widened(values: Any, dtype: np.dtype[Any]) -> Any:
    """An array or a `Csr` of any numbers as aligned floats in C order, copied only if need be."""
    if isinstance(values, Csr):
        return replace(values, data=values.data.astype(dtype, copy=False))
    if not is_narrow(values.dtype):
        return values if values.dtype == dtype and is_laid_out(values) else values.astype(dtype, order="C")
    out, raw = np.empty(values.shape, np.float32), np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    _widen_all(type_number(values.dtype), frozen(raw), out.reshape(-1))
    return out.astype(dtype, copy=False)


def is_laid_out(values: Array) -> bool:
    return values.flags.c_contiguous and values.flags.aligned


def type_number(dtype: np.dtype[Any]) -> int:
    """A kernel is told the type at run time, so that one compiled form serves them all."""
    return NARROW_TYPES.index(dtype.type.__name__)


@kernel
def _widen_all(number: int, raw: Array, out: Array) -> None:
    widen(number, raw, out)


@part
def widen(number: int, raw: Array, out: Array) -> None:
    """Fill `out`, which is flat float32, from the bytes of as many values of this `type_number`."""
    _widen(number, raw, out)


@vector_code()
def _widen(code: Code, number: Value, raw: Buffer, out: Buffer) -> None:
    for each, name in enumerate(NARROW_TYPES):
        kind = I8 if name.endswith("8") else I16
        with code.when(number.equals(each)):
            for at, lanes in code.strips(out.shape[0], VECTOR_BYTES // 4):
                size = kind.width // 8
                bits = raw.load(at * size, lanes * size).view(kind)
                out.store(at, _as_float(name, bits))


def _as_float(name: str, bits: Value) -> Value:
    words = bits.to(I32)
    if name == "bfloat16":
        return (words << 16).view(F32)
    if name == "float16":
        return _from_half(words)
    return (words & (1 << bits.kind.width) - 1 if name.startswith("u") else words).to(F32)


def _from_half(words: Value) -> Value:
    """By integer arithmetic, since not every processor has an instruction for it."""
    rebias, top_exponent = (127 - 15) << 23, 0x1F << 23
    moved = (words & 0x7FFF) << 13
    exponent, normal = moved & top_exponent, moved + rebias
    normal = exponent.equals(top_exponent).where(normal + rebias, normal)  # infinity and NaN
    # A subnormal is read as 2**-14 * (1 + its fraction), and the 1 is then taken off, which is exact.
    subnormal = ((normal + (1 << 23)).view(F32) - 2.0**-14).view(I32)
    return (exponent.equals(0).where(subnormal, normal) | (words >> 15) << 31).view(F32)
