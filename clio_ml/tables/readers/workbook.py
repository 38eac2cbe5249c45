"""A sheet of a workbook. It is read as CSV is, since people lay both out in the same ways."""

from __future__ import annotations

import csv
import io
from dataclasses import replace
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
    text = io.StringIO()
    for sheet, cells in sheets.items():
        text.write("\n" * (sheet.start or (0, 0))[0])  # so that a line's number is its row's
        csv.writer(text).writerows(map(_cell, row) for row in cells)
    lines: Any = io.BufferedReader(io.BytesIO(text.getvalue().encode()))
    return read_delimited(lines, name, replace(reading, delimiter=",", encoding="utf-8"))


def _has_numbers(cells: list[list[Any]]) -> bool:
    return any(looks_numeric(str(cell)) for row in cells for cell in row)


def _cell(value: object) -> object:
    """A workbook has no whole numbers, but shows 7.0 as 7."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e16 else value
