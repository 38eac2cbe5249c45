"""CSV and its kin. Arrow parses a chunk with one whole row on each line; Python's `csv` parses any other."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from io import BufferedReader
from itertools import chain, zip_longest

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from clio_client.errors import DataError
from clio_ml.tables.options import Reading
from clio_ml.tables.readers.chunks import Chunk, chunks, count_lines, count_quotes, line_start
from clio_ml.tables.readers.layout import find_delimiter, find_header, rows_of, without_footer
from clio_ml.tables.readers.table import (
    LEAST_CELLS,
    NOT_UTF8,
    Batch,
    Column,
    Part,
    Table,
    made_up_names,
    unique_names,
)

HEAD_BYTES = 512 << 10  # of the file, from which the layout and the columns' kinds are judged


def read_delimited(file: BufferedReader, name: str, reading: Reading) -> Table:
    rest = chunks(file, name, reading.encoding, quoted=True)
    top = _after(next(rest), reading.skip_rows or 0)
    enough = max(HEAD_BYTES, _line_end(top.data, LEAST_CELLS))
    head = top.data if len(top.data) <= enough else top.data[: line_start(top.data, enough)]
    text = head.decode(errors="replace")
    delimiter = reading.delimiter or find_delimiter(text)
    rows = list(rows_of(text, delimiter, top.lines.start))
    first, start = find_header(rows, name, reading) if rows else (0, 0)
    named = start > first
    if not (body := [row.cells for row in rows[start:]]):
        return Table(name=name, columns={}, parts=lambda *_: iter(()))
    header = rows[first].cells
    if header[0] == "#" and delimiter == " " and len(header) > len(body[0]):
        header = header[1:]  # as numpy.savetxt writes it
    names = unique_names(header) if named else made_up_names(len(body[0]))
    parser = _Parser(name, delimiter, {column: at for at, column in enumerate(names)}, len(body[0]))
    top = _after(top, rows[start].line - top.lines.start)

    def parts(features: list[str], others: list[str], styles: dict[str, str]) -> Iterator[Part]:
        style, *different = {styles.get(feature) for feature in features}
        style = None if different else style
        for chunk in chain([top], rest):
            if chunk.last:
                chunk = _holding(chunk, without_footer(chunk.data, delimiter, name, reading.footer))
            yield partial(parser.parse, chunk, features, others, None if top.last else style)

    samples = chain(zip_longest(*body), [()] * len(names))
    table = Table(
        name=name,
        columns={key: Column.of_text(cells, len(names)) for key, cells in zip(names, samples, strict=False)},
        parts=parts,
        named=named,
        usual_mark="," if delimiter == ";" else ".",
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


def _holding(chunk: Chunk, data: bytes) -> Chunk:
    return replace(chunk, data=data, lines=chunk.lines[: count_lines(data)])


@dataclass(frozen=True)
class _Parser:
    name: str
    delimiter: str
    positions: dict[str, int]
    fields: int  # in the first row of data, which may differ from the header by trailing delimiters

    def parse(self, chunk: Chunk, features: list[str], others: list[str], style: str | None) -> Batch:
        """With the `style` that all features share, the shortcut for decimals is tried first."""
        wanted = {name: self.positions[name] for name in (*features, *others)}
        with suppress(pa.ArrowInvalid, pa.ArrowKeyError):
            if (
                style is not None
                and chunk.lines
                and max(wanted.values()) < self.fields <= len(self.positions)
            ):
                from clio_ml.tables.readers.decimals import parse_decimals  # a small file is spared Numba

                numbers, texts = [wanted[name] for name in features], {name: wanted[name] for name in others}
                if batch := parse_decimals(chunk, self.delimiter, self.fields, numbers, texts, style):
                    return batch
            if batch := self._regular(chunk, wanted, others):
                return batch
        return self._irregular(chunk, wanted)

    def _regular(self, chunk: Chunk, wanted: dict[str, int], others: list[str]) -> Batch | None:
        quotes = count_quotes(chunk.data, len(chunk.data))
        spare = range(len(self.positions), self.fields)
        names = list(map(str, range(self.fields)))
        included = list(map(str, (*wanted.values(), *spare)))
        table = csv.read_csv(
            pa.py_buffer(chunk.data),
            csv.ReadOptions(use_threads=False, block_size=len(chunk.data) + 1, column_names=names),
            csv.ParseOptions(delimiter=self.delimiter),
            csv.ConvertOptions(column_types=dict.fromkeys(included, pa.string()), include_columns=included),
        )
        columns = [column.chunk(0) for column in table.combine_chunks().columns]
        if quotes % 2 or len(table) != len(chunk.lines):
            return None
        if not all(_blank(column).false_count == 0 for column in columns[len(wanted) :]):
            return None
        if _blank(columns[0]).true_count and reduce(pc.and_, map(_blank, columns)).true_count:
            return None
        cells = dict(zip(wanted, columns, strict=False))
        if quotes and f'{self.delimiter} "'.encode() in chunk.data:
            return None
        for name in others:
            trimmed = pc.ascii_trim(cells[name], " ")
            if quotes and not trimmed.equals(cells[name]):
                return None  # spaces within quotes are part of the value
            cells[name] = trimmed
        return Batch(cells, chunk.lines)

    def _irregular(self, chunk: Chunk, wanted: dict[str, int]) -> Batch:
        text = chunk.data.decode(errors="surrogateescape")  # a column that is not wanted may hold any bytes
        rows = list(rows_of(text, self.delimiter, chunk.lines.start, strict=self.name))
        width = len(self.positions)
        for row in rows:
            if len(row.cells) < width:
                row.cells.extend([""] * (width - len(row.cells)))
            elif len(row.cells) > width and "".join(row.cells[width:]).strip():
                raise DataError(
                    f"{self.name}, line {row.line}: {len(row.cells)} fields in a table of {width}; "
                    f"quote a value that has {self.delimiter!r} in it, or give --delimiter or --skip-rows"
                )
        cells = {}
        for name, at in wanted.items():
            values = [row.cells[at] for row in rows]
            try:
                cells[name] = pa.array(values, pa.string())
            except UnicodeEncodeError as error:
                line = rows[values.index(error.object)].line
                raise DataError(f"{self.name}, line {line}, column {name!r} {NOT_UTF8}") from None
        return Batch(cells, [row.line for row in rows])


def _blank(cells: pa.Array) -> pa.Array:
    return pc.equal(pc.binary_length(pc.ascii_trim_whitespace(cells)), 0)
