"""CSV and its kin."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from io import BufferedReader
from itertools import chain, islice

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from clio_client.errors import DataError
from clio_ml.tables.options import Reading
from clio_ml.tables.readers.chunks import Chunk, chunks, count_lines, count_quotes, line_start
from clio_ml.tables.readers.fields import field_names, is_blank, parsed, records_of
from clio_ml.tables.readers.layout import (
    TOP_ROWS,
    find_delimiter,
    find_header,
    labelled_total,
    without_footer,
)
from clio_ml.tables.readers.table import (
    LEAST_CELLS,
    NOT_UTF8,
    UNREADABLE,
    Batch,
    Column,
    Part,
    Table,
    made_up_names,
    unique_names,
)

HEAD_BYTES = 512 << 10  # of the file, from which the layout and the columns' kinds are judged
USUAL_MARKS = {",": ".", " ": ".", ";": ","}  # by delimiter; tabs and bars are used with either decimal mark
_COMMON_GAPS = ["", "NA", "N/A", "null", "NULL", "\\N"]  # any other marker sends a chunk the slower way


def read_delimited(file: BufferedReader, name: str, reading: Reading) -> Table:
    rest = chunks(file, name, quoted=True)
    top = _after(next(rest), reading.skip_rows or 0)
    enough = max(HEAD_BYTES, _line_end(top.data, LEAST_CELLS))
    text = top.data[: len(top.data) if len(top.data) <= enough else line_start(top.data, enough)]
    delimiter, width = find_delimiter(text[: _line_end(text, TOP_ROWS)], reading.delimiter)
    head = records_of(text.decode(errors="replace"), delimiter, width, top.lines.start)
    rows = list(islice(head.rows(), TOP_ROWS))
    first, start = find_header(rows, name, reading) if rows else (0, 0)
    if start >= len(rows):
        return Table(name=name, columns={}, parts=lambda *_: iter(()))
    named, header, fields = start > first, rows[first].cells, len(rows[start].cells)
    if header[0] == "#" and delimiter == " " and len(header) > fields:
        header = header[1:]  # as numpy.savetxt writes it
    names = unique_names(header) if named else made_up_names(fields)
    parser = _Parser(name, delimiter, {column: at for at, column in enumerate(names)}, fields)
    top = _after(top, rows[start].line - top.lines.start)

    def parts(numbers: dict[str, str], others: list[str]) -> Iterator[Part]:
        for chunk in chain([top], rest):
            if chunk.last:
                data = without_footer(chunk.data, delimiter, reading.footer or 0)
                chunk = replace(chunk, data=data, lines=chunk.lines[: count_lines(data)])
                if reading.footer is None and reading.totals != "keep":
                    table.total_line = labelled_total(chunk, delimiter, name, reading.totals == "error")
            yield partial(parser.parse, chunk, numbers, others)

    table = Table(
        name=name,
        columns={key: Column.of(head.column(at)[start:], len(names)) for at, key in enumerate(names)},
        parts=parts,
        named=named,
        usual_mark=USUAL_MARKS.get(delimiter),
    )
    if first:
        table.remarks.append(f"{name}: the table starts at line {rows[first].line}")
    if start > first + 1:
        table.remarks.append(f"{name}: line {rows[first + 1].line} was taken for units, and left out")
    if not named:
        table.remarks.append(f"{name} has no header, so its columns are called f0, f1, ...")
    return table


def _line_end(data: bytes, lines: int) -> int:
    ends = re.finditer(rb"\r\n?|\n", data)
    return next((end.end() for count, end in enumerate(ends, 1) if count == lines), len(data)) if lines else 0


def _after(chunk: Chunk, lines: int) -> Chunk:
    return replace(chunk, data=chunk.data[_line_end(chunk.data, lines) :], lines=chunk.lines[lines:])


@dataclass(frozen=True)
class _Parser:
    name: str
    delimiter: str
    positions: dict[str, int]
    fields: int  # in the first row of data, which may differ from the header by trailing delimiters

    def parse(self, chunk: Chunk, numbers: dict[str, str], others: list[str]) -> Batch:
        """`numbers` has the style of each column that may come as numbers; `others` must stay text."""
        wanted = list(dict.fromkeys([*numbers, *others]))
        marks = {style or "." for style in numbers.values()}
        attempts = [(numbers.keys() - others, min(marks))] if len(marks) == 1 else []
        for floats, mark in (*attempts, (set(), ".")):
            with suppress(pa.ArrowInvalid, pa.ArrowKeyError):
                return self._regular(chunk, wanted, floats, mark) or self._irregular(chunk, wanted)
        return self._irregular(chunk, wanted)

    def _regular(self, chunk: Chunk, wanted: list[str], floats: set[str], mark: str) -> Batch | None:
        """None unless each line is one whole row."""
        quotes = count_quotes(chunk.data, len(chunk.data))
        if quotes % 2 or (quotes and f'{self.delimiter} "'.encode() in chunk.data):
            return None
        types = {
            str(self.positions[name]): pa.float64() if name in floats else pa.string() for name in wanted
        }
        types |= dict.fromkeys(field_names(self.fields)[len(self.positions) :], pa.string())
        convert = csv.ConvertOptions(
            column_types=types, include_columns=list(types), null_values=_COMMON_GAPS, decimal_point=mark
        )
        table = parsed(chunk.data, self.delimiter, self.fields, convert, quote_char='"' if quotes else False)
        if len(table) != len(chunk.lines):
            return None
        columns = [column.chunk(0) for column in table.combine_chunks().columns]
        if any(is_blank(column).false_count for column in columns[len(wanted) :]):
            return None
        if is_blank(columns[0]).true_count and reduce(pc.and_, map(is_blank, columns)).true_count:
            return None
        cells = dict(zip(wanted, columns, strict=False))
        for name in cells.keys() - floats:
            trimmed = pc.ascii_trim(cells[name], " ")
            if quotes and not trimmed.equals(cells[name]):
                return None  # spaces within quotes are part of the value
            cells[name] = trimmed
        return Batch(cells, chunk.lines)

    def _irregular(self, chunk: Chunk, wanted: list[str]) -> Batch:
        text = chunk.data.decode(errors="replace")  # a column that is not wanted may hold any bytes
        records = records_of(text, self.delimiter, self.fields, chunk.lines.start, self.name)
        if (too_wide := records.filled > len(self.positions)).any():
            row = too_wide.argmax()
            raise DataError(
                f"{self.name}, line {records.lines[row]}: {records.widths[row]} fields in a table of "
                f"{len(self.positions)}; quote a value that has {self.delimiter!r} in it, "
                "or give --delimiter or --skip-rows"
            )
        cells = {name: records.column(self.positions[name]) for name in wanted}
        if text.count(UNREADABLE) > chunk.data.count(UNREADABLE.encode()):
            for name, column in cells.items():
                if (row := pc.index(pc.match_substring(column, UNREADABLE), True).as_py()) >= 0:
                    raise DataError(f"{self.name}, line {records.lines[row]}, column {name!r} {NOT_UTF8}")
        return Batch(cells, records.lines)
