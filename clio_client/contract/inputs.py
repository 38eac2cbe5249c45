"""The one place where what a user passes becomes rows. Values are checked later, as they are read."""

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from clio_client.contract.blocks import Array, Block, Csr, Names, compute_dtype, joined_blocks, stored_dtype
from clio_client.contract.checks import (
    NO_ROWS,
    check_block,
    check_bounds,
    check_names,
    check_width,
    checked,
    first_disorder,
)
from clio_client.contract.columnar import column_values, holds_vectors, is_table, table_rows
from clio_client.contract.columns import in_order
from clio_client.contract.numeric import as_array, is_vector, real_numbers
from clio_client.errors import DataError

BLOCK_BYTES = 4 << 20  # the most that is converted at once, unless one row is larger


def whole_block(data: Any, weights: Any = None, columns: Names | None = None) -> Block:
    """All the rows, with float64 weights. An array of numbers comes back uncopied, in its own type and order.

    Of data whose columns have names, only `columns` are taken, in that order.
    """
    if (
        type(data) is np.ndarray
        and data.ndim == 2
        and data.size
        and data.dtype.kind == "f"
        and weights is None
    ):
        check_width(data.shape[1])
        return Block(data)  # what follows would take a tenth of a small fit's time to find the same
    if _is_stream(data):
        return joined_blocks(list(to_blocks(data, weights, columns)))
    block = _rows(data, 0, columns)
    if not len(block):
        raise DataError(NO_ROWS)
    if weights is not None:
        block = _weighted(block, check_weights(weights, len(block)))
    return block if block.weights is None else replace(block, weights=_contiguous(block.weights, np.float64))


def in_place(data: Any, weights: Any = None) -> tuple[Array | Csr, Array | None]:
    """The values and weights of `whole_block`."""
    block = whole_block(data, weights)
    return block.values, block.weights


def to_blocks(data: Any, weights: Any = None, columns: Names | None = None) -> Iterable[Block]:
    """Checked blocks, converted a few megabytes at a time. They can be read again unless `data` cannot."""
    if _is_stream(data):
        return checked(_streamed(data, None if weights is None else check_weights(weights), columns))
    return _Whole(whole_block(data, weights, columns))


def as_block(
    data: Any, weights: Any, first_row: int, dtype: np.dtype[Any] | None = None, columns: Names | None = None
) -> Block:
    """One chunk of some larger data, whose rows count from `first_row` in errors."""
    block = _rows(data, first_row, columns)
    if weights is not None:
        block = _weighted(block, check_weights(weights, len(block)))
    return _in_type(block, dtype or compute_dtype(block.values.dtype))


def small_block(blocks: Iterable[Block]) -> Block | None:
    """All that `to_blocks` gave, if that is known to be a single block."""
    if isinstance(blocks, _Whole) and blocks.rows.nbytes <= BLOCK_BYTES:
        first = next(iter(blocks))
        if len(first) == len(blocks.rows):
            return first
    return None


@dataclass(frozen=True)
class _Whole:
    rows: Block

    def __iter__(self) -> Iterator[Block]:
        return _converted(self.rows, compute_dtype(self.rows.values.dtype))


def _streamed(parts: Iterable[Any], weights: Array | None, columns: Names | None) -> Iterator[Block]:
    dtype, start, names = np.dtype(np.float32), 0, None
    for part in parts:
        if _is_one_vector(part):
            raise DataError(
                f"an iterator must give two-dimensional blocks of rows, not vectors of {len(part)} values; "
                "if those are rows, pass a list of them"
            )
        block = _rows(part, start, columns)
        if not len(block):
            continue
        names = names or block.columns
        if names and len(names) == block.values.shape[1]:  # `checked` refuses any other width
            block = in_order(block, names)
        stop = start + len(block)
        if weights is not None:
            if stop > len(weights):
                raise DataError(f"there are {len(weights)} weights for at least {stop} rows")
            block = _weighted(block, weights[start:stop])
        # After float64, a block is widened, which loses nothing. A wider one is left for `checked` to refuse.
        dtype = np.promote_types(dtype, compute_dtype(block.values.dtype))
        yield from _converted(block, dtype)
        start = stop
    if weights is not None and start != len(weights):
        raise DataError(f"there are {len(weights)} weights for {start} rows")


