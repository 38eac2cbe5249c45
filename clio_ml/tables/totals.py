"""Finding rows that add up other rows, by their arithmetic.

Small numbers add up by chance, so a match is weighed in bits: by how many of a column's steps the total
exceeds the largest of its parts. 108 over 1, 2, 50 and 55 has nearly six; 101 over 0, 1 and 100 has none.
"""

from dataclasses import dataclass

import numpy as np

from clio_client.contract.blocks import Array

MOST_COLUMNS = 32  # that are looked at
KEY_COLUMNS = 6  # each is tried as the one that says where a total's rows begin
FEW_TOTALS = 8  # that are compared with all the rows
MOST_DECIMALS = 6  # a column with more is taken to be unrounded
NEAR = 0.05  # the share by which the values of near rows differ at most
# The bits that are needed, by how much of the table the totals explain.
BITS_FOR_EVERY_ROW = 3  # in all, if every row is a total or a part of one
BITS_FOR_HALF = 6  # if half the rows are: beyond those that it takes to say where the totals are
BITS_FOR_NEAR_ROWS = 20  # for each total, if other rows lie near them
BITS_FOR_AN_END = 5  # for a first or last row that adds up all the others
BITS_FOR_ANY_PLACE = 10  # for another such row, as in a table that has been sorted by its labels


@dataclass(frozen=True)
class Precision:
    """How finely each column is written."""

    last_digit: Array
    step: Array  # the largest number that divides every value

    @classmethod
    def of(cls, values: Array) -> Precision:
        digits, steps = np.zeros((2, values.shape[1]))
        for at, column in enumerate(np.nan_to_num(values).T):
            for decimals in range(MOST_DECIMALS + 1):
                scaled = column * 10.0**decimals
                if np.abs(scaled).max() < 2**53 and np.allclose(scaled, scaled.round(), 2e-7, 0):
                    digits[at] = 10.0**-decimals
                    steps[at] = np.gcd.reduce(scaled.round().astype(np.int64)) * digits[at]
                    break
        return cls(digits, steps)

    def tolerance(self, totals: Array, counts: Array | int) -> Array:
        """The rounding errors of the parts, up to 1% of the total; and that of float32."""
        size = np.abs(totals)
        return np.asarray(np.minimum(self.last_digit * np.sqrt(counts), 0.01 * size) + 1e-6 * size)

    def adds_up(self, totals: Array, sums: Array, counts: Array | int) -> Array:
        return np.asarray(np.abs(totals - sums) <= self.tolerance(totals, counts))

    def averages(self, means: Array, sums: Array, counts: Array | int) -> Array:
        return np.asarray(np.abs(means - sums / counts) <= self.last_digit / 2 + 1e-6 * np.abs(means))

    def bits(self, total: Array, sums: Array, count: int, largest: Array) -> Array:
        """For each column; 0 where it does not add up."""
        unit = np.maximum(self.step, self.tolerance(total, count))
        excess = np.abs(total) - largest
        telling = self.adds_up(total, sums, count) & (excess > unit)
        return np.asarray(np.log2(np.divide(excess, unit, out=np.ones_like(unit), where=telling)))


def find_totals(values: Array, precision: Precision) -> Array:
    """Which rows are totals or subtotals, whether they stand below their rows or above them."""
    totals, parts, bits = _levels(values, precision)
    if parts.any():
        details = values[parts & ~totals]
        totals |= ~parts & precision.averages(values, np.nansum(details, axis=0), len(details)).all(axis=1)
    explained, found = np.mean(totals | parts), np.flatnonzero(totals)
    needed = BITS_FOR_EVERY_ROW if explained == 1 else BITS_FOR_HALF + len(found) * np.log2(len(values))
    if explained >= 0.5 and bits >= needed:
        is_certain = bits >= BITS_FOR_NEAR_ROWS * len(found)
        if is_certain or not all(_has_near_row(values, row) for row in found[:FEW_TOTALS]):
            return totals
    totals[:] = False
    sums = np.nansum(values, axis=0)
    largest = int(np.nansum(np.abs(values), axis=1).argmax())
    for row, needed in (largest, BITS_FOR_ANY_PLACE), (0, BITS_FOR_AN_END), (-1, BITS_FOR_AN_END):
        others = np.delete(values, row, axis=0)
        totals[row] = grand_total_bits(values[row], sums, len(values), others, precision) >= needed
    return totals


