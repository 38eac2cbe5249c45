"""CSV and its kin."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from io import BufferedReader
from itertools import chain

from clio_ml.tables.options import Reading
from clio_ml.tables.readers.chunks import Chunk, chunks, count_lines, line_start
from clio_ml.tables.readers.fields import Parser, columns_of, rows_of
from clio_ml.tables.readers.layout import (
    TOP_ROWS,
    find_delimiter,
    find_header,
    labelled_total,
    lacks_first_name,
    without_footer,
)
from clio_ml.tables.readers.table import Column, Part, Table, Wanted, made_up_names, unique_names

# The layout and the columns' kinds are judged from this much of the file, whichever is more.
HEAD_BYTES, HEAD_LINES = 512 << 10, 20
LATER_HEAD_BYTES = 16 << 10  # the first file has chosen the columns
USUAL_MARKS = {",": ".", " ": ".", ";": ","}  # by delimiter; tabs and bars are used with either decimal mark


def read_delimited(file: BufferedReader, name: str, reading: Reading, is_first: bool = True) -> Table:
    rest = chunks(file, name, quoted=True)
    top = _after(next(rest), reading.skip_rows or 0)
    enough = max(HEAD_BYTES if is_first else LATER_HEAD_BYTES, _line_end(top.data, HEAD_LINES))
    text = top.data[: len(top.data) if len(top.data) <= enough else line_start(top.data, enough)]
    delimiter = reading.delimiter or find_delimiter(text[: _line_end(text, TOP_ROWS)])
    rows = list(rows_of(text, delimiter, top.lines.start))
    if reading.header is not False and lacks_first_name(rows[:TOP_ROWS]):
        rows[0].cells.insert(0, "")
    first, start = find_header(rows, name, reading) if rows else (0, 0)
    if start >= len(rows):
        return Table(name=name, columns={}, parts=lambda *_: iter(()))
    named, header, fields = start > first, rows[first].cells, len(rows[start].cells)
    if header[0] == "#" and delimiter == " " and len(header) > fields:
        header = header[1:]  # as numpy.savetxt writes it
    names = unique_names(header) if named else made_up_names(fields)
    top = _after(top, rows[start].line - top.lines.start)

    def parts(wanted: Wanted) -> Iterator[Part]:
        parser = Parser(table, delimiter, fields, wanted)
        for chunk in chain([top], rest):
            if chunk.last:
                data = without_footer(chunk.data, delimiter, reading.footer or 0)
                chunk = replace(chunk, data=data, lines=chunk.lines[: count_lines(data)])
                if reading.footer is None and reading.totals != "keep":
                    table.total_line = labelled_total(chunk, delimiter, name, reading.totals == "error")
            yield partial(parser.parse, chunk)

    heads = columns_of(rows[start:])
    table = Table(
        name=name,
        columns={key: Column.of(head, len(names)) for key, head in zip(names, heads, strict=False)},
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
