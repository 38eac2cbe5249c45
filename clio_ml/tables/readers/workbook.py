"""A sheet of a workbook. It is read as CSV is, since people lay both out in the same ways."""

import csv
import io
import re
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
lazy import openpyxl
lazy import python_calamine as calamine

from clio_client.errors import DataError, ParamsError
from clio_ml.tables.options import Reading
from clio_ml.tables.readers.delimited import read_delimited
from clio_ml.tables.readers.numbers import looks_numeric
from clio_ml.tables.readers.table import Table, folded
from clio_ml.tables.wording import listed, without_warnings

NOT_CALCULATED = "#NOT CALCULATED!"

type Cells = list[list[Any]]

_CODE_FORMAT = re.compile(r"0[-0 ]*0").fullmatch  # as 00000 or 000-00-0000
_CODE_STYLE = rb'formatCode="0[-0 \\]*0[";]'
_FORMULA_WITHOUT_VALUE = rb"f>\s*(?:<(?:\w+:)?v(?: ?/>|>0?<)|</(?:\w+:)?c>)"
_ASKS_FOR_CALCULATION = rb'fullCalcOnLoad="(?:1|true)"'


def read_workbook(file: io.BufferedReader, name: str, reading: Reading) -> Table:
    # Calamine gives neither formats nor formulas. openpyxl does, but is too slow to be asked every time.
    data = file.read()
    with ThreadPoolExecutor(1) as pool:
        formulas = pool.submit(_has, data, "worksheets/.*", _FORMULA_WITHOUT_VALUE)
        try:
            sheet, cells = _chosen(calamine.load_workbook(io.BytesIO(data)), name, reading.sheet)
        except calamine.CalamineError as error:
            raise DataError(f"cannot read {name} as a workbook: {error}") from None
    if cells and (formulas.result() or _has(data, "styles", _CODE_STYLE)):
        _look_closer(data, sheet, cells)
    lines = _lines(cells, reading.decimal or ".")
    text: Any = io.BufferedReader(io.BytesIO(b"".join(lines)))
    table = read_delimited(text, name, replace(reading, delimiter=","))
    # A row takes several lines if a cell has line breaks in it.
    last_lines = np.cumsum([len(each.splitlines()) for each in lines])
    table.typed, table.numbered = True, lambda places: last_lines.searchsorted(places) + 1
    return table


def _chosen(book: Any, name: str, wanted: str | None) -> tuple[str, Cells]:
    """The name of the table's sheet, and its cells from the first row and column."""
    if wanted is None:
        names = [
            each.name for each in book.sheets_metadata if each.visible == calamine.SheetVisibleEnum.Visible
        ]
    elif not (names := [each for each in book.sheet_names if folded(each) == folded(wanted)]):
        raise ParamsError(f"{name} has no sheet {wanted!r}; it has {listed(book.sheet_names)}")
    loaded = (book.get_sheet_by_name(each, load_merged_cells=False) for each in names)
    sheets = {
        sheet.name: cells for sheet in loaded if (cells := sheet.to_python(False, preserve_errors=True))
    }
    # A sheet of notes beside the table is passed over.
    sheets = {sheet: cells for sheet, cells in sheets.items() if _has_numbers(cells)} or sheets
    if len(sheets) > 1:
        raise ParamsError(f"{name} has the sheets {listed(list(sheets))}; choose one with --sheet")
    return next(iter(sheets.items()), ("", []))


def _has(data: bytes, parts: str, pattern: bytes) -> bool:
    """Whether the XML of an xlsx file has this, in the parts whose names match."""
    if not zipfile.is_zipfile(file := io.BytesIO(data)):
        return False
    with zipfile.ZipFile(file) as archive:
        names = [each for each in archive.namelist() if re.fullmatch(rf"xl/{parts}\.xml", each)]
        return any(re.search(pattern, archive.read(each)) for each in names)


def _look_closer(data: bytes, sheet: str, cells: Cells) -> None:
    """Write codes as their format shows them, and mark formulas that no program has calculated."""
    formulas = []
    with without_warnings(module="openpyxl"), closing(openpyxl.load_workbook(io.BytesIO(data), True)) as book:
        book[sheet].reset_dimensions()  # some programs record them wrongly
        for row in book[sheet].iter_rows():
            for cell in (each for each in row if each.value is not None):
                cells += ([] for _ in range(cell.row - len(cells)))
                values, at = cells[cell.row - 1], cell.column - 1
                values += [""] * (cell.column - len(values))
                if cell.data_type == "f":
                    formulas.append((values, at, values[at]))
                values[at] = _as_shown(values[at], cell.number_format)
    # A program that writes formulas leaves each value out, or writes 0 and asks for a calculation.
    placeholders = ("", 0) if _has(data, "workbook", _ASKS_FOR_CALCULATION) else ("",)
    if all(stored in placeholders for _, _, stored in formulas):
        for values, at, _ in formulas:
            values[at] = NOT_CALCULATED


def _as_shown(value: Any, number_format: str) -> Any:
    template = number_format.partition(";")[0].replace("\\", "")
    if type(value) not in (int, float) or value < 0 or value % 1 or not _CODE_FORMAT(template):
        return value
    digits = str(int(value)).zfill(template.count("0"))
    spare = len(digits) - template.count("0")
    return digits[:spare] + template.replace("0", "{}").format(*digits[spare:])


def _lines(cells: Cells, mark: str) -> list[bytes]:
    """Each row as CSV, less the empty columns on the left."""
    starts = (next((at for at, cell in enumerate(row) if cell != ""), sys.maxsize) for row in cells)
    margin, lines = min(starts, default=0), list[str]()
    csv.writer(SimpleNamespace(write=lines.append)).writerows(
        [
            each if type(each) is float and each % 1 and mark == "." else _cell(each, mark)
            for each in row[margin:]
        ]
        for row in cells
    )
    return list(map(str.encode, lines))


def _has_numbers(cells: Cells) -> bool:
    return any(looks_numeric(str(cell)) for row in cells for cell in row)


def _cell(value: object, mark: str) -> object:
    """A workbook has no whole numbers, but shows 7.0 as 7."""
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace(".", mark)
    return value.value if isinstance(value, calamine.CellError) else value
