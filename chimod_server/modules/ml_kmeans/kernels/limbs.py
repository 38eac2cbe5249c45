"""Sums with no rounding, held in int64 limbs, so that they merge in any order and subtract exactly."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from chimod_server.passes.rows import Extent, RowsInfo
from clio_client.contract.blocks import Array

LOWEST_BIT = -1074  # of a float64


class Limbs(NamedTuple):
    """A sum is `sum(limb[i] * 2 ** (low + i * bits))`, over `count` limbs that carry nothing between them.

    A value is split from the top limb down. With `m = magic[i]` and `t = value + m`, limb i gains
    `int_bits(t) - int_bits(m)`, and `value - (t - m)` is left for the limbs below.
    """

    low: int
    bits: int
    magic: Array  # (count,) float64

    @classmethod
    def holding(cls, extent: Extent, precision: int, terms: int) -> Limbs:
        """For at most `terms` values within `extent`, each of `precision` significant bits."""
        bits = min(48, (62 - terms.bit_length()) // 8 * 8)  # whole bytes suit the long division of a mean
        low, high = 0, 1
        if extent.largest:
            low = max(LOWEST_BIT, math.frexp(extent.smallest)[1] - precision)
            high = math.frexp(extent.largest)[1]
        return cls(low, bits, np.array([math.ldexp(1.5, 52 + place) for place in range(low, high, bits)]))


@lru_cache(64)
def limbs_for(info: RowsInfo) -> tuple[Limbs, Limbs]:
    """The forms of a cluster's sum of rows and of its sum of weights. They depend on all the job's rows."""
    values, weights = info.values, info.weights
    if weights is None:
        limbs = Limbs.holding(values, 24 if info.dtype.itemsize == 4 else 53, info.rows)
        return limbs, limbs
    least = max(values.smallest * weights.smallest, math.ulp(0.0))
    products = Extent(values.largest * weights.largest, least)
    return Limbs.holding(products, 53, info.rows), Limbs.holding(weights, 53, info.rows)


# A tally is an exact sum of float64 values of any size that are not negative, such as distances:
# `sum(tally[i] * 2 ** (LOWEST_BIT + TALLY_BITS * i))`. A value adds to three neighbouring digits.
TALLY_BITS = 32
TALLY_DIGITS = 68


def tally_units(tally: Array) -> int:
    """The tally as a whole number of 2 ** LOWEST_BIT. These add exactly, across workers too."""
    even, odd = (int.from_bytes(tally[first::2].astype("<i8").tobytes(), "little") for first in (0, 1))
    return even + (odd << TALLY_BITS)  # every other digit, being 64 bits apart, already is a number


def rounded(units: int) -> float:
    return units / (1 << -LOWEST_BIT)  # Python rounds a quotient of integers correctly
