"""Where the table lies in a delimited file: its delimiter, its header, and what is above and below it."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice, zip_longest
from statistics import median_high, median_low

import numpy as np

from clio_client.errors import DataError
from clio_ml.tables.options import Reading
from clio_ml.tables.readers.chunks import Chunk, count_lines, line_start
from clio_ml.tables.readers.fields import Row, rows_of
from clio_ml.tables.readers.numbers import is_missing, looks_numeric, rough_value

DELIMITERS = "\t;|,"  # a comma loses a tie, since it may be a decimal mark
TOP_ROWS, TOP_COLUMNS = 100, 500  # that decide the delimiter and the header
MOST_NOTES = 5  # rows below the totals
LONG_SERIES = 8  # numbers that are not in order by chance
EVEN_SERIES = 4  # and as many with equal steps
FAR_OUTSIDE = 5  # times a column's range

_SEVERAL = re.compile(r"\d+:[-+.\d]|[\[{]\s*(np\.|[-+.\d])").match  # key:value pairs, or a vector
_NO_UNIT = re.compile(r"[#<>~≤≥]|[-+]?\d(?!/|0\^|000s)").match  # but 1/s, 10^3 and 1000s are units
_PERIOD = re.compile(r"(19|20)\d\d(\.?[01]?\d([0-3]\d)?)?").fullmatch  # as 2024, 202401 or 20240131
_TOTAL = re.compile(r"((grand|sub) ?)?totals?:?|(sum|average|avg|mean|median):?", re.IGNORECASE).fullmatch


def find_delimiter(top: bytes) -> str:
    """The one that splits the most of these lines into the same number of fields."""
    best, most_rows = ",", 0
    for delimiter in DELIMITERS + " ":
        if delimiter.encode() not in top or (delimiter == " " and most_rows):
            continue
        rows = [row.cells for row in rows_of(top, delimiter)]
        for width, count in Counter(map(len, reversed(rows))).most_common(1):
            if width > 1 and count > most_rows and (delimiter != " " or any(map(looks_numeric, rows[-1]))):
                best, most_rows = delimiter, count
    return best


def lacks_first_name(rows: list[Row]) -> bool:
    """Whether the rows begin with labels or a count that the header leaves out, as R writes them."""
    if len(rows) < 3 or len(header := rows[0].cells) < 2 or any(map(_is_value, header)):
        return False
    return all(
        len(cells) == len(header) + 1
        and cells[-1]
        and any(map(_is_value, cells[1:]))
        and (cells[0] == str(number) or not _is_value(cells[0]))
        for number, (_, cells) in enumerate(rows[1:], 1)
    )


def find_header(rows: list[Row], name: str, reading: Reading) -> tuple[int, int]:
    """The positions among these of the table's first row, and of its first row of data."""
    rows = [Row(line, cells[:TOP_COLUMNS]) for line, cells in rows[:TOP_ROWS]]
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
    named = _names_columns(rows[first:], numeric, name) if reading.header is None else reading.header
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
    return looks_numeric(cell) or _SEVERAL(cell) is not None


def _names_columns(rows: list[Row], numeric: list[int], name: str) -> bool:
    """Whether the first of these rows is a header."""
    top, *body = ([row.cells[at].strip() if at < len(row.cells) else "" for at in numeric] for row in rows)
    values = [cell for cell in top if _is_value(cell)]
    if not values:
        return True
    whole = [int(cell) for cell in values if cell.isdecimal() and len(cell) < 9]
    if any(not _is_value(cell) and not is_missing(cell) for cell in top):
        if len(whole) == len(values):
            return True
    elif len(values) > 1 and whole == list(range(len(values))):  # as a data frame names nameless columns
        return len(whole) > 3 or not rows[0].cells[0] or all("." in cell for cell in rows[-1].cells)
    elif not (_stands_apart(top, body) or (0 not in numeric and _heads_labels(top, rows))):
        return False
    raise DataError(f"{name}, line {rows[0].line}: this could be names or data; give --header or --no-header")


def _stands_apart(top: list[str], body: list[list[str]]) -> bool:
    """Whether a row of numbers could name its columns, as periods, sizes and wavelengths do."""
    if not body or len(set(top)) < len(top):
        return False
    if _is_series(top) and 2 * sum(map(_is_series, body)) <= len(body):
        return True
    are_names = all(cell.rstrip("%").isdecimal() for cell in top) and (len(top) > 1 or _PERIOD(top[0]))
    return bool(are_names) and all(map(_is_far_outside, top, zip(*body, strict=True), strict=True))


def _is_series(cells: list[str]) -> bool:
    steps = np.diff(list(map(rough_value, cells)))
    if not len(steps) or not ((steps > 0).all() or (steps < 0).all()):
        return False
    is_even = len(cells) >= EVEN_SERIES and np.allclose(steps, steps[0], atol=0)
    return is_even or len(cells) >= LONG_SERIES or all(map(_PERIOD, cells))


def _is_far_outside(cell: str, column: tuple[str, ...]) -> bool:
    if len(others := [value for value in map(rough_value, column) if value == value]) < 3:
        return False
    margin = FAR_OUTSIDE * (max(others) - min(others))
    return not min(others) - margin <= rough_value(cell) <= max(others) + margin


def _heads_labels(top: list[str], rows: list[Row]) -> bool:
    """Whether the first row is a word unlike the labels below it, and then numbers that rise."""
    word, *labels = (row.cells[0] for row in rows)
    values = list(map(rough_value, top))
    if len(labels) < 3 or re.search(r"\d", word) or word in labels or values != sorted(set(values)):
        return False
    looks: tuple[Callable[[str], object], ...] = len, str.islower, str.isalpha
    is_unlike = any(len(usual := set(map(look, labels))) == 1 and look(word) not in usual for look in looks)
    return is_unlike or (len(values) > 2 and values == list(range(1, len(values) + 1)))


def without_footer(data: bytes, delimiter: str, footer: int) -> bytes:
    """The last chunk, less its blank rows at the end and `footer` other rows."""
    return data[: next((stop for stop, _ in islice(_backwards(data, delimiter), footer, None)), 0)]


def labelled_total(chunk: Chunk, delimiter: str, name: str, refuse: bool) -> int | None:
    """The line of the last row with numbers, if it calls itself a total. Those below it may be notes.

    Totals are found by their arithmetic; an average, or a total of rows since removed, has only its label.
    """
    for count, (stop, text) in enumerate(islice(_backwards(chunk.data, delimiter), MOST_NOTES + 1), 1):
        cells = [cell for row in rows_of(text, delimiter) for cell in row.cells if cell]
        if cells and _TOTAL(cells[0]):
            line = chunk.lines[count_lines(chunk.data[:stop]) - 1]
            if refuse:
                raise DataError(
                    f"{name}, line {line}: the row {cells[0]!r} looks like totals; "
                    f"give --footer {count} to leave it out, or --totals keep to cluster it"
                )
            return line
        if any(map(_is_value, cells)):
            break
    return None


def _backwards(data: bytes, delimiter: str) -> Iterator[tuple[int, bytes]]:
    """The end and the text of each line that is not blank, from the last."""
    stop = len(data)
    while stop:
        start = line_start(data, stop - 1)
        text = data[start:stop].removeprefix(b"```")  # a pasted code fence
        if any(rows_of(text, delimiter)):
            yield stop, text
        stop = start
