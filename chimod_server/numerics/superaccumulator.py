"""Exact sums of float64 values of any size that are not negative, such as distances."""

import numpy as np

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.lanes import WIDE_LANES
from chimod_server.devices.cpu.vector import I64, Buffer, Code, Value, Variable, vector_code
from chimod_server.numerics.csr_view import weights_of
from chimod_server.numerics.limbs import LOWEST_BIT
from clio_client.contract.blocks import Array, Block

# An accumulator holds `sum(accumulator[i] * 2 ** (LOWEST_BIT + ACCUMULATOR_BITS * i))`. A value adds to three
# neighbouring digits.
ACCUMULATOR_BITS = 32
ACCUMULATOR_DIGITS = 68
ACCUMULATED_AT_ONCE = 1024  # values, so that they stay in cache and an outlier costs few of them


def accumulated_units(accumulator: Array) -> int:
    """The accumulator as a whole number of 2 ** LOWEST_BIT. These add exactly, across workers too."""
    even, odd = (int.from_bytes(accumulator[first::2].astype("<i8").tobytes(), "little") for first in (0, 1))
    return even + (odd << ACCUMULATOR_BITS)  # every other digit, being 64 bits apart, already is a number


def rounded(units: int) -> float:
    return units / (1 << -LOWEST_BIT)  # Python rounds a quotient of integers correctly


def emit_accumulate(code: Code, values: Buffer, count: Value, weights: Buffer, accumulator: Buffer) -> None:
    """One digit at a time, from the lowest that any term reaches to the highest: seldom more than four."""

    def terms(at: Value, live: Value) -> tuple[Value, Value]:
        """The place of each term's last bit, and its significant bits."""
        term = Variable(values.load(at, WIDE_LANES, live))
        with code.when(~weights.shape[0].equals(0)):
            term.value *= weights.load(at, WIDE_LANES, live)
        bits = abs(term.value).view(I64)
        place = ((bits >> 52) - 1).max(0)
        return place, bits - (place << 52)

    lowest, highest = (
        Variable(code.constant(I64, 2047, WIDE_LANES)),
        Variable(code.constant(I64, 0, WIDE_LANES)),
    )
    for at, live in code.padded_strips(count, WIDE_LANES):
        place, bits = terms(at, live)
        lowest.value = bits.equals(0).where(lowest.value, lowest.value.min(place))
        highest.value = highest.value.max(place)
    first, last = lowest.value.folded(Value.min), highest.value.folded(Value.max) + 52
    with code.loop(first / ACCUMULATOR_BITS, last / ACCUMULATOR_BITS + 1) as digit:
        total = Variable(code.constant(I64, 0, WIDE_LANES))
        for at, live in code.padded_strips(count, WIDE_LANES):
            place, bits = terms(at, live)
            shift = place - digit * ACCUMULATOR_BITS
            total.value += (shift < 0).where(
                bits >> (shift * -1).min(63), bits << shift.min(63)
            ) & 2**ACCUMULATOR_BITS - 1
        accumulator.store(digit, accumulator.load(digit) + total.value.total())


_accumulate = vector_code()(emit_accumulate)


@kernel
def accumulate(values: Array, weights: Array, accumulator: Array) -> None:
    """Add fewer than 2**30 values, none negative, each times its weight unless `weights` is empty."""
    for start in range(0, len(values), ACCUMULATED_AT_ONCE):
        _accumulate(
            values[start:], min(ACCUMULATED_AT_ONCE, len(values) - start), weights[start:], accumulator
        )


def cost_of(block: Block, distances: Array) -> int:
    """The exact sum of the rows' distances times their weights, in `accumulated_units`."""
    return exact_total(distances, weights_of(block))


def exact_total(values: Array, weights: Array) -> int:
    """What `accumulate` adds up, in `accumulated_units`."""
    accumulator = np.zeros(ACCUMULATOR_DIGITS, np.int64)
    accumulate(values, weights, accumulator)
    return accumulated_units(accumulator)
