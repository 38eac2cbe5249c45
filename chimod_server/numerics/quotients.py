"""Dividing exact sums, with one correct rounding."""

import math
from typing import Any

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.lanes import WIDE_LANES
from chimod_server.devices.cpu.team import ALONE, Team, parallel_for
from chimod_server.devices.cpu.vector import F64, I64, Buffer, Code, Value, Variable, vector_code
from chimod_server.numerics.limbs import LOWEST_BIT, Limbs
from clio_client.contract.blocks import Array

CLUSTERS = 8  # that a thread divides at a time


def quotients(sums: Array, limbs: Limbs, divisors: Array, out: Array, team: Team = ALONE) -> Array:
    """Set `out[i]` to `sums[i] / divisors[i]`, rounded to float64 and then to its type. Skips x / 0."""
    divisors = divisors.copy()
    if not quick_quotients(team, sums, limbs.magic, divisors, out):
        digits = np.empty(len(limbs.magic) * limbs.bits // 8 + 8, np.int64)
        _long_divisions(sums, limbs.low, limbs.bits, divisors, digits, out)
    return out


@vector_code(types.int64)
def _quick_quotient(code: Code, sums: Buffer, magic: Buffer, divisor: Value, out: Buffer) -> Value:
    """Divide in twice float64's precision. Write NaN, and return non-zero, where that cannot decide."""
    undecided, inverse = Variable(code.index(0)), code.constant(F64, 1) / divisor
    for column, lanes in code.strips(out.shape[0], WIDE_LANES):
        high, low, size = (Variable(code.constant(F64, 0, lanes)) for _ in range(3))
        with code.loop(0, sums.shape[0]) as limb:
            unit = (magic.load(limb).view(I64) & -(2**52)).view(F64) * 2.0**-52
            whole = sums[limb].load(column, lanes)
            for piece in (whole & -2048, whole & 2047):  # each fits a float64
                term = piece.to(F64) * unit
                total = high.value + term
                moved = total - high.value
                low.value += (high.value - (total - moved)) + (term - moved)
                size.value += abs(term)
                high.value = total
        first = high.value * inverse
        rest = (first.call("fma", divisor * -1, high.value) + low.value) * inverse
        error = size.value.equals(0).where(size.value, (size.value * 2.0**-80 + 1e-300) * inverse + 1e-300)
        rounded = first + (rest + error)
        sure = rounded.equals(first + (rest - error))
        out.store(column, sure.where(rounded, math.nan).to(out.kind))
        undecided.value |= (~sure).mask_bits()
    return undecided.value


@kernel
def quick_quotients(team: Team, sums: Array, magic: Array, divisors: Array, out: Array) -> bool:
    """Returns whether that decided every quotient. A cluster where it did not has its divisor negated."""
    for first in parallel_for(team, len(out), CLUSTERS):
        for cluster in range(first, min(first + CLUSTERS, len(out))):
            if divisors[cluster] > 0 and _quick_quotient(
                sums[cluster], magic, divisors[cluster], out[cluster]
            ):
                divisors[cluster] *= -1
    decided = True
    for cluster in range(0 if team.call else len(out)):
        decided &= divisors[cluster] >= 0
    return decided


@kernel
def _long_divisions(sums: Any, low: int, bits: int, divisors: Array, digits: Array, out: Array) -> None:
    """Replace each NaN in `out` by the exact quotient, found a byte at a time."""
    for cluster in range(len(out)):
        fraction, exponent = math.frexp(-divisors[cluster])
        divisor = int(fraction * 2.0**53)
        for column in range(out.shape[1] if fraction > 0 else 0):
            if not math.isnan(out[cluster, column]):
                continue
            sign, carry = -1, -1
            while carry < 0:  # the bytes of the sum or, if that proves negative, of its opposite
                sign, carry = -sign, 0
                for place in range(len(digits)):
                    if place * 8 % bits == 0 and place * 8 // bits < sums.shape[1]:
                        carry += sign * sums[cluster, place * 8 // bits, column]
                    digits[place], carry = carry & 255, carry >> 8
            # Stop with two bits more than the result keeps: 53, or fewer if it is subnormal.
            place, quotient, remainder = len(digits), 0, 0
            unit = low + 8 * place - exponent + 53
            while quotient < 2**54 and unit > LOWEST_BIT - 2:
                place, unit = place - 1, unit - 8
                remainder = remainder << 8 | (digits[place] if place >= 0 else 0)
                quotient, remainder = quotient << 8 | remainder // divisor, remainder % divisor
            for lower in range(place):
                remainder |= digits[lower]
            dropped = min(max(2, LOWEST_BIT - unit), 62)
            while quotient >> dropped >= 2**53:
                dropped += 1
            odd = quotient >> dropped & 1
            quotient = ((quotient | (remainder != 0)) + (1 << (dropped - 1)) - 1 + odd) >> dropped
            out[cluster, column] = sign * math.ldexp(float(quotient), unit + dropped)
