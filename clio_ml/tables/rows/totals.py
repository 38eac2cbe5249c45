"""Finding rows that add up other rows, by their arithmetic.

Small numbers add up by chance, so a match is weighed in bits: by how many of a column's steps the total
exceeds the largest of its parts. 108 over 1, 2, 50 and 55 has nearly six; 101 over 0, 1 and 100 has none.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from clio_client.contract.blocks import Array
from clio_client.errors import DataError
from clio_ml.tables.readers.table import Column, Table
from clio_ml.tables.rows.convert import Piece
from clio_ml.tables.rows.preprocessing import column_sums
from clio_ml.tables.wording import listed

HEAD_ROWS = 5000  # that are all tried; of the other rows, only the largest and the last are
LARGEST_ROWS = 16
LONG_RUN = 100  # rows, whose total counts even if most of the table has none
MOST_COLUMNS = 32  # that are looked at
KEY_COLUMNS = 6  # each is tried as the one that says where a total's rows begin
MOST_DECIMALS = 6  # a column with more is taken to be unrounded
NEAR = 0.05  # the share by which the values of near rows differ at most
# The bits that totals need, unless their labels are unlike those of all the other rows.
LEAST_BITS = 5  # beyond those that it takes to say where the totals are
CERTAIN_BITS = 20  # for each total, if other rows lie near them, or if a lone total has only two rows
MEAN_BITS = 9  # for a last row of means, in a table with labels
ROUNDING_BITS = 8  # that are lost if the sums match only to within rounding
OTHER_COLUMN_BITS = 3  # that are lost for each column that does not add up, such as one of ratios


def screened(pieces: Iterator[Piece], columns: list[int], drop: bool) -> Iterator[Piece]:
    """The pieces of one table. Its totals stop the job or, with `drop`, are no longer kept.

    `columns` are those of the values that could be added up.
    """
    search, held = None, []
    for piece in pieces:
        search = search or _Search(piece.table, columns[:MOST_COLUMNS], np.inf if drop else HEAD_ROWS)
        search.add(piece)
        if drop:
            held.append(piece)
        else:
            yield piece
    found = search.found() if search else set()
    if search and found and not drop:
        table, places = search.table, list(map(str, sorted(found)))
        raise DataError(
            f"{table.name}, {table.unit}{'s' if len(found) > 1 else ''} {listed(places, 5)}: the numbers are "
            "totals or means of other rows; give --totals drop to leave them out, or --totals keep"
        )
    for piece in held:
        line = piece.table.total_line
        totals = np.isin(piece.places, [*found, *(piece.table.numbered(np.array([line])) if line else ())])
        yield replace(piece, kept=piece.kept & ~totals, totals=int(np.count_nonzero(piece.kept & totals)))


@dataclass(frozen=True)
class _Precision:
    """How finely each column is written."""

    last_digit: Array
    step: Array  # the largest number that divides every value

    @classmethod
    def of(cls, values: Array) -> _Precision:
        digits, steps = np.zeros((2, values.shape[1]))
        for decimals in range(MOST_DECIMALS + 1):
            scaled = np.nan_to_num(values[:, (at := np.flatnonzero(digits == 0))]) * 10.0**decimals
            whole = scaled.round()
            fits = ((np.abs(scaled - whole) <= 2e-7 * np.abs(whole)) & (np.abs(whole) < 2**53)).all(axis=0)
            digits[at[fits]] = 10.0**-decimals
            steps[at[fits]] = np.gcd.reduce(whole[:, fits].astype(np.int64), axis=0) * 10.0**-decimals
        return cls(digits, steps)

    def tolerance(self, totals: Array, counts: Array | int) -> Array:
        """The rounding errors of the parts, up to 1% of the total; and that of float32."""
        size = np.abs(totals)
        return np.asarray(np.minimum(self.last_digit * np.sqrt(counts), 0.01 * size) + 1e-6 * size)

    def adds_up(self, totals: Array, sums: Array, counts: Array | int) -> Array:
        return np.asarray(np.abs(totals - sums) <= self.tolerance(totals, counts))

    def averages(self, means: Array, sums: Array, counts: Array | int) -> Array:
        return np.asarray(np.abs(means - sums / counts) <= self.last_digit / 2 + 1e-6 * np.abs(means))

    def bits(self, total: Array, sums: Array, count: int, largest: Array) -> float:
        """How unlikely it is that `total` matches the sums of `count` rows by chance."""

        def within(tolerance: Array) -> float:
            matches, unit = np.abs(total - sums) <= tolerance, np.maximum(self.step, tolerance)
            steps = np.divide(
                np.abs(total) - largest, unit, out=np.ones_like(unit), where=matches & (unit > 0)
            )
            others = ~(matches | np.isnan(total) | self.averages(total, sums, count))
            return float(np.log2(steps.clip(1)).sum() - OTHER_COLUMN_BITS * others.sum())

        return max(0, within(self.tolerance(total, 0)), within(self.tolerance(total, count)) - ROUNDING_BITS)


@dataclass(frozen=True)
class _Mark:
    """A row that may be the total of many others."""

    row: int
    place: int
    values: Array
    above: Array  # the sums of the rows above it

    @property
    def through(self) -> Array:
        return self.above + np.nan_to_num(self.values)


class _Search:
    def __init__(self, table: Table, columns: list[int], head_rows: float) -> None:
        self.table, self._head_rows = table, head_rows
        # Leading columns need no copy.
        self._columns = slice(len(columns)) if columns[-1] < len(columns) else columns
        self._head: list[Array] = []
        self._places: list[int] = []  # of the head's rows
        self._marks: list[_Mark] = []  # the first row, the largest ones and the last
        self._rows, self._sums = 0, np.zeros(len(columns))

    @np.errstate(over="ignore", invalid="ignore")
    def add(self, piece: Piece) -> None:
        if not len(values := np.asarray(piece.values)[:, self._columns]):
            return
        if room := int(np.clip(self._head_rows - self._rows, 0, len(values))):
            self._head.append(values[:room].astype(np.float64))
            self._places += list(piece.places[:room])
        whole, sizes = values, np.einsum("ij->i", values, dtype=np.float64)
        if np.isnan(sizes).any():
            sizes = (whole := np.nan_to_num(values)).sum(axis=1)
        largest = np.argpartition(-np.abs(sizes), min(LARGEST_ROWS, len(sizes) - 1))[:LARGEST_ROWS]
        for row, stop in pairwise(sorted({0, *largest.tolist(), len(values) - 1, len(values)})):
            self._marks.append(
                _Mark(self._rows + row, piece.places[row], values[row].astype(float), self._sums)
            )
            self._sums = self._sums + column_sums(whole[row:stop])
        inner = sorted(self._marks[1:-1], key=lambda mark: -abs(np.nansum(mark.values)))
        self._marks[1:-1] = inner[:LARGEST_ROWS]
        self._rows += len(values)

    @np.errstate(over="ignore", invalid="ignore")
    def found(self) -> set[int]:
        """The places of the totals."""
        if self._rows < 3:
            return set()
        head = np.concatenate(self._head)
        found = self._in_head(head, precision := _Precision.of(head))
        if found and self._rows <= HEAD_ROWS:
            return found
        ordinary = _largest(np.delete(head, [each.row for each in self._marks if each.row < len(head)], 0))
        found |= {each.place for each in self._marks if self._is_total(each, precision, ordinary)}
        return found | {self._marks[-1].place} if self._ends_in_means(head, precision) else found

    def _in_head(self, values: Array, precision: _Precision) -> set[int]:
        """Totals and subtotals that stand right below their rows or right above them."""
        totals, parts, bits = _levels(values, precision)
        if np.mean(totals | parts) < 0.5:
            return set()
        details = values[parts & ~totals]
        totals |= ~parts & precision.averages(values, np.nansum(details, axis=0), len(details)).all(axis=1)
        rows = np.flatnonzero(totals)
        needed = LEAST_BITS + len(rows) * np.log2(len(values))
        if (totals | parts).all():  # one total is at an end, and the others are about evenly spaced
            needed = LEAST_BITS + (len(rows) - 1) * np.log2(len(values) / len(rows))
        if len(details) == 2 or all(_has_near_row(values, row) for row in rows[:LARGEST_ROWS]):
            needed = max(needed, CERTAIN_BITS * len(rows))
        return {self._places[row] for row in rows} if bits >= needed or self._are_odd(totals) else set()

    def _ends_in_means(self, head: Array, precision: _Precision) -> bool:
        last, is_labelled = self._marks[-1], any(map(_has_labels, self.table.columns.values()))
        if not (is_labelled and precision.averages(last.values, last.above, last.row).all()):
            return False
        usual_gaps = np.nanmedian(np.abs(head - last.values), axis=0)
        steps = usual_gaps / np.maximum(2 * precision.step, 1e-6 * _largest(head))
        return bool(np.nansum(np.log2(steps.clip(1))) >= MEAN_BITS)

    def _is_total(self, mark: _Mark, precision: _Precision, ordinary: Array) -> bool:
        """Of all the other rows, wherever it stands; or of a long run, up to another mark or an end."""

        def bits(rows: range, sums: Array) -> float:
            others = [each.values for each in self._marks if each.row in rows and each is not mark]
            largest = _largest(np.array([ordinary, *others]))
            return precision.bits(mark.values, sums, len(rows) - (mark.row in rows), largest)

        sums, count = self._sums - np.nan_to_num(mark.values), self._rows - 1
        matches = precision.adds_up(mark.values, sums, count) & (sums != 0)
        place_bits = 0 if mark.row in (0, count) else np.log2(count)
        needed = CERTAIN_BITS if count == 2 else LEAST_BITS + place_bits
        if matches.any() and bits(range(self._rows), sums) >= needed:
            return True
        if matches.mean() >= 1 / 3 and self._are_odd(np.arange(self._rows) == mark.row):
            return True
        if not (np.abs(mark.values) > 2 * ordinary).any():
            return False
        runs = [(range(mark.row), mark.above), (range(mark.row + 1, self._rows), self._sums - mark.through)]
        runs += [(range(each.row + 1, mark.row), mark.above - each.through) for each in self._marks]
        runs += [(range(mark.row + 1, each.row), each.above - mark.through) for each in self._marks]
        return any(len(rows) >= LONG_RUN and bits(rows, sums) >= CERTAIN_BITS for rows, sums in runs)

    def _are_odd(self, rows: Array) -> bool:
        """Whether some column of labels has one form in all the other rows, and never in these."""
        for column in filter(_has_labels, self.table.columns.values()):
            if column.head and len(column.head) >= len(rows) and rows.any():
                forms = np.array([_form(cell or "") for cell in column.head[: len(rows)].to_pylist()])
                if len(usual := set(forms[~rows])) == 1 and usual.isdisjoint(forms[rows]):
                    return True
        return False


def _has_labels(column: Column) -> bool:
    return bool(column.cells) and not column.is_numeric


def _form(label: str) -> str:
    """`p7` and `p12` have one form, as do `x` and `y`, and any two names."""
    if re.search(r"\d", label):
        return re.sub(r"\d+", "0", label)
    return label and ("name" if len(label) > 1 else "a" if label.islower() else "A")


def _has_near_row(values: Array, row: int) -> bool:
    """With clusters near 100, 200 and 300, a row of the last may well follow two that add up to it."""
    gaps = np.abs(values - values[row])
    return bool(((gaps <= NEAR * np.abs(values[row])).all(axis=1) & gaps.any(axis=1)).any())


def _largest(values: Array) -> Array:
    return np.asarray(np.fmax.reduce(np.abs(values), axis=0, initial=0))


def _levels(values: Array, precision: _Precision) -> tuple[Array, Array, float]:
    """The rows that look like totals, the rows that they add up, and the bits of all the matches."""
    totals, parts, bits = _totals_below(values, precision)
    above = _totals_below(values[::-1], precision)
    if (above[2], above[1].sum()) > (bits, parts.sum()):
        totals, parts, bits = above[0][::-1], above[1][::-1], above[2]
    if bits:
        rest = np.flatnonzero(~parts)
        grand_totals, subtotals, more_bits = _levels(values[rest], precision)
        if more_bits or subtotals.sum() == len(rest) - 1 > 1:
            totals[rest] |= grand_totals
            parts[rest] |= subtotals
            bits += more_bits
    return totals, parts, bits


def _totals_below(values: Array, precision: _Precision) -> tuple[Array, Array, float]:
    """One level of totals, each right below its rows. They are taken from the last, and do not overlap."""
    totals, parts = np.zeros((2, len(values)), bool)
    running = np.concatenate([np.zeros_like(values[:1]), np.nancumsum(values, axis=0)])
    starts, bits, free = _starts(values, running, precision), 0.0, len(values)
    for row in np.flatnonzero(starts >= 0)[::-1].tolist():
        if row < free:
            free = starts[row]
            totals[row] = parts[free:row] = True
            bits += precision.bits(
                values[row], running[row] - running[free], row - free, _largest(values[free:row])
            )
    return totals, parts, bits


def _starts(values: Array, running: Array, precision: _Precision) -> Array:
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
