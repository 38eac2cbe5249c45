"""Splitting delimited text into fields. Arrow does all the parsing."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from clio_client.contract.blocks import Array
from clio_client.errors import DataError
from clio_ml.tables.numbers import text_bytes

_LINE_END = r"\r\n?|\n"


class Row(NamedTuple):
    line: int
    cells: list[str]


def parsed(data: bytes, delimiter: str, width: int, convert: csv.ConvertOptions, **parse: Any) -> pa.Table:
    """Rows of `width` fields, in columns called 0, 1, ... A blank line is a row too."""
    return csv.read_csv(
        pa.py_buffer(data),
        csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=field_names(width)),
        csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False, newlines_in_values=True, **parse),
        convert,
    )


def field_names(width: int) -> list[str]:
    return list(map(str, range(width)))


def is_blank(cells: pa.Array) -> pa.Array:
    if not pa.types.is_string(cells.type):
        return cells.is_null()
    return pc.equal(pc.binary_length(pc.ascii_trim_whitespace(cells)), 0)


@dataclass(frozen=True)
class Records:
    """Rows of any widths, less the blank ones. Field j of a row is `fields[start + j * stride]`."""

    fields: pa.Array  # the last one is empty, and stands in for those that a short row lacks
    starts: Array
    strides: Array
    widths: Array
    filled: Array  # the width without blank fields at the end
    lines: Array

    def column(self, position: int) -> pa.Array:
        present = position < self.widths
        return self.fields.take(
            np.where(present, self.starts + position * self.strides, len(self.fields) - 1)
        )

    def rows(self) -> Iterator[Row]:
        for line, start, stride, width in zip(
            self.lines, self.starts, self.strides, self.widths, strict=True
        ):
            yield Row(int(line), self.fields.take(start + stride * np.arange(width)).to_pylist())


def records_of(text: str, delimiter: str, width: int = 1, line: int = 1, name: str | None = None) -> Records:
    """`width` is a guess. With the file's `name`, a quote that does not end with its field is an error."""
    groups = list(_by_width(_without_padding(text, delimiter, line, name), delimiter, width))
    count = sum(len(numbers) for numbers, _ in groups)
    starts, strides, widths, filled, breaks = np.zeros((5, count), np.int64)
    pieces, start = [], 0
    for numbers, table in groups:
        fields = pa.concat_arrays([column.chunk(0) for column in table.columns])
        shape = table.num_columns, len(numbers)
        starts[numbers], strides[numbers], widths[numbers] = start + np.arange(shape[1]), shape[1], shape[0]
        used = ~np.asarray(is_blank(fields)).reshape(shape)
        filled[numbers] = np.where(used.any(axis=0), shape[0] - used[::-1].argmax(axis=0), 0)
        if re.search(_LINE_END.encode(), text_bytes(fields)):
            breaks[numbers] = (
                np.asarray(pc.count_substring_regex(fields, _LINE_END)).reshape(shape).sum(axis=0)
            )
        pieces.append(fields)
        start += len(fields)
    lines = line + np.arange(count) + breaks.cumsum() - breaks
    kept = (each[filled > 0] for each in (starts, strides, widths, filled, lines))
    return Records(pa.concat_arrays([*pieces, pa.array([""])]), *kept)


def _by_width(text: str, delimiter: str, width: int) -> Iterator[tuple[Array, pa.Table]]:
    """Arrow takes rows of one width at a time. This gives each width's rows, and their positions."""
    others: defaultdict[int, dict[int, str]] = defaultdict(dict)

    def set_aside(row: csv.InvalidRow) -> str:
        others[row.actual_columns][row.number - 1] = row.text
        return "skip"

    def as_text(text: str, width: int) -> pa.Table:
        convert = csv.ConvertOptions(column_types=dict.fromkeys(field_names(width), pa.string()))
        table = parsed(f"{text}\n".encode(), delimiter, width, convert, invalid_row_handler=set_aside)
        return table.combine_chunks()

    usual = as_text(text, width)
    aside = [number for rows in others.values() for number in rows]
    if len(usual):
        yield np.delete(np.arange(len(usual) + len(aside)), aside), usual
    for other_width, rows in others.items():
        yield np.array(list(rows)), as_text("\n".join(rows.values()), other_width)


def _without_padding(text: str, delimiter: str, line: int, name: str | None) -> str:
    """Less the spaces around each field, which would hide its quotes from Arrow."""
    if '"' not in text and " " not in text:
        return text
    stop = re.escape(delimiter) + r"\r\n"
    first, last = f"(?<![^{stop}])", f"(?![^{stop}])"
    quoted = f'(?P<quoted>"[^"]*+(?:""[^"]*+)*+")(?= *{last})'

    def tidied(found: re.Match[str]) -> str:
        if found["stray"] and name:
            at = line + len(re.findall(_LINE_END, text[: found.start()]))
            raise DataError(f"{name}, line {at}: a quoted value does not end with its field")
        return found["quoted"] or ""

    return re.sub(f'{first} *+(?:{quoted}|(?P<stray>"))|{first} +|(?<! ) ++{last}', tidied, text)
