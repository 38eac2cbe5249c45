"""Splitting delimited text into fields: with Arrow if it keeps to the standard, and otherwise row by row."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import chain, repeat, zip_longest
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from clio_client.contract.blocks import Array
from clio_client.errors import DataError
from clio_ml.tables.readers.chunks import MAX_LINE_BYTES, Chunk, count_lines, line_ends, quotes_in
from clio_ml.tables.readers.numbers import PLAIN
from clio_ml.tables.readers.table import NOT_UTF8, UNREADABLE, Batch, Places, Table, Wanted

_MAY_GROUP = re.compile(rb"\.\d{3}(?!\d)").search
_COMMON_GAPS = frozenset(("", "NA", "N/A", "null", "NULL", "\\N"))

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))  # a cell may hold a long vector


class Row(NamedTuple):
    line: int
    cells: list[str]


def rows_of(data: bytes, delimiter: str, line: int = 1, name: str | None = None) -> Iterator[Row]:
    """Those that are not blank. With the file's `name`, a quote that does not end its field is an error."""
    text = _without_padding(data.decode(errors="replace"), delimiter, line, name)
    reader, start = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), line
    for cells in reader:
        if any(map(str.strip, cells)):
            yield Row(line, cells)
        line = start + reader.line_num


def _without_padding(text: str, delimiter: str, line: int, name: str | None) -> str:
    """Less the spaces around each field, which would hide its quotes."""
    if '"' not in text and " " not in text:
        return text
    stop = re.escape(delimiter) + r"\r\n"
    first, last = f"(?<![^{stop}])", f"(?![^{stop}])"
    quoted = f'(?P<quoted>"[^"]*+(?:""[^"]*+)*+")(?= *{last})'

    def tidied(found: re.Match[str]) -> str:
        if found["stray"] and name:
            at = line + count_lines(text[: found.end()].encode()) - 1
            raise DataError(f"{name}, line {at}: a quoted value does not end with its field")
        return found["quoted"] or ""

    return re.sub(f'(?=[ "])(?:{first} *+(?:{quoted}|(?P<stray>"))|{first} +|(?<! ) ++{last})', tidied, text)


