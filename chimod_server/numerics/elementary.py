"""`exp` and `log` of float64 vectors, within 3 units in the last place and with the same bits everywhere.

The C library's and NumPy's differ from one machine to the next. These use only IEEE operations.
"""

import math
from collections.abc import Sequence

import numpy as np

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.vector import F64, I64, Buffer, Code, Value, vector_code
from clio_client.contract.blocks import Array

LEAST_EXPONENT = -708.0  # below it `exp` gives 0, where the true value is about to become subnormal
LARGEST_EXPONENT = 709.0
# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
LN2_HIGH, LN2_LOW = float.fromhex("0x1.62e42fee00000p-1"), float.fromhex("0x1.a39ef35793c76p-33")
LOG2_E = float.fromhex("0x1.71547652b82fep0")
# Adding this rounds to a whole number, which can then be read from the low bits of the sum.
ROUNDER = 1.5 * 2.0**52
ROUNDER_BITS = int(np.float64(ROUNDER).view(np.int64))
ROOT_HALF_BITS = int(np.sqrt(0.5).view(np.int64))
BIAS, FRACTION_BITS = 1023, 52  # of a float64

# Each series stops where the next term is below 2**-57 of the sum.
EXP_SERIES = tuple(1 / math.factorial(power) for power in range(14))
ATANH_SERIES = tuple(2 / (2 * power + 3) for power in range(10))


def exp(x: Value) -> Value:
    """For x from minus infinity to LARGEST_EXPONENT: 2**n * exp(r), where r = x - n ln 2 is below 0.35."""
    shifted = x.call("fma", LOG2_E, ROUNDER)
    n = shifted - ROUNDER
    r = n.call("fma", -LN2_LOW, n.call("fma", -LN2_HIGH, x))
    power = ((shifted.view(I64) + BIAS) << FRACTION_BITS).view(F64)
    return (x < LEAST_EXPONENT).where(x.like(0), _polynomial(EXP_SERIES, r) * power)


def log(x: Value) -> Value:
    """For finite x from 0 up: n ln 2 + 2 atanh((f - 1) / (f + 1)), where f = x / 2**n is near 1."""
    subnormal = x < 2.0**-1022
    bits = subnormal.where(x * 2.0**64, x).view(I64)
    biased = (bits + ((BIAS << FRACTION_BITS) - ROOT_HALF_BITS)) >> FRACTION_BITS
    f = (bits - ((biased - BIAS) << FRACTION_BITS)).view(F64)
    n = (biased + (ROUNDER_BITS - BIAS)).view(F64) - subnormal.where(x.like(ROUNDER + 64), ROUNDER)
    s = (f - 1) / (f + 1)
    square = s * s
    small = (s * square).call("fma", _polynomial(ATANH_SERIES, square), n * LN2_LOW)
    return x.equals(0).where(x.like(-math.inf), n.call("fma", LN2_HIGH, s.call("fma", 2, small)))


def _polynomial(coefficients: Sequence[float], x: Value) -> Value:
    total = x.like(coefficients[-1]).spread(x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = total.call("fma", x, coefficient)
    return total


@vector_code()
def _emit_logs(code: Code, values: Buffer) -> None:
    with code.loop(0, values.shape[0]) as at:
        values.store(at, log(values.load(at, 1)))


@kernel
def _take_logs(values: Array) -> None:
    _emit_logs(values)


def logs(values: Array | float) -> Array:
    """`log` of each value, for use outside a kernel."""
    found = np.array(values, np.float64, order="C")
    _take_logs(found.reshape(-1))
    return found
