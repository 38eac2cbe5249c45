"""The arrays that the sparse kernels work on."""

from typing import NamedTuple

from chimod_server.devices.cpu.lanes import LANES as LANES
from clio_client.contract.blocks import Array

SIDE = 4  # centroids whose entries are written together; also the narrowest table
SHORT = 4096  # while no centroid has more non-zeros, near-ties are decided by the dense rows' formula

# An exact sum of up to 2**21 terms is a digit for each 40 bits of float64's range, split as in `Limbs`.
DIGIT_BITS = 40
DIGITS = 52
LARGEST_VALUE = 1e140  # whose square still leaves room to split it

LOW, HIGH, NONZEROS = range(3)  # the columns of `Centroids.summary`
CUTOFF, MARGIN, LEAST_OWN = range(3)  # the items of `Scratch.verdict`


class Centroids(NamedTuple):
    """What the contract's distance needs."""

    exact: Array  # (k, dims)
    digits: Array  # (k, DIGITS) int64: the exact sum of `absent` over all the columns
    summary: Array  # (k, 3) int64: the range of digits in use (HIGH is 0 until known), and the non-zeros
    supports: Array  # (k, up to SHORT) int32: the non-zeros' columns, if they are few enough
    offsets: Array  # (k,) float64: the sum of `offset`
    units: Array  # (DIGITS,) float64: what a one is worth in each digit
    magic: Array  # (DIGITS,) float64


class Table(NamedTuple):
    """What the filter needs, in float32 or float64."""

    entries: Array  # (dims + SIDE, k padded to SIDE, to twice that, or to a multiple of LANES)
    offsets: Array  # (k padded,); huge for the padding


class Scratch(NamedTuple):
    """One thread's."""

    lowers: Array  # like `Table.offsets`: at most each centroid's score
    found: Array  # as long, float64: the distances of an ambiguous row
    verdict: Array  # float64: the most that the best score can be; the winner's lead; the row's constant
    lanes: Array  # (DIGITS, 8) int64, zero between uses
    digits: Array  # (DIGITS,) int64