class Parser:
    """Gives the wanted columns of each chunk of a table."""

    def __init__(self, table: Table, delimiter: str, fields: int, wanted: Wanted) -> None:
        """`fields` is the width of the first row of data: the header's, but for trailing delimiters."""
        self._name, self._delimiter, self._wanted = table.name, delimiter, wanted
        self._columns = list(table.columns)
        self._spare = [f"\0{at}" for at in range(len(table.columns), fields)]
        self._fields = [*table.columns, *self._spare][:fields]
        text = dict.fromkeys([*wanted.names, *self._spare], pa.string())
        floats = text | dict.fromkeys(wanted.numbers.keys() - wanted.others, pa.float64())
        marks, gaps = {style or "." for style in wanted.numbers.values()}, list(_COMMON_GAPS | table.markers)
        # A cell that is no plain float sends its chunk to the second attempt, which leaves all as text.
        self._has_doubts = table.usual_mark != "." and PLAIN in wanted.numbers.values()
        self._attempts = [
            arrow_csv.ConvertOptions(
                column_types=types, include_columns=list(types), null_values=gaps, decimal_point=mark
            )
            for types, mark in ([(floats, min(marks))] if len(marks) == 1 else []) + [(text, ".")]
        ]

    def parse(self, chunk: Chunk) -> Batch:
        data, quotes = chunk.data, quotes_in(chunk.data)
        if not _holds(data, quotes - 1, f"{self._delimiter}\r\n ").any():
            quotes = quotes[:0]  # inch marks, if any
        if self._delimiter == " " and not len(quotes):
            chunk = replace(chunk, data=_squeezed(data))
        elif self._delimiter == " " and self._is_padded(data, quotes):
            return self._row_by_row(chunk)
        attempts = self._attempts[-1:] if self._has_doubts and _MAY_GROUP(data) else self._attempts
        for convert in attempts if self._are_paired(data, quotes) else ():
            with suppress(pa.ArrowInvalid, pa.ArrowKeyError):
                return self._with_arrow(chunk, quotes, convert) or self._row_by_row(chunk)
        return self._row_by_row(chunk)

    def _are_paired(self, data: bytes, quotes: Array) -> bool:
        """Whether every quote begins or ends a field, or is doubled."""
        beside = np.concatenate([quotes[::2] - 1, quotes[1::2] + 1])
        return len(quotes) % 2 == 0 and bool(_holds(data, beside, f'{self._delimiter}\r\n"').all())

    def _is_padded(self, data: bytes, quotes: Array) -> bool:
        """Whether a field begins or ends with a space outside quotes."""
        spaces, stops = np.flatnonzero(np.frombuffer(data, np.uint8) == ord(" ")), f"{self._delimiter}\r\n"
        at_edge = spaces[_holds(data, spaces - 1, stops) | _holds(data, spaces + 1, stops)]
        return bool((quotes.searchsorted(at_edge) % 2 == 0).any())

    def _with_arrow(self, chunk: Chunk, quotes: Array, convert: arrow_csv.ConvertOptions) -> Batch | None:
        data, quote = chunk.data, '"' if len(quotes) else False
        table = arrow_csv.read_csv(
            pa.py_buffer(data),
            arrow_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=self._fields),
            arrow_csv.ParseOptions(
                delimiter=self._delimiter, quote_char=quote, newlines_in_values=True, ignore_empty_lines=False
            ),
            convert,
        )
        (rows,) = table.combine_chunks().to_batches()
        if any(_is_blank(rows[name]).false_count for name in self._spare):
            return None
        batch = Batch.of(*self._filled(rows, chunk, quotes), self._wanted)
        for name, cells in batch.cells.items():
            if pa.types.is_string(cells.type) and not (trimmed := pc.ascii_trim(cells, " ")).equals(cells):
                if not quote:
                    batch.cells[name] = trimmed
                elif self._is_padded(data, quotes):
                    return None  # only the spaces outside quotes must go, and Arrow does not tell which
        return batch

    def _filled(self, rows: pa.RecordBatch, chunk: Chunk, quotes: Array) -> tuple[pa.RecordBatch, Places]:
        """The rows that are not blank, and the line on which each begins."""
        blank, data = _is_blank(rows[0]), chunk.data
        if blank.true_count:
            blank = reduce(pc.and_, map(_is_blank, rows.columns))
        if len(rows) == len(chunk.lines) and not blank.true_count:
            return rows, chunk.lines
        starts = np.concatenate([[0], np.flatnonzero(line_ends(data)[:-1]) + 1])
        first_lines = np.flatnonzero(quotes.searchsorted(starts) % 2 == 0)  # the others continue a cell
        bounds, filling = np.append(starts[first_lines], len(data)), f'{self._delimiter}" \t\r\n'.encode()
        kept = ~np.asarray(blank)
        for at in np.flatnonzero(blank):  # a column that was not read may have a value
            kept[at] = bool(data[bounds[at] : bounds[at + 1]].strip(filling))
        return rows if kept.all() else rows.filter(kept), chunk.lines.start + first_lines[kept]

    def _row_by_row(self, chunk: Chunk) -> Batch:
        rows = list(rows_of(chunk.data, self._delimiter, chunk.lines.start, self._name))
        width = len(self._columns)
        for line, cells in rows:
            if any(map(str.strip, cells[width:])):
                raise DataError(
                    f"{self._name}, line {line}: {len(cells)} fields in a table of {width}; "
                    f"quote a value that has {self._delimiter!r} in it, or give --delimiter or --skip-rows"
                )
        every = dict(zip(self._columns, columns_of(rows), strict=False))
        columns = {name: every[name] for name in self._wanted.names}
        if chunk.data.decode(errors="replace").count(UNREADABLE) > chunk.data.count(UNREADABLE.encode()):
            for name, column in columns.items():  # the others may hold any bytes
                if (at := pc.index(pc.match_substring(column, UNREADABLE), True).as_py()) >= 0:
                    raise DataError(f"{self._name}, line {rows[at].line}, column {name!r} {NOT_UTF8}")
        return Batch(columns, np.array([row.line for row in rows], np.int64))


def columns_of(rows: list[Row]) -> Iterator[pa.Array]:
    """Without end: what a short row lacks is blank."""
    columns = chain(zip_longest(*(row.cells for row in rows), fillvalue=""), repeat([""] * len(rows)))
    return (pa.array(cells, pa.string()) for cells in columns)


def _squeezed(data: bytes) -> bytes:
    """Columns that are aligned with spaces, with one space between them and none around."""
    codes = np.frombuffer(data, np.uint8)
    data = bytes(codes[(codes != ord(" ")) | (np.append(codes[1:], np.uint8(0)) > ord(" "))])
    return data.replace(b"\n ", b"\n").replace(b"\r ", b"\r").removeprefix(b" ")


def _holds(data: bytes, positions: Array, characters: str) -> Array:
    """Whether each position has one of these characters, or lies outside the data."""
    found = np.frombuffer(data, np.uint8).take(positions, mode="clip")
    return np.asarray(np.isin(found, list(characters.encode())) | (positions < 0) | (positions >= len(data)))


def _is_blank(cells: pa.Array) -> pa.Array:
    if not pa.types.is_string(cells.type):
        return cells.is_null()
    return pc.equal(pc.binary_length(pc.ascii_trim_whitespace(cells)), 0)
