"""From a batch of cells to numbers, with the place of any cell that will not do."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clio_client.contract.blocks import Array, Csr, compute_dtype, stored_dtype
from clio_client.errors import DataError
from clio_ml.tables.readers.numbers import (
    PLAIN,
    SHEET_ERROR,
    NotANumberError,
    is_missing,
    meant_as_numbers,
    styles_of,
    to_numbers,
)
from clio_ml.tables.readers.sources import reading_errors
from clio_ml.tables.readers.table import Batch, Part, Places, Table, Wanted
from clio_ml.tables.readers.workbook import NOT_CALCULATED
from clio_ml.tables.rows.categories import local_codes
from clio_ml.tables.rows.features import Feature, spans
from clio_ml.tables.rows.lists import Pairs, as_lists

WATCHED_CELLS = 100  # of each batch
TOP_LINES = 10  # where a word among numbers may be the true header


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of one table, those that will be left out too."""

    table: Table
    places: Places
    values: Array | Csr  # NaN where missing
    dtype: np.dtype[Any]  # in which the rows that are kept are clustered
    weights: Array | None
    appended: dict[str, pa.Array]
    kept: Array  # (rows,) bool
    categories: dict[int, list[str]]  # by column of `values`: what its codes stand for in this piece
    totals: int = 0  # how many rows are not kept because they add up others


