"""Where the table lies in a delimited file: its delimiter, its header, and what is above and below it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, zip_longest
from statistics import median_high, median_low
from typing import NamedTuple

from clio_client.errors import DataError
from clio_ml.tables.numbers import is_missing, looks_numeric
from clio_ml.tables.options import Reading
from clio_ml.tables.readers.chunks import line_start

DELIMITERS = "\t;|,"  # a comma loses a tie, since it may be a decimal mark
TOP_ROWS = 100  # that decide the delimiter and the header
MOST_NOTES = 5  # rows below the totals

_PAIR = re.compile(r"\d+:[-+.\d]").match
_NO_UNIT = re.compile(r"[#<>~≤≥]|[-+]?\d(?!/|0\^|000s)").match  # but 1/s, 10^3 and 1000s are units
_TOTAL = re.compile(r"((grand|sub) ?)?totals?:?|(sum|average):?", re.IGNORECASE).fullmatch

csv.field_size_limit(2**31 - 1)  # one cell of key:value pairs can pass the default


class Row(NamedTuple):
    line: int
    end: int  # its last line
    cells: list[str]


def rows_of(text: str, delimiter: str, line: int = 1, strict: str | None = None) -> Iterator[Row]:
    """The rows that are not blank, without spaces outside quotes. `strict` names the file in errors."""
    stop = re.escape(delimiter) + r"\r\n"
    if delimiter != " " and re.search(f" (?![^{stop}])| (?<![^{stop}] )", text):
        cell = f'"[^"]*(?:""[^"]*)*"|(?:[^{stop}]*[^{stop} ])?'
        text = re.sub(f"(?<![^{stop}]) *+({cell}) *(?![^{stop}])", lambda found: found[1], text)
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict is not None)
    done = 0
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield Row(line + done, line + reader.line_num - 1, cells)
            done = reader.line_num
    except csv.Error:
        raise DataError(f"{strict}, line {line + done}: a quoted value does not end with its field") from None


def find_delimiter(text: str) -> str:
    """The one that splits the most rows into the same number of fields."""
    top = "".join(islice(io.StringIO(text, newline=""), TOP_ROWS))

    def agreement(delimiter: str) -> int:
        rows = [row.cells for row in rows_of(top, delimiter)]
        widths = Counter(map(len, reversed(rows))).most_common(1)
        if not widths or widths[0][0] == 1:
            return 0
        return widths[0][1] if delimiter != " " else any(map(looks_numeric, rows[-1]))

    best = max(DELIMITERS + " ", key=agreement)
    return best if agreement(best) else ","


def find_header(rows: list[Row], name: str, reading: Reading) -> tuple[int, int]:
    """The positions among these of the table's first row, and of its first row of data."""
    rows = rows[:TOP_ROWS]
    body = [row.cells for row in rows[len(rows) // 2 :]]
    fields, width = median_low(map(len, body)), median_high(sum(map(bool, cells)) for cells in body)
    columns = [[cell for cell in cells if not is_missing(cell)] for cells in zip_longest(*body, fillvalue="")]
    numeric = [
        at for at, cells in enumerate(columns[:fields]) if 2 * sum(map(_is_value, cells)) >= len(cells) > 0
    ]

    def is_title(cells: list[str]) -> bool:
        """A header names every numeric column, except perhaps the first: a data frame's index."""
        filled = {at for at, cell in enumerate(cells) if cell.strip()}
        if reading.header is False and any(_is_value(cells[at]) for at in filled.intersection(numeric)):
            return False  # a row of data with gaps
        if cells[0] and len(filled) <= width / 2:
            return True
        return not filled.issuperset(at for at in numeric if at) and not any(map(_is_value, cells))

    first = 0
    while reading.skip_rows is None and first < len(rows) - 1 and is_title(rows[first].cells):
        first += 1
    named = _names_columns(rows[first], body, numeric, name) if reading.header is None else reading.header
    if first and not named and reading.header is None:
        raise DataError(
            f"{name}, line {rows[first - 1].line}: this line does not name all the columns of line "
            f"{rows[first].line}; give --skip-rows (the lines above the table), --no-header or --delimiter"
        )
    below = rows[first + 1].cells if named and len(rows) > first + 2 else []
    return first, first + named + _is_units(below, numeric)


def _is_units(row: list[str], numeric: list[int]) -> bool:
    """A row with a label and only gaps, or with readings such as `<5`, is data."""
    cells = [row[at] for at in numeric if at < len(row)]
    units = [cell for cell in cells if not is_missing(cell)]
    if any(_is_value(cell) or _NO_UNIT(cell) for cell in units):
        return False
    return (bool(units) or set(row) <= {"", "-"}) and len(units) + cells.count("-") > 1


def _is_value(cell: str) -> bool:
    return looks_numeric(cell) or _PAIR(cell) is not None


def _names_columns(row: Row, body: list[list[str]], numeric: list[int], name: str) -> bool:
    cells = [row.cells[at].strip() for at in numeric if at < len(row.cells)]
    values = [cell for cell in cells if _is_value(cell)]
    if not values:
        return True
    whole = [int(cell) for cell in values if cell.isdecimal() and len(cell) < 9]
    if any(not _is_value(cell) and not is_missing(cell) for cell in cells):
        if len(whole) == len(values):
            return True
    elif len(whole) < max(len(values), 2):
        return False
    elif whole == list(range(len(whole))):  # as a data frame names columns that have no names
        return len(whole) > 3 or not row.cells[0] or any("." in cell for cell in body[-1])
    elif not (whole == sorted(set(whole)) and whole[0] >= 1900 and whole[-1] <= 2100):  # years
        return False
    raise DataError(f"{name}, line {row.line}: this could be names or data; give --header or --no-header")


def without_footer(data: bytes, delimiter: str, name: str, footer: int | None) -> bytes:
    """The last chunk, less its blank rows at the end and `footer` other rows."""
    if footer is None:
        _refuse_totals(data, delimiter, name)
    return data[: next((stop for stop, _ in islice(_backwards(data, delimiter), footer, None)), 0)]


def _refuse_totals(data: bytes, delimiter: str, name: str) -> None:
    """In the last row that has numbers. Those below it may be notes."""
    for count, (_, cells) in enumerate(islice(_backwards(data, delimiter), MOST_NOTES + 1), 1):
        if _TOTAL(label := next(filter(None, cells), "")):
            raise DataError(
                f"{name}: the row {label!r} at the end looks like totals; "
                f"give --footer {count} to leave it out, or --footer 0 to cluster it"
            )
        if any(map(_is_value, cells)):
            return


def _backwards(data: bytes, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The end and the cells of each line that is not blank, from the last."""
    stop = len(data)
    while stop:
        start = line_start(data, stop - 1)
        text = data[start:stop].decode(errors="replace").removeprefix("```")  # a pasted code fence
        row = next(rows_of(text, delimiter), None)
        if row or text.count('"') % 2:
            yield stop, row.cells if row else []
        stop = start
