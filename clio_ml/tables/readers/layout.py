"""Where the table lies in a delimited file: its delimiter, its header, and what is above and below it."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise, zip_longest
from statistics import median_high, median_low

from clio_client.errors import DataError
from clio_ml.tables.numbers import is_missing, looks_numeric, rough_value
from clio_ml.tables.options import Reading
from clio_ml.tables.readers.chunks import Chunk, count_lines, line_start
from clio_ml.tables.readers.fields import Row, records_of

DELIMITERS = "\t;|,"  # a comma loses a tie, since it may be a decimal mark
TOP_ROWS = 100  # that decide the delimiter and the header
MOST_NOTES = 5  # rows below the totals
LONG_SERIES = 8  # numbers that are not in order by chance
FAR_OUTSIDE = 5  # times a column's range

_SEVERAL = re.compile(r"\d+:[-+.\d]|\[\s*[-+.\d]").match  # key:value pairs, or a vector
_NO_UNIT = re.compile(r"[#<>~≤≥]|[-+]?\d(?!/|0\^|000s)").match  # but 1/s, 10^3 and 1000s are units
_TOTAL = re.compile(r"((grand|sub) ?)?totals?:?|(sum|average):?", re.IGNORECASE).fullmatch


def find_delimiter(top: bytes, given: str | None) -> tuple[str, int]:
    """The one that splits the most of these lines into the same number of fields, and that number."""
    text = top.decode(errors="replace")
    best, most_rows = (given or ",", 1), 0
    for delimiter in filter(text.__contains__, given or DELIMITERS + " "):
        if delimiter == " " and most_rows:
            break
        records = records_of(text, delimiter)
        for width, rows in Counter(records.widths[::-1].tolist()).most_common(1):
            if delimiter == " " and not any(map(looks_numeric, list(records.rows())[-1].cells)):
                continue
            if width > 1 and rows > most_rows:
                best, most_rows = (delimiter, width), rows
    return best


def find_header(rows: list[Row], name: str, reading: Reading) -> tuple[int, int]:
    """The positions among these of the table's first row, and of its first row of data."""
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
        return len(whole) > 3 or not rows[0].cells[0] or any("." in cell for cell in rows[-1].cells)
    else:
        numbers = [list(map(rough_value, cells)) for cells in (top, *body)]
        if not _stands_apart(numbers[0], numbers[1:]) and not _heads_labels(rows, numeric, numbers):
            return False
    raise DataError(f"{name}, line {rows[0].line}: this could be names or data; give --header or --no-header")


def _stands_apart(top: list[float], body: list[list[float]]) -> bool:
    """Whether a row of numbers could name its columns, as periods, sizes and wavelengths do."""
    if not body or len(set(top)) < len(top):
        return False
    if _is_series(top) and 2 * sum(map(_is_series, body)) <= len(body):
        return True
    outside = 0
    for value, *others in zip(top, *body, strict=True):
        if len(others := [each for each in others if each == each]) > 1:
            margin = FAR_OUTSIDE * (max(others) - min(others))
            outside += not min(others) - margin <= value <= max(others) + margin
    return outside == len(top)


def _heads_labels(rows: list[Row], numeric: list[int], numbers: list[list[float]]) -> bool:
    """Whether the first row is a word that no other row has, and then whole numbers in order."""
    word, *labels = (row.cells[0] for row in rows)
    if 0 in numeric or not labels or word in labels or re.search(r"\d", word):
        return False
    if not (all(map(float.is_integer, numbers[0])) and _is_ordered(numbers[0])):
        return False
    unlike = all(len(label) < len(word) or label.islower() != word.islower() for label in labels)
    return unlike or 2 * sum(map(_is_ordered, numbers[1:])) <= len(labels)


def _is_ordered(values: list[float]) -> bool:
    return all(a < b for a, b in pairwise(values)) or all(a > b for a, b in pairwise(values))


def _is_series(values: list[float]) -> bool:
    steps = [after - before for before, after in pairwise(values)]
    if not steps or not _is_ordered(values):
        return False
    even = len(steps) > 1 and max(steps) - min(steps) <= 1e-6 * abs(steps[0])
    dates = all(map(float.is_integer, values)) and min(values) >= max(1000, 0.9 * max(values))
    return even or dates or len(values) >= LONG_SERIES


def without_footer(data: bytes, delimiter: str, footer: int) -> bytes:
    """The last chunk, less its blank rows at the end and `footer` other rows."""
    return data[: next((stop for stop, _ in islice(_backwards(data, delimiter), footer, None)), 0)]


def labelled_total(chunk: Chunk, delimiter: str, name: str, refuse: bool) -> int | None:
    """The line of the last row with numbers, if it calls itself a total. Those below it may be notes.

    Totals are found by their arithmetic; an average, or a total of rows since removed, has only its label.
    """
    for count, (stop, text) in enumerate(islice(_backwards(chunk.data, delimiter), MOST_NOTES + 1), 1):
        cells = [cell for row in records_of(text, delimiter).rows() for cell in row.cells if cell]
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


def _backwards(data: bytes, delimiter: str) -> Iterator[tuple[int, str]]:
    """The end and the text of each line that is not blank, from the last."""
    stop = len(data)
    while stop:
        start = line_start(data, stop - 1)
        text = data[start:stop].decode(errors="replace").removeprefix("```")  # a pasted code fence
        if text.replace('""', "").replace(delimiter, "").strip():
            yield stop, text
        stop = start
