"""Medians by counting, for rows of any form and number. A *cell* is one column of one cluster.

Each pass sorts a cell's values within a range into bins, and the range shrinks to the bin that holds the
median. Bins note their least and greatest value, so it ends as soon as the two middle values are known.
"""

from typing import Any, NamedTuple

import numpy as np

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.numerics.csr_view import CsrView
from clio_client.contract.blocks import Array


class Cells(NamedTuple):
    starts: Array  # (k + 1,) int64: each cluster's cells
    columns: Array  # (cells,) int32, ascending within a cluster
    ranges: Array  # (cells, 2) float64


class Histograms(NamedTuple):
    """The first and the last bin are for what lies outside the range."""

    weights: Array  # (cells, bins, limbs) int64
    ends: Array  # (cells, bins, 2) float64: the least value, and the greatest negated; infinite if none


@part
def _rank(value: float) -> Any:
    """Unsigned integers in the order of the floats."""
    bits: Any = np.float64(value + 0.0).view(np.int64)
    return np.uint64(bits ^ (bits >> 63 | -(2**63)))


@kernel
def count(
    csr: CsrView, labels: Array, weights: Array, cells: Cells, outside: bool, by_bits: bool, out: Histograms
) -> None:
    """`weights` is (rows, limbs). Bins are even in value, or `by_bits`. `outside` fills the outer two."""
    inner = out.weights.shape[1] - 2
    for row in range(len(labels)):
        at, stop, weighs = csr.starts[row], csr.starts[row + 1], False
        for limb in range(weights.shape[1]):
            weighs |= weights[row, limb] != 0
        for cell in range(cells.starts[labels[row]], cells.starts[labels[row] + 1] * weighs):
            column, low, high = cells.columns[cell], cells.ranges[cell, 0], cells.ranges[cell, 1]
            if csr.sparse:
                while at < stop and csr.columns[at] < column:
                    at += 1
                value = csr.data[at] if at < stop and csr.columns[at] == column else 0.0
            else:
                value = csr.data[at + column]
            if (low <= value) & (value <= high):
                share = (value - low) / (high - low)
                if by_bits:
                    share = (_rank(value) - _rank(low)) / (_rank(high) - _rank(low))
                place = 1 + int(share * inner) if share < 1 else inner
            elif outside:
                place = (value > high) * (inner + 1)
            else:
                continue
            for limb in range(weights.shape[1]):
                out.weights[cell, place, limb] += weights[row, limb]
            out.ends[cell, place, 0] = min(out.ends[cell, place, 0], value)
            out.ends[cell, place, 1] = min(out.ends[cell, place, 1], -value)


@kernel
def narrow(counted: Histograms, bits: int, balances: Array, ranges: Array, medians: Array) -> None:
    """Shrink each range to one bin, or set the cell's median. A cell that weighs nothing gets neither.

    `balances` (cells, limbs) is the weight below the range less all the rest, and is kept up to date.
    """
    bins, limbs = counted.weights.shape[1:]
    for cell in range(len(ranges)):
        ends, lower = counted.ends[cell], np.inf
        for place in range(bins):
            if ends[place, 0] == np.inf:
                continue
            if lower < np.inf:  # the weight was split evenly just before this bin
                medians[cell] = (lower + ends[place, 0]) / 2 + 0.0
                break
            carry = rest = 0
            for limb in range(limbs):
                carry += balances[cell, limb] + 2 * counted.weights[cell, place, limb]
                rest, carry = rest | carry & ((1 << bits) - 1), carry >> bits
            if carry > 0 or (carry == 0 and rest):
                ranges[cell, 0], ranges[cell, 1] = ends[place, 0], -ends[place, 1]
                if ranges[cell, 0] == ranges[cell, 1]:
                    medians[cell] = ranges[cell, 0] + 0.0
                break
            if carry == 0:
                lower = -ends[place, 1]
            for limb in range(limbs):
                balances[cell, limb] += 2 * counted.weights[cell, place, limb]


@kernel
def add_occupancy(csr: CsrView, labels: Array, weights: Array, places: Array, out: Array) -> None:
    """Add each sparse row's weight to its columns and the last, in line `places[label]` unless it is -1."""
    for row in range(len(labels)):
        place, weight = places[labels[row]], weights[row] if len(weights) else 1.0
        if place >= 0:
            out[place, -1] += weight
            for at in range(csr.starts[row], csr.starts[row + 1]):
                out[place, np.uint32(csr.columns[at])] += weight