def _converted(rows: Block, dtype: np.dtype[Any]) -> Iterator[Block]:
    """Blocks that compute as `dtype`. Narrow rows stay narrow if it is float32."""
    stored = stored_dtype(rows.values.dtype) if dtype == np.float32 else dtype
    for block in rows.pieces(BLOCK_BYTES * rows.values.dtype.itemsize // dtype.itemsize):
        yield _in_type(block, stored)


def _in_type(block: Block, dtype: np.dtype[Any]) -> Block:
    values, weights = block.values, block.weights
    if isinstance(values, Csr):
        values = replace(values, data=_contiguous(values.data, dtype))
    else:
        values = _contiguous(values, dtype)
    return Block(values, None if weights is None else _contiguous(weights, np.float64), block.columns)


def _contiguous(array: Array, dtype: Any) -> Array:
    with np.errstate(over="ignore"):  # a long double becomes infinity, which is refused by row and column
        return np.require(array, dtype, ("C", "A"))


def is_rows(data: Any) -> bool:
    """Whether this is one block of rows: a matrix, a table or a column of vectors. Lists are not."""
    return isinstance(data, Block | Csr) or len(getattr(data, "shape", ())) == 2 or holds_vectors(data)


def _is_one_vector(data: Any) -> bool:
    if not is_vector(data) or not len(data):
        return False
    first = next(iter(data))
    return not (is_vector(first) or is_rows(first))


def _is_stream(data: Any) -> bool:
    if isinstance(data, np.ndarray):
        return False
    if isinstance(data, list | tuple):
        return bool(data) and is_rows(data[0])
    if hasattr(data, "__array__") or hasattr(data, "tocsr") or is_rows(data):
        return False
    return isinstance(data, Iterable) and not isinstance(data, str | bytes | range | Mapping | Set)


def _rows(data: Any, first_row: int, columns: Names | None) -> Block:
    """Two-dimensional numbers, still in the caller's type and layout."""
    if isinstance(data, Block):
        block = _rows(data.values, first_row, None)
        if data.columns is not None:
            block = replace(block, columns=tuple(data.columns))
            check_names(block)
        if data.weights is not None:
            block = _weighted(block, check_weights(data.weights, len(block)))
        return in_order(block, columns)
    if isinstance(data, Csr):
        return Block(_sparse(data, data.dims, first_row))
    if hasattr(data, "tocsr"):
        check_shape(data.shape)
        return Block(_sparse(data.tocsr(), data.shape[1], first_row))
    if hasattr(type(data), "compute") and hasattr(type(data), "columns"):
        data = data.compute()  # as NumPy would a lazy frame, but keeping its names
    if is_table(data):
        block = table_rows(data, columns, first_row)
        check_shape(block.values.shape)
        return block
    array = data if type(data) is np.ndarray and data.ndim == 2 else column_values(data, first_row)
    if not array.ndim:
        raise DataError(f"the data must be rows of numbers, not {type(data).__name__} {data!r:.60}")
    if array.shape == (0,):
        return Block(np.empty((0, 1)))
    array = real_numbers(array, "the data", first_row)
    check_shape(array.shape)
    return Block(array)


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        hint = "; reshape(-1, 1) makes one column, reshape(1, -1) one row" if len(shape) == 1 else ""
        raise DataError(f"the data must be two-dimensional (rows x columns), not of shape {shape}{hint}")
    check_width(shape[1])


def _sparse(matrix: Any, dims: int, first_row: int) -> Csr:
    """Sound sparse rows, from ours or SciPy's. The caller's arrays are never changed."""
    data = real_numbers(np.asarray(matrix.data), "the data", first_row)
    rows = Csr(data, np.asarray(matrix.indices), np.asarray(matrix.indptr), int(dims))
    check_bounds(rows, first_row)  # before indices are narrowed, or anything is done with them
    rows = Csr(
        _contiguous(data, compute_dtype(data.dtype)),
        _contiguous(rows.indices, np.int32),
        _contiguous(rows.indptr, np.int64),
        rows.dims,
        fixed_width=not isinstance(matrix, Csr) or matrix.fixed_width,
    )
    if first_disorder(rows) is None:
        return rows
    if not isinstance(matrix, Csr):
        matrix = matrix.copy()
        matrix.has_sorted_indices = matrix.has_canonical_format = False  # SciPy's flags can be stale
        matrix.sum_duplicates()  # sorts too; to SciPy, a repeated entry means the sum
        return _sparse(matrix, dims, first_row)
    order = np.lexsort((rows.indices, np.repeat(np.arange(len(rows)), np.diff(rows.indptr))))
    rows = replace(rows, data=rows.data[order], indices=rows.indices[order])
    check_block(Block(rows), first_row)
    return rows


def check_weights(weights: Any, rows: int | None = None) -> Array:
    array = as_array(weights, what="weights")
    if array.ndim != 1:
        raise DataError(f"weights must be one number a row, not of shape {array.shape}")
    if rows is not None and len(array) != rows:
        raise DataError(f"there are {len(array)} weights for {rows} rows")
    return real_numbers(array, "weights")


def _weighted(block: Block, weights: Array) -> Block:
    if block.weights is not None:
        raise DataError("weights are given twice: in the blocks, and as `weights`")
    return replace(block, weights=weights)
