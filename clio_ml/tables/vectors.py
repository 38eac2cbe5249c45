"""Columns whose cells are vectors: lists of numbers, or text such as `[0.5, 1]`."""

import re
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from clio_ml.tables.numbers import MISSING, text_bytes
from clio_ml.tables.readers.table import Column

_WRITTEN = re.compile(r"[\[{]\s*(np\.\w+\()?[-+]?\.?\d").match  # braces as in PostgreSQL


def vector_width(column: Column) -> int | None:
    """The usual length of its vectors. None for any other column, such as one of lists of ids."""
    if column.head is None:
        return None
    if column.is_text:
        if not column.cells or 2 * sum(map(bool, map(_WRITTEN, column.cells))) <= len(column.cells):
            return None
        fractions = "." in column.cells[0]
    elif hasattr(column.type, "value_field"):
        fractions = pa.types.is_floating(column.type.value_type)
        if not (fractions or pa.types.is_integer(column.type.value_type)):
            return None
    else:
        return None
    lengths = Counter(pc.list_value_length(as_lists(column.head)).drop_null().to_pylist())
    for width, rows in lengths.most_common(1):
        if width and (fractions or 10 * rows >= 9 * lengths.total()):
            return int(width)
    return None


def as_lists(cells: pa.Array) -> pa.Array:
    """Text is split at commas or spaces, and its items stay text."""
    if not pa.types.is_string(cells.type):
        return cells
    if b"np." in bytes(text_bytes(cells)):  # a list of NumPy's numbers, as in [np.float32(0.5)]
        cells = pc.replace_substring_regex(cells, r"np\.\w+\(|\)", "")
    items = pc.ascii_trim(pc.replace_substring(cells, ",", " "), "[]{} \t\r\n")
    is_missing = pc.is_in(pc.ascii_lower(pc.utf8_slice_codeunits(items, 0, 8)), pa.array(MISSING))
    return pc.ascii_split_whitespace(pc.if_else(is_missing, None, items))
