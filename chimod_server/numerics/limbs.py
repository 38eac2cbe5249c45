"""Sums with no rounding, held in int64 limbs, so that they merge in any order and subtract exactly."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from chimod_server.passes.source import Magnitudes, RowsInfo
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
    def holding(cls, magnitudes: Magnitudes, precision: int, terms: int) -> Limbs:
        """For at most `terms` values within `magnitudes`, each of `precision` significant bits."""
        bits = min(48, (62 - terms.bit_length()) // 8 * 8)  # whole bytes suit the long division of a mean
        low, high = 0, 1
        if magnitudes.largest:
            low = max(LOWEST_BIT, math.frexp(magnitudes.smallest)[1] - precision)
            high = math.frexp(magnitudes.largest)[1]
        # Counted from the top, so that most float32 values fit in the top limb alone.
        low = max(LOWEST_BIT, low - (low - high) % bits)
        return cls(low, bits, np.array([math.ldexp(1.5, 52 + place) for place in range(low, high, bits)]))


@lru_cache(64)
def limbs_for(info: RowsInfo) -> tuple[Limbs, Limbs]:
    """The forms of a cluster's sum of rows and of its sum of weights. They depend on all the job's rows."""
    values, weights = info.values, info.weights
    if weights is None:
        limbs = Limbs.holding(values, 24 if info.dtype.itemsize == 4 else 53, info.rows)
        return limbs, limbs
    least = max(values.smallest * weights.smallest, math.ulp(0.0))
    products = Magnitudes(values.largest * weights.largest, least)
    return Limbs.holding(products, 53, info.rows), Limbs.holding(weights, 53, info.rows)
