"""Cells that hold several numbers: vectors, such as `[0.5, 1]`, and key:value pairs, such as `0:1.5,7:2`."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clio_client.contract.blocks import MAX_DIMS, Array, Csr
from clio_client.contract.checks import first_disorder
from clio_client.errors import DataError, LimitError
from clio_ml.tables.readers.numbers import PLAIN, NotANumberError, are_missing, text_bytes, to_numbers
from clio_ml.tables.readers.table import Column

_WRITTEN = re.compile(r"[\[{]\s*(np\.\w+\()?[-+]?\.?\d").match  # braces as in PostgreSQL

FULL_DIMS = 100  # a centre up to this wide is written with its zeros


def vector_width(column: Column) -> int | None:
    """The usual length of its vectors. None for any other column, such as one of lists of ids."""
    if column.head is None:
        return None
    if column.is_text:
        if not column.cells or 2 * sum(map(bool, map(_WRITTEN, column.cells))) <= len(column.cells):
            return None
        fractions = "." in column.cells[0]
    elif hasattr(column.type, "value_field"):
        fractions = pa.types.is_floating(column.type.value_type)
        if not (fractions or pa.types.is_integer(column.type.value_type)):
            return None
    else:
        return None
    lengths = Counter(pc.list_value_length(as_lists(column.head)).drop_null().to_pylist())
    for width, rows in lengths.most_common(1):
        if width and (fractions or 10 * rows >= 9 * lengths.total()):
            return int(width)
    return None


def as_lists(cells: pa.Array) -> pa.Array:
    """Text is split at commas or spaces, and its items stay text."""
    if not pa.types.is_string(cells.type):
        return cells
    if b"np." in bytes(text_bytes(cells)):  # a list of NumPy's numbers, as in [np.float32(0.5)]
        cells = pc.replace_substring_regex(cells, r"np\.\w+\(|\)", "")
    items = pc.ascii_trim(pc.replace_substring(cells, ",", " "), "[]{} \t\r\n")
    is_missing = are_missing(pc.utf8_slice_codeunits(items, 0, 8))
    return pc.ascii_split_whitespace(pc.if_else(is_missing, None, items))


@dataclass(frozen=True)
class Pairs:
    between: str
    within: str
    style: str = PLAIN  # of the values

    def fill(self, cells: Sequence[str]) -> bool:
        """Whether these cells are plainly pairs. One pair in every cell might be a time of day."""
        pair = rf"\d+ *{re.escape(self.within)} *[-+.\deE]+"
        several = re.compile(f"{pair} *{re.escape(self.between)} *{pair}")
        return any(map(several.match, cells)) and 2 * sum(bool(re.match(pair, c)) for c in cells) > len(cells)

    def parse(self, columns: dict[str, pa.Array], where: Callable[[int, str], str]) -> Csr:
        """The columns' pairs, merged into one row each. An empty cell has none."""
        parsed = [self._entries(name, cells, where) for name, cells in columns.items()]
        rows, keys, values = map(np.concatenate, zip(*parsed, strict=True))
        count = len(next(iter(columns.values())))
        indptr = np.concatenate([[0], np.bincount(rows, minlength=count).cumsum()])
        merged = Csr(values, keys.astype(np.int32), indptr, int(keys.max(initial=0)) + 1)
        if len(columns) == 1 and first_disorder(merged) is None:
            return merged
        order = np.argsort(rows * MAX_DIMS + keys, kind="stable")
        merged = Csr(values[order], merged.indices[order], indptr, merged.dims)
        if (at := first_disorder(merged)) is not None:
            name = np.repeat(list(columns), [len(each[0]) for each in parsed])[order[at]]
            raise DataError(f"{where(rows[order[at]], str(name))}: the key {merged.indices[at]} is repeated")
        return merged

    def _entries(
        self, name: str, cells: pa.Array, where: Callable[[int, str], str]
    ) -> tuple[Array, Array, Array]:
        """The row, key and value of every pair."""

        def refuse(at: int) -> NoReturn:
            raise DataError(
                f"{where(rows[at], name)}: {items[at].as_py()!r:.60} is not a whole key, {self.within!r} and "
                "a finite number; see --item-delimiter and --kv-delimiter"
            )

        lists = pc.split_pattern(cells.cast(pa.string()), self.between)
        items = pc.ascii_trim_whitespace(lists.flatten())
        filled = pc.not_equal(items, "")
        rows, items = lists.value_parent_indices().filter(filled).to_numpy(), items.filter(filled)
        halves = pc.split_pattern(items, self.within, max_splits=1)
        if (at := pc.index(pc.list_value_length(halves), 1).as_py()) >= 0:
            refuse(at)
        key_text = pc.ascii_rtrim_whitespace(pc.list_element(halves, 0))
        if (at := pc.index(pc.ascii_is_decimal(key_text), False).as_py()) >= 0:
            refuse(at)
        try:
            keys, values = to_numbers(key_text), to_numbers(pc.list_element(halves, 1), self.style)
        except NotANumberError as error:
            refuse(error.row)
        if not np.isfinite(values).all():
            refuse(int(np.isfinite(values).argmin()))
        if keys.max(initial=0) >= MAX_DIMS:
            at = int(np.argmax(keys >= MAX_DIMS))
            raise LimitError(
                f"{where(rows[at], name)}: the key {key_text[at].as_py():.60} is past the limit of "
                f"{MAX_DIMS:,} features; number the keys from 0"
            )
        return rows.astype(np.int64), keys.astype(np.int64), values

    def write(self, centers: Array, columns: int) -> list[list[str]]:
        """For each column, every centre's share of the keys."""
        dims = centers.shape[1]

        def cell(center: Array, keys: Array) -> str:
            keys = keys if dims <= FULL_DIMS else keys[center[keys] != 0]
            values = pa.array(center[keys]).cast(pa.string()).to_pylist()
            return self.between.join(
                f"{key}{self.within}{v}" for key, v in zip(keys.tolist(), values, strict=True)
            )

        return [
            [cell(center, keys) for center in centers] for keys in np.array_split(np.arange(dims), columns)
        ]
