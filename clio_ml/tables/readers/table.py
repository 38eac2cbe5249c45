"""What every reader gives: named columns with a sample of their values, then the rows in batches."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa

from clio_client.contract.blocks import Array, Csr
from clio_client.errors import DataError, ParamsError
from clio_ml.tables.numbers import is_missing, mostly_numeric
from clio_ml.tables.wording import suggestion

BATCH_BYTES = 4 << 20
SAMPLE_CELLS = 20_000  # over all columns, though each has at least LEAST_CELLS
LEAST_CELLS = 20
NOT_UTF8 = "is not UTF-8 text; give the file's encoding, as in --encoding cp1252 or --encoding utf-16"


@dataclass(frozen=True)
class Column:
    type: pa.DataType
    cells: Sequence[str] = ()  # of a text column, a sample of the values that are not missing

    @classmethod
    def of_text(cls, cells: Iterable[str | None], columns: int) -> Column:
        filled = [cell for cell in cells if cell]
        step = 1 + len(filled) // max(LEAST_CELLS, SAMPLE_CELLS // columns)
        # A step may fall on missing values alone in a column that has few others.
        for sample in (filled[::step], filled):
            if present := [cell.strip() for cell in sample if not is_missing(cell)]:
                break
        return cls(pa.string(), present)

    @property
    def is_text(self) -> bool:
        return bool(pa.types.is_string(self.type))

    @property
    def is_empty(self) -> bool:
        return self.is_text and not self.cells

    @property
    def is_numeric(self) -> bool:
        kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
        return any(kind(self.type) for kind in kinds) or mostly_numeric(self.cells)


@dataclass(frozen=True)
class Batch:
    cells: dict[str, pa.Array]
    places: Sequence[int]  # of each row, in the table's `unit`
    features: Array | Csr | None = None  # if the reader has them as numbers already; then not in `cells`


# Reading a batch is put off, so that several threads can share the work.
type Part = Callable[[], Batch]


@dataclass(kw_only=True)
class Table:
    name: str
    columns: dict[str, Column]  # none if the table has no rows
    parts: Callable[[list[str], list[str], dict[str, str]], Iterator[Part]]  # (features, others, styles)
    unit: str = "line"  # lines count from 1, and rows from 0
    numbered: Callable[[int], int] = int  # from a place to the number by which the user knows it
    named: bool = True  # whether the input names its columns
    usual_mark: str = "."
    typed: bool = False  # whether true numbers were made text, with the mark of --decimal or else a point
    index: Any = None  # of a data frame
    item_delimiter: str | None = None  # if the format has its own, and is always sparse
    labels: tuple[str, ...] = ()  # columns that describe a row, and are no features unless asked for
    partition: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def where(self, place: int, column: str) -> str:
        return f"{self.name}, {self.unit} {self.numbered(place)}, column {column!r}"

    def find(self, name: str) -> str:
        """The column of this name; failing that, the one that differs only in case or spacing."""
        if name in self.columns or name in self.partition:
            return name
        found = self._folded.get(folded(name), [])
        if len(found) == 1:
            return found[0]
        if found:
            raise ParamsError(f"{self.name} has both {found[0]!r} and {found[1]!r}; spell {name!r} exactly")
        names = [*self.columns, *self.partition]
        if any("\N{REPLACEMENT CHARACTER}" in each for each in names):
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
