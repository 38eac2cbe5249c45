"""A sheet of a workbook. It is read as CSV is, since people lay both out in the same ways."""

import csv
import io
from bisect import bisect_left
from dataclasses import replace
from itertools import accumulate
from typing import Any

from clio_client.errors import DataError, ParamsError
from clio_ml.tables.numbers import looks_numeric
from clio_ml.tables.options import Reading
from clio_ml.tables.readers.delimited import read_delimited
from clio_ml.tables.readers.table import Table, folded
from clio_ml.tables.wording import listed


def read_workbook(file: io.BufferedReader, name: str, reading: Reading) -> Table:
    import python_calamine as calamine

    try:
        book = calamine.CalamineWorkbook.from_filelike(file)
        names = book.sheet_names
        if reading.sheet is not None:
            names = [each for each in names if folded(each) == folded(reading.sheet)]
            if not names:
                raise ParamsError(f"{name} has no sheet {reading.sheet!r}; it has {listed(book.sheet_names)}")
        loaded = (book.get_sheet_by_name(each, load_merged_cells=False) for each in names)
        sheets = {sheet: cells for sheet in loaded if (cells := sheet.to_python())}
    except calamine.CalamineError as error:
        raise DataError(f"cannot read {name} as a workbook: {error}") from None
    # A sheet of notes beside the table is passed over.
    sheets = {sheet: cells for sheet, cells in sheets.items() if _has_numbers(cells)} or sheets
    if len(sheets) > 1:
        raise ParamsError(
            f"{name} has the sheets {listed([s.name for s in sheets])}; choose one with --sheet"
        )
    lines: list[bytes] = []
    for sheet, cells in sheets.items():
        above: list[list[Any]] = [[]] * (sheet.start or (0, 0))[0]
        lines += (_line(row, reading.decimal or ".") for row in above + cells)
    text: Any = io.BufferedReader(io.BytesIO(b"".join(lines)))
    table = read_delimited(text, name, replace(reading, delimiter=",", encoding="utf-8"))

    def row_of(line: int) -> int:
        """A row takes several lines if a cell has line breaks in it."""
        return bisect_left(list(accumulate(len(each.splitlines()) for each in lines)), line) + 1

    return replace(table, typed=True, numbered=row_of)


def _line(row: list[Any], mark: str) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(_cell(value, mark) for value in row)
    return text.getvalue().encode()


def _has_numbers(cells: list[list[Any]]) -> bool:
    return any(looks_numeric(str(cell)) for row in cells for cell in row)


def _cell(value: object, mark: str) -> object:
    """A workbook has no whole numbers, but shows 7.0 as 7."""
    return repr(value).removesuffix(".0").replace(".", mark) if isinstance(value, float) else value
