"""One reading of the input: which columns are features, and their values as blocks."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa

from clio_client.contract.blocks import MAX_DIMS, Block
from clio_client.errors import DataError, ParamsError
from clio_ml.tables.convert import Converter, Piece, dtype_of
from clio_ml.tables.numbers import PLAIN, styles_of
from clio_ml.tables.options import EVERY_NUMBER, Reading, Roles
from clio_ml.tables.pairs import Pairs
from clio_ml.tables.readers.sources import reading_errors, tables_of
from clio_ml.tables.readers.table import NOT_UTF8, Table
from clio_ml.tables.streams import in_order
from clio_ml.tables.wording import listed

# Numbers that label a row and measure nothing: ids, a data frame's index, the result of an earlier run.
_LABEL = re.compile(r"id|unnamed: \d+|cluster_index", re.IGNORECASE).fullmatch


class Input:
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
        self.dims = MAX_DIMS if sparse else len(self.features)  # at most
        used = {*self.features, *self.appended, self._weight}
        empty = [name for name, column in table.columns.items() if column.is_empty and name not in used]
        # A column with no values at the top may have numbers further down, and must not be passed over then.
        self._watched = [] if roles.columns or sparse else [name for name in empty if not _LABEL(name)]
        self.rows = self.dropped = self.gaps = 0
        self._dropped_rows: list[int] = []  # of a data frame only: a file's might not fit in memory
        self._left_out: dict[str, None] = {}
        self._remarks: dict[str, str] = {}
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
            self.dropped += len(piece.dropped)
            if self.table.index is not None:
                self._dropped_rows += piece.dropped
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
            styles = styles_of(samples, table.usual_mark, table.name, table.typed)
        if weight and weight in table.columns:
            dtype_of(table, weight)  # refuses what is not numbers
        converter = Converter(
            table,
            features,
            weight,
            {name: table.find(name) for name in self.appended},
            [name for name in self._watched if name in table.columns],
            styles,
            self.pairs,
            self.roles.missing,
            max(dtype_of(table, name) for name in features),
        )
        self._note(table, {*features, *converter.appended.values(), weight})
        others = [name for name in converter.others if name in table.columns]
        with reading_errors(table.name):
            for part in table.parts(features, others, styles):
                yield partial(converter.convert, part)

    def _note(self, table: Table, used: set[str | None]) -> None:
        """Any file of a folder may have more columns, or a remark. A remark that recurs is given once."""
        shown = [name for name, column in table.columns.items() if not (column.is_empty and _LABEL(name))]
        self._left_out |= dict.fromkeys(name for name in (*shown, *table.partition) if name not in used)
        for remark in table.remarks:
            self._remarks.setdefault(remark.removeprefix(table.name), remark)

    def kept_index(self) -> Any:
        """A data frame's index, less the rows that were dropped. None for any other input."""
        return None if self.table.index is None else self.table.index.delete(self._dropped_rows)

    def summary(self) -> dict[str, Any]:
        return {
            "columns": self.features,
            "left_out": list(self._left_out),
            "dropped_rows": self.dropped,
            "filled_values": self.gaps,
            "remarks": list(self._remarks.values()),
        }


@contextmanager
def open_input(
    source: Any, reading: Reading, roles: Roles, expected: list[str] | None = None
) -> Iterator[Input]:
    with closing(tables_of(source, reading)) as tables:
        yield Input(tables, reading, roles, expected)
