"""Rows from the tables and vector columns of pandas, Polars and Arrow. None of the three is imported."""

from typing import Any

import numpy as np

from clio_client.contract.blocks import Array, Block, Names, compute_dtype, is_real
from clio_client.contract.columns import positions_of
from clio_client.contract.numeric import as_array, check_lengths, real_numbers
from clio_client.errors import DataError


def is_table(data: Any) -> bool:
    """Whether this is a data frame or an Arrow table that is in memory."""
    kind = type(data)
    return hasattr(kind, "num_columns") or (hasattr(kind, "to_numpy") and hasattr(kind, "columns"))


def names_of(table: Any) -> Names | None:
    """None for the numbers that pandas gives to columns without names."""
    labels = list(table.column_names if hasattr(type(table), "column_names") else table.columns)
    return None if labels == list(range(len(labels))) else tuple(map(str, labels))


def table_rows(table: Any, wanted: Names | None, first_row: int) -> Block:
    """The wanted columns, or all. The others are not looked at, so they need not be numbers."""
    names = names_of(table)
    if (positions := positions_of(wanted, names)) is not None:
        names = wanted
    if hasattr(type(table), "iloc"):
        table = table if positions is None else table.iloc[:, positions]
        if _is_one_array(table):
            return Block(real_numbers(table.to_numpy(), "the data"), None, names)
        columns = [column for _, column in table.items()]
    else:
        columns = table.get_columns() if hasattr(table, "get_columns") else table.columns
        columns = columns if positions is None else [columns[at] for at in positions]
    parts = []
    for label, column in zip(names or range(len(columns)), columns, strict=True):
        values = column_values(column, first_row)
        if values.ndim > 1 and len(columns) > 1:
            raise DataError(f"column {label!r} holds vectors, beside other columns; pass that column alone")
        values = values.astype(object) if values.dtype.kind in "SUT" else values  # to name the text
        parts.append(real_numbers(values, f"column {label!r}", first_row))
        if values.ndim > 1:
            return Block(parts[0])
    return Block(_side_by_side(parts, table.shape[0]), None, names)


def _is_one_array(frame: Any) -> bool:
    """Whether pandas can give the numbers as they are, and as a rule without a copy."""
    dtypes = set(frame.dtypes)
    return len(dtypes) == 1 and all(isinstance(dtype, np.dtype) and is_real(dtype) for dtype in dtypes)


def _side_by_side(columns: list[Array], rows: int) -> Array:
    dtypes = {column.dtype for column in columns}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.result_type(np.float32, *map(compute_dtype, dtypes))
    return np.array(columns, dtype).reshape(len(columns), rows).T


def column_values(column: Any, first_row: int = 0) -> Array:
    """As `as_array`, but a column of vectors in Arrow's layout gives a view of its values, in rows."""
    if hasattr(type(column), "iloc"):
        dtype = getattr(column, "dtype", None)
        numbers = getattr(dtype, "numpy_dtype", None)
        if numbers is not None and is_real(
            numbers
        ):  # left to itself, pandas makes objects of nullable booleans
            column = (
                column.to_numpy(compute_dtype(numbers), na_value=np.nan)
                if column.hasnans
                else column.to_numpy(numbers)
            )
        elif hasattr(dtype, "pyarrow_dtype"):
            column = column.array.__arrow_array__()
    library = type(column).__module__.partition(".")[0]
    if library == "pyarrow" and hasattr(column, "type") and len(column):
        kind = getattr(column.type, "storage_type", column.type)  # a tensor's storage is a list
        if hasattr(kind, "value_field"):
            return _arrow_vectors(column, first_row)
    if library == "polars" and hasattr(getattr(column, "dtype", None), "inner") and len(column):
        return _polars_vectors(column, first_row)
    return as_array(column, first_row)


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
