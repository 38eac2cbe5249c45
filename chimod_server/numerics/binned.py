"""Sums of float64 values of any sign and size that do not depend on the order of their terms.

Bit places are divided into fixed bins of 32. A sum keeps an int64 digit for each of three bins: the highest
that any of its terms has reached, and the two below. What a term has in lower bins is dropped, whether the
term comes early or late, and that is less than 2**-64 of the largest term. A sum takes 2**31 terms.

Unlike the exact sums of `limbs.py`, these need no bound on their terms in advance.
"""

import math

import numpy as np

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.vector import F64, I64, VECTOR_BYTES, Buffer, Code, Value, vector_code
from chimod_server.numerics.elementary import BIAS, FRACTION_BITS, ROUNDER, ROUNDER_BITS
from clio_client.contract.blocks import Array

BIN_BITS, DIGITS = 32, 3
LAST_BIN = 63  # of terms from 2**993 up, infinity and NaN; a sum that reaches it has overflowed
SUM_BYTES = 8 * (DIGITS + 1)
STRIP = VECTOR_BYTES // 8
PADDING = 8  # lets a vector of any machine's width start at the last sum


def new_sums(count: int) -> Array:
    """Zeros, as (1 + DIGITS, count + PADDING): each sum's highest bin, and its digits from that bin down."""
    return np.zeros((1 + DIGITS, count + PADDING), np.int64)


def add_terms(terms: Buffer, count: Value, sums: Buffer, first: Value) -> None:
    """Add `terms[i]` to sum number `first + i`, for each i below `count`."""
    for at, live in terms.code.padded_strips(count, STRIP):
        term = terms.load(at, STRIP, live)
        own_bin = (abs(term).view(I64) >> FRACTION_BITS) >> (BIN_BITS.bit_length() - 1)
        old = sums[0].load(first + at, STRIP)
        top = own_bin.max(old)
        rest = term * ((top * -BIN_BITS + 2 * BIAS) << FRACTION_BITS).view(F64)  # in units of the top bin
        digits = []
        for _ in range(DIGITS):
            whole = rest.call("trunc")
            digits.append((whole + ROUNDER).view(I64) - ROUNDER_BITS)
            rest = (rest - whole) * 2.0**BIN_BITS
        _add_digits(sums, first + at, top, digits)


def _digits(sums: Buffer, at: Value, top: Value) -> list[Value]:
    """The digits of some sums from bin `top` down, which is at or above their own highest."""
    rise = top - sums[0].load(at, STRIP)
    held = [sums[1 + place].load(at, STRIP) for place in range(DIGITS)]
    digits = [top.like(0)] * DIGITS
    for place in range(DIGITS):
        for bins in range(place + 1):
            digits[place] = rise.equals(bins).where(held[place - bins], digits[place])
    return digits


def _add_digits(sums: Buffer, at: Value, top: Value, digits: list[Value]) -> None:
    for place, (old, new) in enumerate(zip(_digits(sums, at, top), digits, strict=True)):
        sums[1 + place].store(at, old + new)
    sums[0].store(at, top)


@vector_code()
def _emit_merge(code: Code, sums: Buffer, others: Buffer) -> None:
    with code.loop(0, sums.shape[1] - PADDING, STRIP) as at:
        top = sums[0].load(at, STRIP).max(others[0].load(at, STRIP))
        _add_digits(sums, at, top, _digits(others, at, top))


@kernel
def merge_sums(sums: Array, others: Array) -> None:
    """Add `others` to `sums`."""
    _emit_merge(sums, others)


def values_of(sums: Array) -> Array:
    """As float64. Raises OverflowError if any has overflowed."""
    values = np.empty(sums.shape[1] - PADDING)
    if _write_values(sums, values) == LAST_BIN:
        raise OverflowError("a binned sum has overflowed")
    return values


@kernel
def _write_values(sums: Array, values: Array) -> int:
    """Returns the highest bin of any sum."""
    highest = 0
    for at in range(len(values)):
        total = 0.0
        for place in range(DIGITS, 0, -1):
            total = total * 2.0**-BIN_BITS + sums[place, at]
        values[at] = math.ldexp(total, sums[0, at] * BIN_BITS - BIAS)
        highest = max(highest, sums[0, at])
    return highest
