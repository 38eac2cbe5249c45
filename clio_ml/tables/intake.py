"""One reading of the input: which columns are features, and their values as blocks."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clio_client.contract.blocks import Array, Block, Csr, compute_dtype
from clio_client.errors import DataError, ParamsError
from clio_ml.tables.numbers import PLAIN, NotANumberError, is_missing, mostly_numeric, styles_of, to_numbers
from clio_ml.tables.options import EVERY_NUMBER, Reading, Roles
from clio_ml.tables.pairs import Pairs
from clio_ml.tables.readers.sources import reading_errors, tables_of
from clio_ml.tables.readers.table import NOT_UTF8, Batch, Part, Table
from clio_ml.tables.streams import in_order
from clio_ml.tables.wording import listed

# Numbers that label a row and measure nothing: ids, a data frame's index, the result of an earlier run.
_LABEL = re.compile(r"id|unnamed: \d+|cluster_index", re.IGNORECASE).fullmatch


@dataclass(frozen=True)
class Piece:
    block: Block
    appended: pa.RecordBatch | None
    dropped: int  # rows
    gaps: int  # missing values that are still in the block, as NaN


class Intake:
    def __init__(
        self, tables: Iterator[Table], reading: Reading, roles: Roles, expected: list[str] | None
    ) -> None:
        """`expected` are the features, unless the roles name others or the table has no names."""
        self.table = table = next(tables)
        if expected and table.named and not roles.columns:
            roles = replace(roles, columns=tuple(expected))
        self._reading, self.roles = reading, roles
        self._tables = chain([table], tables)
        ids = [roles.id_column] if roles.id_column else []
        self.appended = list(dict.fromkeys(map(table.find, (*ids, *roles.append))))
        self.id_column = table.find(roles.id_column) if roles.id_column else None
        self._weight = table.find(roles.weight_column) if roles.weight_column else None
        pairs = Pairs(
            table.item_delimiter or reading.item_delimiter, reading.kv_delimiter, reading.decimal or PLAIN
        )
        self.features, sparse = self._choose(pairs)
        self.pairs = pairs if sparse else None
        used = {*self.features, *self.appended, self._weight}
        unused = {name: column for name, column in table.columns.items() if name not in used}
        empty = [name for name, column in unused.items() if column.is_text and not column.cells]
        self.left_out = [name for name in unused if not (name in empty and _LABEL(name))] + [
            name for name in table.partition if name not in used
        ]
        # A column with no values at the top may have numbers further down, and must not be passed over then.
        self._watched = [] if roles.columns or sparse else [name for name in empty if not _LABEL(name)]
        self.rows = self.dropped = self.gaps = 0
        if sparse and roles.standardize:
            raise ParamsError("sparse rows cannot be standardized: that would fill in their zeros")
        for name in self.features if sparse else ():
            if name in table.columns and not table.columns[name].is_text:
                raise DataError(f"{table.name}, column {name!r} holds no key:value text, so it is not sparse")
        for name in (*self.features, *self.appended):
            if "\N{REPLACEMENT CHARACTER}" in name:
                raise DataError(f"{table.name}: the column name {name!r} {NOT_UTF8}")

    def _choose(self, pairs: Pairs) -> tuple[list[str], bool]:
        """The features, and whether they are sparse."""
        table, roles = self.table, self.roles
        sparse = roles.sparse or table.item_delimiter is not None
        if roles.columns not in ((), EVERY_NUMBER):
            names = list(map(table.find, roles.columns))
            if len(set(names)) < len(names):
                raise ParamsError(f"--columns names a column twice: {listed(names)}")
            return names, sparse or any(
                pairs.fill(table.columns[n].cells) for n in names if n in table.columns
            )
        taken = {*table.labels, self._weight, self.id_column, *(() if roles.columns else self.appended)}
        free = {name: column for name, column in table.columns.items() if not (name in taken or _LABEL(name))}
        if table.item_delimiter:
            return list(free), True
        if roles.sparse:
            names = [
                name for name, column in free.items() if any(pairs.within in c for c in column.cells[:1])
            ]
        elif names := [name for name, column in free.items() if column.is_numeric]:
            return names, False
        else:
            names = [name for name, column in free.items() if pairs.fill(column.cells)]
        if not names:
            raise DataError(
                f"{table.name} has no {'key:value' if sparse else 'numeric'} column to cluster; it has "
                f"{listed(list(table.columns))}. Name some with --columns, or see --delimiter and --skip-rows"
            )
        return names, True

    def blocks(self, keep: Callable[[pa.RecordBatch], None] | None = None) -> Iterator[Block]:
        """The rows. Before each block, `keep` is given its appended columns, if there are any."""
        for piece in in_order(task for table in self._tables for task in self._tasks(table)):
            self.rows += len(piece.block)
            self.dropped += piece.dropped
            self.gaps += piece.gaps
            if len(piece.block):
                if keep and piece.appended is not None:
                    keep(piece.appended)
                yield piece.block
        if not self.rows:
            why = "every row has a missing value" if self.dropped else "it has no rows of data"
            raise DataError(f"{self.table.name} is empty: {why}")

    def _tasks(self, table: Table) -> Iterator[Callable[[], Piece]]:
        features = list(map(table.find, self.features))
        if in_path := table.partition.keys() & features:
            raise ParamsError(f"{min(in_path)!r} is a partition: it can be appended, but not clustered")
        weight = table.find(self._weight) if self._weight else None
        numeric = [name for name in (*(() if self.pairs else features), weight) if name in table.columns]
        samples = {name: table.columns[name].cells for name in numeric if name}
        if self._reading.decimal:
            styles = dict.fromkeys(samples, self._reading.decimal)
        else:
            styles = styles_of(samples, table.usual_mark, table.name)
        converter = _Converter(
            table,
            features,
            weight,
            {name: table.find(name) for name in self.appended},
            [name for name in self._watched if name in table.columns],
            styles,
            self.pairs,
            self.roles.missing,
            _dtype(table, features),
        )
        others = [name for name in converter.others if name in table.columns]
        with reading_errors(table.name):
            for part in table.parts(features, others, styles):
                yield partial(converter.convert, part)

    def summary(self) -> dict[str, Any]:
        return {
            "columns": self.features,
            "left_out": self.left_out,
            "dropped_rows": self.dropped,
            "filled_values": self.gaps,
            "remarks": self.table.remarks,
        }


@contextmanager
def intake_of(
    source: Any, reading: Reading, roles: Roles, expected: list[str] | None = None
) -> Iterator[Intake]:
    with closing(tables_of(source, reading)) as tables:
        yield Intake(tables, reading, roles, expected)


def _dtype(table: Table, features: list[str]) -> np.dtype[Any]:
    """Narrow numbers are clustered as float32, as they are in an array."""
    dtypes = []
    for name in features:
        kind = table.columns[name].type
        if pa.types.is_floating(kind) or pa.types.is_integer(kind):
            dtypes.append(
                compute_dtype(np.dtype(f"{'f' if pa.types.is_floating(kind) else 'i'}{kind.byte_width}"))
            )
        elif pa.types.is_string(kind) or pa.types.is_decimal(kind) or pa.types.is_boolean(kind):
            dtypes.append(np.dtype(np.float64))
        else:
            raise DataError(f"{table.name}, column {name!r} holds {kind}, not numbers")
    return max(dtypes)


@dataclass(frozen=True)
class _Converter:
    """Turns the batches of one table into pieces. Names are as that table spells them."""

    table: Table
    features: list[str]
    weight: str | None
    appended: dict[str, str]  # by the name in the output
    watched: list[str]
    styles: dict[str, str]
    pairs: Pairs | None
    missing: str
    dtype: np.dtype[Any]

    @property
    def others(self) -> list[str]:
        return list(dict.fromkeys([*self.appended.values(), *self.watched, *filter(None, [self.weight])]))

    def convert(self, part: Part) -> Piece:
        with reading_errors(self.table.name):
            batch = part()
            for name, value in self.table.partition.items():
                batch.cells[name] = pa.repeat(value, len(batch.places))
            self._watch(batch)
            values = self._values(batch)
        weights = self._numbers(batch, self.weight) if self.weight else None
        columns = {name: batch.cells[found] for name, found in self.appended.items()}
        appended = pa.record_batch(columns) if columns else None
        gaps = np.zeros((len(values), 0), bool) if isinstance(values, Csr) else self._gaps(batch, values)
        drop = gaps.any(axis=1) if self.missing == "drop" else np.zeros(len(values), bool)
        if weights is not None:
            drop |= self._weight_gaps(batch, weights)
        if not drop.any():
            return Piece(Block(values, weights), appended, 0, int(np.count_nonzero(gaps)))
        kept = np.asarray(~drop)
        block = Block(selected(values, kept), None if weights is None else weights[kept])
        return Piece(block, None if appended is None else appended.filter(kept), int(drop.sum()), 0)

    def _where(self, batch: Batch, row: int, column: str) -> str:
        return self.table.where(batch.places[row], column)

    def _values(self, batch: Batch) -> Array | Csr:
        if isinstance(batch.features, Csr):
            return batch.features
        if self.pairs:
            columns = {name: batch.cells[name] for name in self.features}
            return self.pairs.parse(columns, partial(self._where, batch))
        if batch.features is not None:
            return np.ascontiguousarray(batch.features, self.dtype)
        return np.stack([self._numbers(batch, name) for name in self.features], axis=1, dtype=self.dtype)

    def _numbers(self, batch: Batch, name: str) -> Array:
        try:
            return to_numbers(batch.cells[name], self.styles.get(name, PLAIN))
        except NotANumberError as error:
            cell = batch.cells[name][error.row].as_py()
            hint = "correct it, or leave the column out with --columns"
            if re.fullmatch(r"[-+\d\s]*[.,][\d\s.,]+", cell):
                hint = "correct it, or give the decimal mark with --decimal"
            elif (
                self.table.unit == "line"
                and batch.places[error.row] < 10
                and not error.row
                and cell.isalpha()
            ):
                hint += "; if the header is on this line, see --skip-rows"
            raise DataError(
                f"{self._where(batch, error.row, name)}: {cell!r:.60} is not a number; {hint}"
            ) from None

    def _gaps(self, batch: Batch, values: Array) -> Array:
        """Where values are missing, if that is allowed."""
        finite = np.isfinite(values)
        if finite.all():
            return finite[:, :0]
        refused = ~finite if self.missing == "error" else np.isinf(values)
        if refused.any():
            row, column = divmod(int(refused.argmax()), values.shape[1])
            why = "is missing; give --missing drop or --missing mean, or leave the column out with --columns"
            why = why if np.isnan(values[row, column]) else "is infinite"
            raise DataError(f"{self._where(batch, row, self.features[column])}: the value {why}")
        return ~finite

    def _weight_gaps(self, batch: Batch, weights: Array) -> Array:
        gaps = np.isnan(weights)
        refused = (weights < 0) | np.isinf(weights) | (gaps & (self.missing != "drop"))
        if refused.any():
            row = int(refused.argmax())
            why = "is missing; give --missing drop" if gaps[row] else "must be finite and not negative"
            raise DataError(f"{self._where(batch, row, str(self.weight))}: the weight {why}")
        return gaps

    def _watch(self, batch: Batch) -> None:
        for name in self.watched:
            distinct = pc.unique(batch.cells[name]).drop_null()[:100].to_pylist()
            cells = [str(cell) for cell in distinct if not is_missing(str(cell))]
            if mostly_numeric(cells):
                row = pc.index(batch.cells[name].cast(pa.string()), cells[0]).as_py()
                raise DataError(
                    f"{self._where(batch, row, name)} has numbers, but its first rows are all missing; "
                    "say whether to use it with --columns, and see --missing"
                )


def selected(values: Array | Csr, rows: Array) -> Array | Csr:
    """A copy of the rows that a mask picks."""
    if not isinstance(values, Csr):
        return np.asarray(values[rows])
    lengths = np.diff(values.indptr)
    entries = np.repeat(rows, lengths)
    indptr = np.concatenate([[0], lengths[rows].cumsum()])
    return Csr(values.data[entries], values.indices[entries], indptr, values.dims)
