"""One reading of the input: its features as blocks, and where each row came from."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np
import pyarrow as pa

from clio_client.contract.blocks import MAX_DIMS, Array, Block, Csr
from clio_client.errors import DataError, ParamsError
from clio_ml.tables.options import EVERY_NUMBER, Reading, Roles
from clio_ml.tables.readers.numbers import PLAIN, styles_of
from clio_ml.tables.readers.sources import reading_errors, tables_of
from clio_ml.tables.readers.table import NOT_UTF8, UNREADABLE, Places, Table
from clio_ml.tables.rows.categories import MOST_CATEGORIES, Categories
from clio_ml.tables.rows.convert import Converter, Piece, selected
from clio_ml.tables.rows.features import Feature, chosen_features, matched_features, spans
from clio_ml.tables.rows.identifiers import is_label
from clio_ml.tables.rows.lists import Pairs
from clio_ml.tables.rows.totals import screened
from clio_ml.tables.streams import in_order
from clio_ml.tables.wording import listed

FEW_CATEGORIES = 12  # a text column with no more is worth suggesting for --categorical


@dataclass(frozen=True)
class Origin:
    """Consecutive rows of the input, for the tables that have a row for each of them."""

    file: str
    unit: str
    places: Places  # by which errors know the rows
    first_row: int  # of its file, from 0
    start: int  # how many rows before these are clustered
    kept: Array  # (rows,) bool: whether each is clustered
    appended: dict[str, pa.Array]


class Input:
    def __init__(
        self,
        tables: Iterator[Table],
        reading: Reading,
        roles: Roles,
        expected: Sequence[Feature],
        id_column: str | None,
    ) -> None:
        self.table = table = next(tables)
        if id_column and table.has(id_column) and not roles.id_column:
            roles = replace(roles, id_column=id_column)
        self._reading, self.roles = reading, roles
        self._tables = chain([table], tables)
        self.id_column = table.find(roles.id_column) if roles.id_column else None
        self.appended = list(dict.fromkeys([*filter(None, [self.id_column]), *map(table.find, roles.append)]))
        self._weight = table.find(roles.weight_column) if roles.weight_column else None
        pairs = Pairs(
            table.item_delimiter or reading.item_delimiter, reading.kv_delimiter, reading.decimal or PLAIN
        )
        choose = partial(matched_features, expected) if expected else chosen_features
        self._features = choose(table, roles, pairs, self.appended)
        self.pairs = pairs if self._features[0].kind == "pairs" else None
        self._categories = {
            read.start: Categories(each) for each, read, _ in spans(self._features) if each.kind == "category"
        }
        self.columns = [feature.name for feature in self._features]
        for name in (*self.columns, *self.appended):
            if UNREADABLE in name:
                raise DataError(f"{table.name}: the column name {name!r} {NOT_UTF8}")
        self._excluded = set(map(table.find, roles.exclude))
        self._is_guessed = not (expected or self.pairs) and (
            not roles.columns or EVERY_NUMBER in roles.columns
        )
        self.rows = self._dropped = self._totals = self._gaps = 0
        self._left_out: dict[str, None] = {}
        self._remarks: dict[str, str] = {}

    @property
    def features(self) -> list[Feature]:
        """With the categories that have been read so far."""
        return [
            replace(each, categories=tuple(self._categories[read.start].codes))
            if each.kind == "category"
            else each
            for each, read, _ in spans(self._features)
        ]

    @property
    def dims(self) -> int:
        """The most that the clustered rows can have."""
        width = sum(MOST_CATEGORIES if each.kind == "category" else each.width for each in self._features)
        return MAX_DIMS if self.pairs else width

    def blocks(self, keep: Callable[[Origin], None] | None = None) -> Iterator[Block]:
        """The rows that are clustered, in the input's own units. `keep` gets each origin before its block."""
        pieces = in_order(task for table in self._tables for task in self._tasks(table))
        for table, own in groupby(pieces, lambda piece: piece.table):
            first_row = 0
            for piece in self._screened(own, table):
                if keep and len(piece.kept):
                    where = table.name, table.unit, piece.places, first_row
                    keep(Origin(*where, self.rows, piece.kept, piece.appended))
                first_row += len(piece.kept)
                if len(block := self._kept(piece)):
                    self.rows += len(block)
                    yield block
            self._note(table)
        if not self.rows:
            why = "every row has a missing value" if self._dropped else "it has no rows of data"
            raise DataError(f"{self.table.name} is empty: {why}")

    def _tasks(self, table: Table) -> Iterator[Callable[[], Piece]]:
        features = [replace(each, name=table.find(each.name)) for each in self._features]
        weight = table.find(self._weight) if self._weight else None
        appended = {name: table.find(name) for name in self.appended}
        numeric = [*(each.name for each in features if each.is_amount), *filter(None, [weight])]
        samples = {name: table.columns[name].cells for name in numeric if name in table.columns}
        if self._reading.decimal:
            styles = dict.fromkeys(samples, self._reading.decimal)
        else:
            styles = styles_of(samples, table.usual_mark, table.name, table.typed)
        known = {*(each.name for each in features), *appended.values(), *numeric, *self._excluded}
        empty = [name for name, column in table.columns.items() if column.is_empty and not is_label(name)]
        watched = [name for name in empty if self._is_guessed and name not in known]
        converter = Converter(
            table,
            features,
            weight,
            appended,
            watched,
            known if self._is_guessed else None,
            styles,
            self.pairs,
            self.roles.missing,
        )
        with reading_errors(table.name):
            for part in converter.parts():
                yield partial(converter.convert, part)

    def _screened(self, pieces: Iterator[Piece], table: Table) -> Iterator[Piece]:
        columns = [read.start for each, read, _ in spans(self._features) if each.is_amount]
        if not columns or table.is_matrix or self._reading.totals == "keep" or self._reading.footer == 0:
            return pieces
        return screened(pieces, columns, drop=self._reading.totals == "drop")

    def _kept(self, piece: Piece) -> Block:
        values, weights = piece.values, piece.weights
        if not piece.kept.all():
            self._totals += piece.totals
            self._dropped += int(np.count_nonzero(~piece.kept))
            values, weights = selected(values, piece.kept), None if weights is None else weights[piece.kept]
        if not isinstance(values, Csr):
            values = values.astype(piece.dtype, copy=False)
            for column, names in piece.categories.items():
                self._categories[column].renumber(values[:, column], names)
            if self.roles.missing == "mean":
                self._gaps += int(np.count_nonzero(np.isnan(values)))
        return Block(values, weights)

    def _note(self, table: Table) -> None:
        """Any file of a folder may have more columns, or a remark. A remark that recurs is given once."""
        if absent := table.assumed_columns - table.late_columns:
            raise ParamsError(f"{table.name} has no column {min(absent)!r}")
        shown = [name for name, column in table.columns.items() if not (column.is_empty and is_label(name))]
        used = set(map(table.find, filter(None, [*self.columns, *self.appended, self._weight])))
        names = *shown, *sorted(table.late_columns), *table.partition
        self._left_out |= dict.fromkeys(name for name in names if name not in used)
        for remark in table.remarks:
            self._remarks.setdefault(remark.removeprefix(table.name), remark)

    def summary(self) -> dict[str, Any]:
        """What became of every column and row, once they have all been read."""
        categories = self._categories.values()
        return {
            "columns": self.columns,
            "categorical": [each.name for each in self._features if each.kind == "category"],
            "log": [each.name for each in self._features if each.kind == "log"],
            "appended": self.appended,
            "weight_column": self._weight,
            "left_out": list(self._left_out),
            "dropped_rows": self._dropped - self._totals,
            "total_rows": self._totals,
            "filled_values": self._gaps,
            "remarks": [
                *self._remarks.values(),
                *(text for each in categories for text in each.remarks()),
                *self._suggestions(),
            ],
            "warnings": [text for each in categories for text in each.warnings()],
        }

    def _suggestions(self) -> list[str]:
        def has_few_values(name: str) -> bool:
            column = self.table.columns.get(name)
            if column is None or name in self._excluded or column.is_numeric:
                return False
            few = min(FEW_CATEGORIES, len(column.cells) // 2)
            return pa.types.is_boolean(column.type) or 1 < len(set(column.cells)) <= few

        names = list(filter(has_few_values, self._left_out)) if self._is_guessed else []
        return (
            [f"Columns with few values can be clustered with --categorical: {listed(names)}"] if names else []
        )


@contextmanager
def open_input(
    source: Any,
    reading: Reading,
    roles: Roles,
    expected: Sequence[Feature] = (),
    id_column: str | None = None,
) -> Iterator[Input]:
    """`expected` are a model's features, and `id_column` is its column of ids, which a table may lack."""
    with closing(tables_of(source, reading)) as tables:
        yield Input(tables, reading, roles, expected, id_column)
