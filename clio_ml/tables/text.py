"""Columns as text, and as the fields of CSV."""

import json
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from clio_ml.tables.numbers import NUMBER, text_bytes

_FORMULA = r"(?s)^(?:[\t\r]|\s*[-+=@].)"
_SPECIAL = '[",;\t\r\n]|^ | $'  # a spreadsheet may split on a semicolon or a tab, whatever we meant
_NUMBERS = {pa.float64(), pa.float32(), pa.int64(), pa.int32()}  # the usual types, which need no care
_AS_THEY_ARE = csv.WriteOptions(include_header=False, batch_size=4096, quoting_style="none")


def csv_lines(batch: pa.RecordBatch) -> memoryview:
    fields = [each if each.type in _NUMBERS else csv_fields(each) for each in batch.columns]
    with suppress(pa.ArrowInvalid):  # Arrow's writer joins them in half the time, unless one is quoted
        csv.write_csv(
            pa.record_batch(fields, batch.schema.names), sink := pa.BufferOutputStream(), _AS_THEY_ARE
        )
        return memoryview(sink.getvalue())
    lines = pc.binary_join_element_wise(*map(as_text, fields), ",")
    lines = pa.concat_arrays([lines, pa.array([""])])  # so that the last one ends too
    return text_bytes(pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n"))


def csv_fields(column: pa.Array) -> pa.Array:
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
