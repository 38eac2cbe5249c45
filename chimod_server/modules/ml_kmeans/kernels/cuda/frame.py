"""Where the fp16 filter stands, and whether it pays."""

import math

import numpy as np

from chimod_server.modules.ml_kmeans.kernels import error
from clio_client.contract.blocks import Array

PLAIN_TERMS = 256  # of a row's distances to all centroids: up to this many, float64 is as quick
WIDEST = 1 << 15  # beyond this the error of a sum leaves too few rows decided
SAMPLE = 64
# A typical largest coordinate lands near 2 ** 4, which leaves fp16 twelve doublings above and eighteen below.
TYPICAL_EXPONENT = 4
# Of rounding to one half and to two, relative and typical. They only tune the bound.
HALF_ERROR, SPLIT_ERROR = 2.0**-12, 2.0**-23


def filter_pays(k: int, dims: int) -> bool:
    return k > 2 and k * dims > PLAIN_TERMS and dims <= WIDEST


def place(centroids: Array, largest: float) -> tuple[Array, float]:
    """An origin and a scale that suit most centroids. Any would give the same labels, only more slowly."""
    sample = centroids[:: -(-len(centroids) // SAMPLE)].astype(np.float64)
    origin = np.median(sample, axis=0)
    reaches = np.abs(sample - origin).max(axis=1)
    exponent = TYPICAL_EXPONENT - math.frexp(np.median(reaches) or reaches.max() or largest)[1]
    return origin, math.ldexp(1.0, max(-500, min(exponent, 500)))


def error_terms(dims: int, chunk: int) -> dict[str, float]:
    """The fields of a Frame that bound errors. `chunk` is the least width of a rounded point."""
    parts, rounding = (3, SPLIT_ERROR) if 3 * dims <= chunk else (1, HALF_ERROR)
    # Beyond the tensor cores' own: the roundings of a score's starting value, and low times low.
    accumulation = error.tensor_cores(parts * dims) + 16 * error.ROUNDOFF
    return {
        "parts": parts,
        "accumulation": accumulation,
        "balance": (rounding * (rounding + accumulation)) ** -0.5,
        "relative": error.reference(dims),
        "underflow": error.UNDERFLOW,
    }