@dataclass(frozen=True)
class Converter:
    """Turns the batches of one table into pieces. Names are as that table spells them."""

    table: Table
    features: list[Feature]
    weight: str | None
    appended: dict[str, str]  # by the name in the output
    watched: list[str]  # columns with no values at the top, which must not have numbers further down
    known: set[str] | None  # the only keys that may first come further down; None if any may
    styles: dict[str, str]
    pairs: Pairs | None
    missing: str

    def parts(self) -> Iterator[Part]:
        numbers = {each.name: self.styles.get(each.name, PLAIN) for each in self.features if each.is_amount}
        lists = [each.name for each in self.features if each.kind in ("vector", "pairs")]
        others = [each.name for each in self.features if each.kind == "category"]
        others += [*self.appended.values(), *self.watched, *filter(None, [self.weight])]
        return self.table.parts(
            Wanted(numbers, lists, [name for name in others if name in self.table.columns])
        )

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """Narrow numbers of one type stay so, as they do in an array."""
        dtypes = {self._dtype_of(each) for each in self.features if each.kind != "category"}
        if len(dtypes) == 1 and all(each.kind in ("number", "vector") for each in self.features):
            return compute_dtype(dtypes.pop()) if self.missing == "mean" else stored_dtype(dtypes.pop())
        return max(map(compute_dtype, dtypes), default=np.dtype(np.float64))

    def _dtype_of(self, feature: Feature) -> np.dtype[Any]:
        kind = self.table.columns[feature.name].type
        if feature.kind == "vector":
            kind = getattr(kind, "value_type", kind)
        if pa.types.is_floating(kind) or pa.types.is_integer(kind):
            family = "f" if pa.types.is_floating(kind) else "i" if pa.types.is_signed_integer(kind) else "u"
            return np.dtype(f"{family}{kind.byte_width}")
        if pa.types.is_string(kind) or pa.types.is_decimal(kind) or pa.types.is_boolean(kind):
            return np.dtype(np.float64)
        raise DataError(f"{self.table.name}, column {feature.name!r} holds {kind}, not numbers")

    def convert(self, part: Part) -> Piece:
        with reading_errors(self.table.name):
            batch = part()
            for name, value in self.table.partition.items():
                batch.cells[name] = pa.repeat(value, len(batch.places))
            self._watch(batch)
            categories: dict[int, list[str]] = {}
            values = self._values(batch, categories)
        kept = np.ones(len(values), bool) if isinstance(values, Csr) else self._complete(batch, values)
        weights = self._weights(batch, self.weight) if self.weight else None
        if weights is not None:
            kept &= ~np.isnan(weights)
        # Copies, since a slice is pickled with all that it was cut from.
        appended = {name: pa.concat_arrays([batch.cells[found]]) for name, found in self.appended.items()}
        places = self.table.numbered(batch.places)
        return Piece(self.table, places, values, self.dtype, weights, appended, kept, categories)

    def _where(self, batch: Batch, row: int, column: str) -> str:
        place = self.table.numbered(batch.places)[row]
        return f"{self.table.name}, {self.table.unit} {place}, column {column!r}"

    def _values(self, batch: Batch, categories: dict[int, list[str]]) -> Array | Csr:
        """In `dtype`, unless that cannot hold a gap that they have."""
        if isinstance(batch.numbers, Csr):
            return batch.numbers
        if self.pairs:
            columns = {each.name: batch.cells[each.name] for each in self.features}
            return self.pairs.parse(columns, partial(self._where, batch))
        parts = list(self._columns(batch, categories))
        needs_floats = self.dtype.kind != "f" and any(each.dtype.kind == "f" for each in parts)
        dtype = compute_dtype(self.dtype) if needs_floats else self.dtype
        if len(parts) == 1:
            return np.ascontiguousarray(parts[0], dtype)
        if all(each.shape[1] == 1 for each in parts):  # twice as quick as writing each column in place
            return np.concatenate([each.T for each in parts], dtype=dtype).T.copy()
        return np.concatenate(parts, axis=1, dtype=dtype)

    def _columns(self, batch: Batch, categories: dict[int, list[str]]) -> Iterator[Array]:
        """The features as (rows, width) arrays."""
        numbers = batch.numbers
        assert not isinstance(numbers, Csr)
        if numbers is not None and numbers.shape[1] == len(self.features):
            yield numbers
            return
        amounts = None if numbers is None else iter(numbers.T)
        for feature, read, _ in spans(self.features):
            if feature.kind == "vector":
                yield self._vectors(batch, feature)
            elif feature.kind == "category":
                markers = self.table.markers.difference(feature.categories)
                codes, categories[read.start] = local_codes(batch.cells[feature.name], markers)
                yield codes[:, None]
            else:
                yield (next(amounts) if amounts else self._numbers(batch, feature.name))[:, None]

    def _numbers(self, batch: Batch, name: str) -> Array:
        try:
            return to_numbers(batch.cells[name], self._style(name, batch.cells[name]))
        except NotANumberError as error:
            cell = batch.cells[name][error.row].as_py()
            fault = _fault(cell, name)
            if self.table.unit == "line" and not error.row and batch.places[0] < TOP_LINES and cell.isalpha():
                fault += "; if the header is on this line, see --skip-rows"
            raise DataError(f"{self._where(batch, error.row, name)}: {fault}") from None

    def _style(self, name: str, cells: pa.Array) -> str:
        """If the first rows had only whole numbers, a point may yet turn out to group thousands."""
        style, table = self.styles.get(name, PLAIN), self.table
        is_text = cells.type == pa.string() and name in table.columns
        if style != PLAIN or table.usual_mark == "." or not is_text:
            return style
        marked = cells.filter(pc.match_substring_regex(cells, "[.,]"))[:WATCHED_CELLS].to_pylist()
        sample = [*table.columns[name].cells[:WATCHED_CELLS], *map(str.strip, marked)]
        return styles_of({name: sample}, table.usual_mark, table.name, table.typed)[name]

    def _vectors(self, batch: Batch, feature: Feature) -> Array:
        lists = as_lists(batch.cells[feature.name])
        lengths = pc.list_value_length(lists)
        if (row := pc.index(pc.not_equal(lengths, feature.width), True).as_py()) >= 0:
            where = self._where(batch, row, feature.name)
            raise DataError(
                f"{where}: the vector has {lengths[row]} values, where others have {feature.width}"
            )
        items, present = lists.flatten(), np.asarray(lists.is_valid())
        try:
            values = to_numbers(items).reshape(-1, feature.width)
        except NotANumberError as error:
            where = self._where(batch, np.flatnonzero(present)[error.row // feature.width], feature.name)
            raise DataError(
                f"{where}: the vector has {items[error.row].as_py()!r:.60}, not a number"
            ) from None
        if present.all():
            return values
        padded = np.full((len(lists), feature.width), np.nan, compute_dtype(values.dtype))
        padded[present] = values
        return padded

    def _complete(self, batch: Batch, values: Array) -> Array:
        """Which rows can be kept. Refuses a value that cannot be clustered, dropped or filled in."""
        if values.dtype.kind != "f" or (finite := np.isfinite(values)).all():
            return np.ones(len(values), bool)
        refused = ~finite if self.missing == "error" else np.isinf(values)
        if refused.any():
            row, column = divmod(int(refused.argmax()), values.shape[1])
            name = next(each.name for each, read, _ in spans(self.features) if column < read.stop)
            why = "is missing; give --missing drop or --missing mean, or leave the column out with --exclude"
            if not np.isnan(values[row, column]):
                why = "is infinite"
            elif values.shape[1] > 1 and np.isnan(values[row]).all():
                why = (
                    "is missing, as are all the others; give --missing drop, or --footer for notes at the end"
                )
            raise DataError(f"{self._where(batch, row, name)}: the value {why}")
        return np.asarray(finite.all(axis=1)) if self.missing == "drop" else np.ones(len(values), bool)

    def _weights(self, batch: Batch, name: str) -> Array:
        if name in self.table.columns:
            self._dtype_of(Feature(name))  # refuses what is not numbers
        weights = self._numbers(batch, name).astype(np.float64)
        gaps = np.isnan(weights)
        refused = (weights < 0) | np.isinf(weights) | (gaps & (self.missing != "drop"))
        if refused.any():
            row = int(refused.argmax())
            why = "is missing; give --missing drop" if gaps[row] else "must be finite and not negative"
            raise DataError(f"{self._where(batch, row, name)}: the weight {why}")
        return weights

    def _watch(self, batch: Batch) -> None:
        advice = "use it with --columns and --missing, or leave it out with --exclude"
        for name, line in batch.late.items():
            if self.known is not None and name not in self.known:
                raise DataError(
                    f"{self.table.name}, line {line}: the first rows have no key {name!r}; {advice}"
                )
        self.table.late_columns.update(batch.late)
        for name in self.watched:
            distinct = pc.unique(batch.cells[name]).drop_null()[:WATCHED_CELLS].to_pylist()
            if meant_as_numbers(cells := [cell for cell in distinct if not is_missing(cell)]):
                where = self._where(batch, pc.index(batch.cells[name], cells[0]).as_py(), name)
                raise DataError(f"{where} has numbers, but its first rows are all missing; {advice}")


def _fault(cell: str, column: str) -> str:
    """What is wrong with a cell that is not a number, and what would mend it."""
    leave_out = "or leave the column out with --exclude"
    if cell == column:
        return "the header is repeated here; give each table as a file"
    if cell == NOT_CALCULATED:
        return f"its formula was never calculated; open and save the file in a spreadsheet, {leave_out}"
    if SHEET_ERROR(cell):
        return f"{cell!r} is a spreadsheet's error, not a number; correct it, {leave_out}"
    if re.fullmatch(r"[-+\d\s]*[.,][\d\s.,]+", cell):
        return f"{cell!r:.60} is not a number; correct it, or give the decimal mark with --decimal"
    if re.search(r"\d", cell):
        return f"{cell!r:.60} is not a number; write it without units or signs, {leave_out}"
    return f"{cell!r:.60} is not a number; correct it, name the column in --categorical, {leave_out}"


def selected(values: Array | Csr, rows: Array) -> Array | Csr:
    """A copy of the rows that a mask picks."""
    if not isinstance(values, Csr):
        return np.asarray(values[rows])
    lengths = np.diff(values.indptr)
    entries = np.repeat(rows, lengths)
    indptr = np.concatenate([[0], lengths[rows].cumsum()])
    return Csr(values.data[entries], values.indices[entries], indptr, values.dims)
