"""What every reader gives: named columns with a sample of their values, then the rows in batches."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from clio_client.contract.blocks import Array, Csr
from clio_client.errors import DataError, ParamsError
from clio_ml.tables.readers.numbers import are_missing, is_missing, meant_as_numbers
from clio_ml.tables.wording import suggestion

BATCH_BYTES = 4 << 20
SAMPLE_CELLS = 20_000  # over all columns, though each has about LEAST_CELLS at least
LEAST_CELLS = 8
UNREADABLE = "\N{REPLACEMENT CHARACTER}"  # what bytes that are not UTF-8 become
NOT_UTF8 = "is not UTF-8 text; give the file's encoding, as in --encoding cp1252 or --encoding utf-16"


@dataclass(frozen=True)
class Column:
    type: pa.DataType
    head: pa.Array | None = None  # its first rows; none for a column of a matrix
    cells: Sequence[str] = ()  # of a text column, a sample of the values that are not missing

    @classmethod
    def of(cls, head: pa.Array, columns: int) -> Column:
        """`columns` is how many the table has."""
        if not pa.types.is_string(head.type):
            return cls(head.type, head)
        filled = [cell for cell in head.to_pylist() if cell]
        step = 1 + len(filled) // max(LEAST_CELLS, SAMPLE_CELLS // columns)
        # A step may fall on missing values alone in a column that has few others.
        for sample in (filled[::step], filled):
            if present := [cell.strip() for cell in sample if not is_missing(cell)]:
                break
        return cls(head.type, head, present)

    @property
    def is_text(self) -> bool:
        return bool(pa.types.is_string(self.type))

    @property
    def is_empty(self) -> bool:
        return self.is_text and not self.cells

    @cached_property
    def is_numeric(self) -> bool:
        kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
        return any(kind(self.type) for kind in kinds) or meant_as_numbers(self.cells)


type Places = range | Array


@dataclass(frozen=True)
class Wanted:
    """The columns to be read. One may be among both the numbers and the others."""

    numbers: dict[str, str]  # each with its style
    lists: list[str]  # of vectors or key:value pairs
    others: list[str]  # to be left as they are written

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.numbers, *self.lists, *self.others]))


@dataclass(frozen=True)
class Batch:
    cells: dict[str, pa.Array]
    places: Places  # of each row, in the table's `unit`
    numbers: Array | Csr | None = None  # the wanted ones, if the reader has them; then not in `cells`
    late: dict[str, int] = field(default_factory=dict)  # keys that the first rows lacked, and their places

    @classmethod
    def of(cls, rows: pa.RecordBatch, places: Places, wanted: Wanted) -> Batch:
        """`rows` begin with `wanted.names`. Floats are taken all at once, since they may be many columns."""
        floats = rows.select(range(len(wanted.numbers)))
        if set(floats.schema.types) not in ({pa.float32()}, {pa.float64()}):
            return cls(dict(zip(wanted.names, rows.columns, strict=False)), places)
        cells = {name: rows[name] for name in (*wanted.lists, *wanted.others)}
        return cls(cells, places, floats.to_tensor(null_to_nan=True, row_major=False).to_numpy())


# Reading a batch is put off, so that several threads can share the work.
type Part = Callable[[], Batch]


@dataclass(kw_only=True, eq=False)
class Table:
    name: str
    columns: dict[str, Column]  # none if the table has no rows
    parts: Callable[[Wanted], Iterator[Part]]
    unit: str = "line"  # lines count from 1, and rows from 0
    numbered: Callable[[Places], Places] = lambda places: places  # as the user knows them
    named: bool = True  # whether the input names its columns
    is_matrix: bool = False  # whether it is nothing but numbers, with no ids or totals among them
    open_ended: bool = False  # whether rows further down may have more columns
    late_columns: set[str] = field(default_factory=set)  # those that have come so far
    assumed_columns: set[str] = field(default_factory=set)  # those that were asked for, and may yet come
    total_line: int | None = None  # of a row that calls itself a total; known once all the rows are read
    usual_mark: str | None = "."  # the decimal mark that goes with the format, if one does
    typed: bool = False  # whether true numbers were made text, with the mark of --decimal or else a point
    index: Any = None  # of a data frame
    item_delimiter: str | None = None  # if the format has its own, and is always sparse
    labels: tuple[str, ...] = ()  # columns that describe a row, and are no features unless asked for
    partition: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    @cached_property
    def markers(self) -> frozenset[str]:
        """How the numeric columns mark a missing value. Elsewhere NA may be a region, and None a plan."""
        heads = [each.head for each in self.columns.values() if each.cells and each.is_numeric]
        cells = pc.utf8_trim_whitespace(pa.chunked_array(heads, pa.string()))
        return frozenset(pc.unique(cells.filter(are_missing(cells))).to_pylist())

    def has(self, name: str) -> bool:
        return folded(name) in self._folded

    def find(self, name: str) -> str:
        """The column of this name; failing that, the one that differs only in case or spacing."""
        if name in self.columns or name in self.partition:
            return name
        found = self._folded.get(folded(name), [])
        if len(found) == 1:
            return found[0]
        if found:
            raise ParamsError(f"{self.name} has both {found[0]!r} and {found[1]!r}; spell {name!r} exactly")
        if self.open_ended:
            self.columns[name] = Column(pa.string())
            self.assumed_columns.add(name)
            return name
        names = [*self.columns, *self.partition]
        if any(UNREADABLE in each for each in names):
            raise DataError(f"{self.name} has no column {name!r}, and its header {NOT_UTF8}")
        raise ParamsError(f"{self.name} has no column {name!r}; {suggestion(name, names)}")

    @cached_property
    def _folded(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in (*self.columns, *self.partition):
            names.setdefault(folded(name), []).append(name)
        return names


def folded(name: str) -> str:
    """Our own CSV has an apostrophe before a name that looks like a formula."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removeprefix("'")


def unique_names(header: Iterable[object]) -> list[str]:
    """Blank and repeated names are told apart in the way that pandas has made familiar."""
    names: dict[str, None] = {}
    for position, cell in enumerate(header):
        name = base = str(cell).strip() or f"Unnamed: {position}"
        repeats = 0
        while name in names:
            repeats += 1
            name = f"{base}.{repeats}"
        names[name] = None
    return list(names)


def made_up_names(count: int) -> list[str]:
    return [f"f{position}" for position in range(count)]
