"""Writing tables as the sheets of one workbook."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
lazy import xlsxwriter

from clio_client.errors import LimitError
from clio_ml.tables.text import as_text

# Excel's limits.
MOST_ROWS, MOST_COLUMNS, MOST_CHARACTERS = 1_048_575, 16_384, 32_767
MOST_DIGITS = 15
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
    options = {"constant_memory": True, "nan_inf_to_errors": True, "default_date_format": "yyyy-mm-dd"}
    try:
        with xlsxwriter.Workbook(path, options) as book:
            for name, table in sheets.items():
                sheet = book.add_worksheet(name)
                sheet.add_write_handler(str, _write_text)
                sheet.freeze_panes(1, 0)
                sheet.write_row(0, 0, table.column_names)
                for at, row in enumerate(zip(*table.to_pydict().values(), strict=True), 1):
                    sheet.write_row(at, 0, row)
    except xlsxwriter.exceptions.FileCreateError as error:
        raise error.args[0] from None


def _write_text(sheet: Any, row: int, column: int, text: str, _: object) -> Any:
    """Left to itself, XlsxWriter would make a formula of `=1+1`."""
    return sheet.write_string(row, column, text) if text else 0