def grand_total_bits(row: Array, sums: Array, count: int, some_others: Array, precision: Precision) -> float:
    """`sums` are of all `count` rows, this one too. Two thirds of its columns may be ratios or averages."""
    bits = precision.bits(row, sums - row, count - 1, _largest(some_others))
    return float(bits.sum()) if 3 * np.count_nonzero(bits) >= len(row) else 0.0


def _has_near_row(values: Array, row: int) -> bool:
    """With clusters near 100, 200 and 300, a row of the last may well follow two that add up to it."""
    gaps = np.abs(values - values[row])
    return bool(((gaps <= NEAR * np.abs(values[row])).all(axis=1) & gaps.any(axis=1)).any())


def _largest(values: Array) -> Array:
    return np.asarray(np.fmax.reduce(np.abs(values), axis=0, initial=0))


def _levels(values: Array, precision: Precision) -> tuple[Array, Array, float]:
    """The rows that look like totals, the rows that they add up, and the bits of all the matches."""
    totals, parts, bits = _totals_below(values, precision)
    above = _totals_below(values[::-1], precision)
    if above[2] > bits:
        totals, parts, bits = above[0][::-1], above[1][::-1], above[2]
    if bits:
        rest = np.flatnonzero(~parts)
        grand_totals, subtotals, more_bits = _levels(values[rest], precision)
        if more_bits:
            totals[rest] |= grand_totals
            parts[rest] |= subtotals
            bits += more_bits
    return totals, parts, bits


def _totals_below(values: Array, precision: Precision) -> tuple[Array, Array, float]:
    """One level of totals, each right below its rows. They are taken from the last, and do not overlap."""
    totals, parts = np.zeros((2, len(values)), bool)
    running = np.concatenate([np.zeros_like(values[:1]), np.nancumsum(values, axis=0)])
    starts, bits, free = _starts(values, running, precision), 0.0, len(values)
    for row in np.flatnonzero(starts >= 0)[::-1].tolist():
        if row < free:
            free = starts[row]
            totals[row] = parts[free:row] = True
            sums, largest = running[row] - running[free], _largest(values[free:row])
            bits += precision.bits(values[row], sums, row - free, largest).sum()
    return totals, parts, bits


def _starts(values: Array, running: Array, precision: Precision) -> Array:
    """For each row, the first of the rows right above it that it adds up, or -1."""
    starts, rows = np.full(len(values), -1), np.arange(len(values))
    repeats = np.flatnonzero((values[1:] == values[:-1]).all(axis=1))  # as the subtotal of one row does
    starts[repeats + 1] = repeats
    keys = [(running.sum(axis=1), np.nansum(values, axis=1))]
    keys += zip(running.T[:KEY_COLUMNS], values.T, strict=False)
    for key_running, key_values in keys:
        first = _nearest(key_running, key_running[:-1] - key_values)
        at = np.flatnonzero(first < rows - 1)
        sums, counts = running[at] - running[first[at]], (at - first[at])[:, None]
        is_sum = precision.adds_up(values[at], sums, counts)
        neutral = np.isnan(values[at]) | precision.averages(values[at], sums, counts)
        at = at[(is_sum & (sums != 0)).sum(axis=1) > (~is_sum & ~neutral).sum(axis=1)]
        starts[at] = first[at]
    return starts


def _nearest(values: Array, targets: Array) -> Array:
    """The position of the value that is nearest to each target; the first, if several are equal."""
    distinct, positions = np.unique(values, return_index=True)
    return np.asarray(positions[np.searchsorted((distinct[:-1] + distinct[1:]) / 2, targets)])
