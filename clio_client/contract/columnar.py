"""Rows from the tables and vector columns of pandas, Polars and Arrow. None of the three is imported."""

import re
from itertools import islice
from typing import Any

import numpy as np

from clio_client.contract.blocks import Array, Block, Names, compute_dtype, is_real
from clio_client.contract.columns import positions_of
from clio_client.contract.numeric import (
    VectorsError,
    as_array,
    check_lengths,
    is_past_exact,
    is_vector,
    real_numbers,
)

STORED_INDEX = re.compile(r"__index_level_\d+__")  # what a pandas index is called in Arrow and Parquet


def is_table(data: Any) -> bool:
    """Whether this is a data frame or an Arrow table that is in memory."""
    kind = type(data)
    is_pandas = hasattr(kind, "iloc") and hasattr(kind, "to_numpy") and data.ndim == 2
    return is_pandas or hasattr(kind, "num_columns") or hasattr(kind, "get_columns")


def holds_vectors(column: Any) -> bool:
    """Whether this is one column, each of whose items is a row."""
    if _is_arrow_list(column) or _is_polars_list(column):
        return True
    return getattr(column, "ndim", 0) == 1 and any(map(is_vector, islice(column, 1)))


def names_of(table: Any) -> Names:
    return tuple(map(str, table.column_names if hasattr(type(table), "column_names") else table.columns))


def table_rows(table: Any, wanted: Names | None, first_row: int) -> Block:
    """The wanted columns, or all. The others are not looked at, so they need not be numbers."""
    names = names_of(table)
    positions = positions_of(wanted, names)
    if positions is None and any(map(STORED_INDEX.fullmatch, names)) and names != wanted:
        positions = [at for at, name in enumerate(names) if not STORED_INDEX.fullmatch(name)]
    if positions is not None:
        names = tuple(names[at] for at in positions)
    if hasattr(type(table), "iloc"):
        table = table if positions is None else table.iloc[:, positions]
        if (values := _as_one_array(table)) is not None:
            return Block(real_numbers(values, "the data"), None, names)
        columns = [column for _, column in table.items()]
    else:
        columns = table.get_columns() if hasattr(table, "get_columns") else table.columns
        columns = columns if positions is None else [columns[at] for at in positions]
    parts = []
    for label, column in zip(names, columns, strict=True):
        values = column_values(column, first_row)
        if values.ndim > 1 and len(columns) > 1:
            raise VectorsError(f"column {label!r} holds vectors, beside other columns; pass it alone")
        parts.append(real_numbers(values, f"column {label!r}", first_row))
        if values.ndim > 1:
            return Block(parts[0])
    return Block(_side_by_side(parts, table.shape[0]), None, names)


def _as_one_array(frame: Any) -> Array | None:
    """The array that pandas holds or, if that rounds no integer, the floats that it makes of several.

    The first row shows which it is. Asking for `dtypes` would swap the warning filters of every thread.
    """
    head = frame.iloc[:1]
    first = head.to_numpy()
    is_view = np.may_share_memory(first, head.to_numpy())
    if not (is_view or first.dtype.kind == "f"):
        return None
    values: Array = frame.to_numpy()
    return values if is_real(values.dtype) and (is_view or not is_past_exact(values)) else None


def _side_by_side(columns: list[Array], rows: int) -> Array:
    dtypes = {column.dtype for column in columns}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.result_type(np.float32, *map(compute_dtype, dtypes))
    return np.array(columns, dtype).reshape(len(columns), rows).T


def column_values(column: Any, first_row: int = 0) -> Array:
    """As `as_array`, but a column of vectors in Arrow's layout gives a view of its values, in rows."""
    if hasattr(type(column), "iloc"):
        column = _out_of_pandas(column)
    if _is_arrow_list(column) and len(column):
        return _arrow_vectors(column, first_row)
    if _is_polars_list(column) and len(column):
        return _polars_vectors(column, first_row)
    if _library_of(column) == "polars" and str(getattr(column, "dtype", "")).endswith("Int128"):
        column = column.to_list()  # NumPy has no such type
    return as_array(column, first_row)


def _out_of_pandas(column: Any) -> Any:
    """Left to itself, pandas makes objects of nullable booleans and of Arrow's lists."""
    dtype = getattr(column, "dtype", None)
    numbers = getattr(dtype, "numpy_dtype", None)
    if numbers is None or not is_real(numbers):
        return column.array.__arrow_array__() if hasattr(dtype, "pyarrow_dtype") else column
    if column.hasnans:
        return column.to_numpy(compute_dtype(numbers), na_value=np.nan)
    return column.to_numpy(numbers)


def _library_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _is_arrow_list(column: Any) -> bool:
    kind = getattr(column, "type", None) if _library_of(column) == "pyarrow" else None
    return hasattr(getattr(kind, "storage_type", kind), "value_field")  # a tensor's storage is a list


def _is_polars_list(column: Any) -> bool:
    return _library_of(column) == "polars" and hasattr(getattr(column, "dtype", None), "inner")


def _arrow_vectors(column: Any, first_row: int) -> Array:
    chunks = [getattr(chunk, "storage", chunk) for chunk in getattr(column, "chunks", [column]) if len(chunk)]
    check_lengths(np.concatenate([chunk.value_lengths().fill_null(-1) for chunk in chunks]), first_row)
    parts = [chunk.flatten().to_numpy(zero_copy_only=False) for chunk in chunks]
    return (parts[0] if len(parts) == 1 else np.concatenate(parts)).reshape(len(column), -1)


def _polars_vectors(column: Any, first_row: int) -> Array:
    lengths = (column.arr if hasattr(column.dtype, "size") else column.list).len().cast(int).fill_null(-1)
    check_lengths(lengths, first_row)
    values: Array = column.explode().to_numpy()
    return values[: len(column) * lengths[0]].reshape(len(column), -1)
