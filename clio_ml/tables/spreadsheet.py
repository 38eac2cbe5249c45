"""Writing tables as the sheets of one workbook."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
lazy import openpyxl
lazy from openpyxl.cell import WriteOnlyCell

from clio_client.errors import LimitError
from clio_ml.tables.text import as_text

# Excel's limits.
MOST_ROWS, MOST_COLUMNS, MOST_CHARACTERS = 1_048_575, 16_384, 32_767
MOST_DIGITS = 15
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")  # as _x001B_
_ADVICE = "give --format csv or --format parquet"


def check_rows(count: int) -> None:
    if count > MOST_ROWS:
        raise LimitError(f"a sheet holds {MOST_ROWS:,} rows, and there are more; {_ADVICE}")


def as_sheet(tables: Iterable[pa.Table]) -> pa.Table:
    """The tables joined. Whatever a spreadsheet would round or cannot hold becomes text."""
    held, rows = [], 0
    for table in tables:
        check_rows(rows := rows + len(table))
        held.append(table)
    whole = pa.concat_tables(held)
    if whole.num_columns > MOST_COLUMNS:
        raise LimitError(f"a sheet holds {MOST_COLUMNS:,} columns, not {whole.num_columns:,}; {_ADVICE}")
    columns = [column.combine_chunks() for column in whole.columns]
    columns = [column if _is_native(column) else as_text(column) for column in columns]
    for name, column in zip(whole.column_names, columns, strict=True):
        if (
            pa.types.is_string(column.type)
            and (pc.max(pc.utf8_length(column)).as_py() or 0) > MOST_CHARACTERS
        ):
            raise LimitError(f"a cell holds {MOST_CHARACTERS:,} characters, too few for {name!r}; {_ADVICE}")
    return pa.table(columns, whole.column_names)


def _is_native(column: pa.Array) -> bool:
    if pa.types.is_integer(column.type):
        return all(abs(end or 0) < 10**MOST_DIGITS for end in pc.min_max(column).as_py().values())
    kinds = pa.types.is_floating, pa.types.is_boolean, pa.types.is_date
    return any(kind(column.type) for kind in kinds)


def write_workbook(path: Path, sheets: Mapping[str, pa.Table]) -> None:
    book = openpyxl.Workbook(write_only=True)
    for name, table in sheets.items():
        sheet = book.create_sheet(name)
        sheet.freeze_panes = "A2"
        sheet.append([_cell(sheet, column) for column in table.column_names])
        for batch in table.to_batches(1 << 14):
            for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                sheet.append([_cell(sheet, value) for value in row])
    book.save(path)


def _cell(sheet: Any, value: object) -> object:
    """Text is marked as text, or `=1+1` would become a formula."""
    if not isinstance(value, str):
        return value
    if not value:
        return None
    cell = WriteOnlyCell(sheet, _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", value))
    cell.data_type = "s"
    return cell
