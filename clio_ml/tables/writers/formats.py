"""Writing a table as Parquet or CSV, or several as the sheets of a workbook."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv
lazy import pyarrow.parquet as pq
lazy import xlsxwriter

from clio_client.errors import LimitError
from clio_ml.tables.readers.numbers import NUMBER, text_bytes
from clio_ml.tables.streams import in_order

SYNC_BATCHES = 16
_FORMULA = r"(?s)^(?:[\t\r]|\s*[-+=@].)"
_SPECIAL = '[",;\t\r\n]|^ | $'  # a spreadsheet may split on a semicolon or a tab, whatever we meant
_NUMBERS = {pa.float64(), pa.float32(), pa.int64(), pa.int32()}  # the usual types, which need no care
_AS_THEY_ARE = csv.WriteOptions(include_header=False, batch_size=4096, quoting_style="none")

# Excel's limits.
MOST_ROWS, MOST_COLUMNS, MOST_CHARACTERS = 1_048_575, 16_384, 32_767
MOST_DIGITS = 15
_ADVICE = "give --format csv or --format parquet"


def write_parquet(file: BinaryIO, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    repeating = [name for name in schema.names if name != "distance"]
    with pq.ParquetWriter(file, schema, use_dictionary=repeating) as writer:
        for table in tables:
            writer.write_table(table)


def write_csv(file: BinaryIO, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    file.write((",".join(_csv_fields(pa.array(schema.names)).to_pylist()) + "\n").encode())
    batches = (batch for table in tables for batch in table.to_batches(1 << 16))
    with ThreadPoolExecutor(1, "clio-sync") as pool:
        syncs = []
        for count, lines in enumerate(in_order(partial(_csv_lines, batch) for batch in batches), 1):
            file.write(lines)
            # A large file goes to the disk while the rest is formatted, and not all at the end.
            if count % SYNC_BATCHES == 0:
                syncs.append(pool.submit(os.fsync, file.fileno()))
    for sync in syncs:
        sync.result()


def _csv_lines(batch: pa.RecordBatch) -> memoryview:
    fields = [each if each.type in _NUMBERS else _csv_fields(each) for each in batch.columns]
    with suppress(pa.ArrowInvalid):  # Arrow's writer joins them in half the time, unless one is quoted
        csv.write_csv(
            pa.record_batch(fields, batch.schema.names), sink := pa.BufferOutputStream(), _AS_THEY_ARE
        )
        return memoryview(sink.getvalue())
    lines = pc.binary_join_element_wise(*map(as_text, fields), ",")
    lines = pa.concat_arrays([lines, pa.array([""])])  # so that the last one ends too
    return text_bytes(pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n"))


def _csv_fields(column: pa.Array) -> pa.Array:
    """Text that a spreadsheet would run as a formula gets an apostrophe."""
    text = as_text(column)
    data = bytes(text_bytes(text))
    if any(sign in data for sign in b"-+=@\t\r"):
        formula = pc.match_substring_regex(text, _FORMULA)
        if formula.true_count:
            formula = pc.and_not(formula, pc.match_substring_regex(text, f"^ *{NUMBER} *$"))
            text = pc.if_else(formula, pc.binary_join_element_wise("'", text, ""), text)
    return quoted(text) if any(special in data for special in b'",;\t\r\n ') else text


def quoted(text: pa.Array) -> pa.Array:
    """Each cell as a field of CSV."""
    wrapped = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, _SPECIAL), wrapped, text)


def as_text(column: pa.Array) -> pa.Array:
    """Nested values are JSON, and missing ones are empty."""
    if hasattr(column.type, "value_field") and pa.types.is_floating(column.type.value_type):
        items = pc.binary_join(column.cast(pa.list_(pa.string())), ", ")
        column = pc.binary_join_element_wise("[", items, "]", "")
    elif pa.types.is_nested(column.type):
        values = column.to_pylist()
        column = pa.array([None if v is None else json.dumps(v, default=str) for v in values], pa.string())
    return column.cast(pa.string()).fill_null("")


def check_sheet_rows(count: int) -> None:
    if count > MOST_ROWS:
        raise LimitError(f"a sheet holds {MOST_ROWS:,} rows, and there are more; {_ADVICE}")


def as_sheet(tables: Iterable[pa.Table]) -> pa.Table:
    """The tables joined. Whatever a spreadsheet would round or cannot hold becomes text."""
    held, rows = [], 0
    for table in tables:
        check_sheet_rows(rows := rows + len(table))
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
    with tempfile.TemporaryDirectory(prefix="clio-") as folder:
        book = xlsxwriter.Workbook(path, options | {"tmpdir": folder})
        for name, table in sheets.items():
            sheet = book.add_worksheet(name)
            sheet.add_write_handler(str, _write_text)
            sheet.freeze_panes(1, 0)
            sheet.write_row(0, 0, table.column_names)
            for at, row in enumerate(zip(*table.to_pydict().values(), strict=True), 1):
                sheet.write_row(at, 0, row)
        try:
            book.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None


def _write_text(sheet: Any, row: int, column: int, text: str, _: object) -> Any:
    """Left to itself, XlsxWriter would make a formula of `=1+1`."""
    return sheet.write_string(row, column, text) if text else 0
