"""The one place where what a user passes becomes rows. Values are checked later, as they are read."""

import numbers
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np

from clio_client.contract.blocks import Array, Block, Csr, compute_dtype, on_host
from clio_client.contract.checks import (
    NO_ROWS,
    check_block,
    check_bounds,
    check_width,
    checked,
    first_disorder,
)
from clio_client.errors import DataError

BLOCK_BYTES = 4 << 20  # the most that is converted at once, unless one row is larger


def in_place(data: Any, weights: Any = None) -> tuple[Array | Csr, Array | None]:
    """All the rows, and their float64 weights. An array of numbers comes back uncopied, in its own type."""
    if _is_stream(data):
        block = _joined(list(to_blocks(data, weights)))
    else:
        block = _rows(data)
        if not len(block):
            raise DataError(NO_ROWS)
        if weights is not None:
            block = _weighted(block, check_weights(weights, len(block)))
    return block.values, None if block.weights is None else _contiguous(block.weights, np.float64)


def to_blocks(data: Any, weights: Any = None) -> Iterable[Block]:
    """Checked blocks, converted a few megabytes at a time. They can be read again unless `data` cannot."""
    if _is_stream(data):
        return checked(_streamed(data, None if weights is None else check_weights(weights)))
    return _Whole(Block(*in_place(data, weights)))


def as_block(data: Any, weights: Any, first_row: int, dtype: np.dtype[Any] | None = None) -> Block:
    """One chunk of some larger data, whose rows count from `first_row` in errors."""
    block = _rows(data, first_row)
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


def _streamed(parts: Iterable[Any], weights: Array | None) -> Iterator[Block]:
    dtype, start = np.dtype(np.float32), 0
    for part in parts:
        block = _rows(part, start)
        if not len(block):
            continue
        stop = start + len(block)
        if weights is not None:
            if stop > len(weights):
                raise DataError(f"there are {len(weights)} weights for at least {stop} rows")
            block = _weighted(block, weights[start:stop])
        # A narrower block is widened, which loses nothing. A wider one is left for `checked` to refuse.
        dtype = np.promote_types(dtype, compute_dtype(block.values.dtype))
        yield from _converted(block, dtype)
        start = stop
    if weights is not None and start != len(weights):
        raise DataError(f"there are {len(weights)} weights for {start} rows")


def _converted(rows: Block, dtype: np.dtype[Any]) -> Iterator[Block]:
    for block in rows.pieces(BLOCK_BYTES * rows.values.dtype.itemsize // dtype.itemsize):
        yield _in_type(block, dtype)


def _in_type(block: Block, dtype: np.dtype[Any]) -> Block:
    values, weights = block.values, block.weights
    if isinstance(values, Csr):
        values = replace(values, data=_contiguous(values.data, dtype))
    else:
        values = _contiguous(values, dtype)
    return Block(values, None if weights is None else _contiguous(weights, np.float64))


def _contiguous(array: Array, dtype: Any) -> Array:
    with np.errstate(over="ignore"):  # a long double becomes infinity, which is refused by row and column
        return np.require(array, dtype, ("C", "A"))


def _joined(blocks: list[Block]) -> Block:
    parts: list[Any] = [block.values for block in blocks]
    weights = [block.weights for block in blocks if block.weights is not None]
    values: Array | Csr
    if isinstance(parts[0], Csr):
        lengths = np.concatenate([[0], *(np.diff(part.indptr) for part in parts)])
        data, indices = (np.concatenate([getattr(p, name) for p in parts]) for name in ("data", "indices"))
        values = Csr(data, indices, lengths.cumsum(), max(part.dims for part in parts))
    else:
        values = np.concatenate(parts)
    return Block(values, np.concatenate(weights) if weights else None)


def _is_table(data: Any) -> bool:
    return isinstance(data, Block | Csr) or len(getattr(data, "shape", ())) == 2


def _is_stream(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return bool(data) and _is_table(data[0])
    whole = _is_table(data) or hasattr(data, "__array__") or hasattr(data, "tocsr")
    return (
        isinstance(data, Iterable) and not whole and not isinstance(data, str | bytes | range | Mapping | Set)
    )


def _rows(data: Any, first_row: int = 0) -> Block:
    """Two-dimensional numbers, still in the caller's type and layout."""
    if isinstance(data, Block):
        block = _rows(data.values, first_row)
        return block if data.weights is None else _weighted(block, check_weights(data.weights, len(block)))
    if isinstance(data, Csr):
        return Block(_sparse(data, data.dims, first_row))
    if hasattr(data, "tocsr"):
        check_shape(data.shape)
        return Block(_sparse(data.tocsr(), data.shape[1], first_row))
    is_frame = hasattr(data, "iloc") and hasattr(data, "to_numpy") and data.ndim == 2  # and not a lazy one
    array = _array(_from_frame(data, first_row) if is_frame else data, first_row)
    if not array.ndim:
        raise DataError(f"the data must be rows of numbers, not {type(data).__name__} {data!r:.60}")
    if array.shape == (0,):
        return Block(np.empty((0, 1)))
    check_shape(array.shape)
    return Block(_numbers(array, "the data", first_row))


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        hint = "; reshape(-1, 1) makes one column, reshape(1, -1) one row" if len(shape) == 1 else ""
        raise DataError(f"the data must be two-dimensional (rows x columns), not of shape {shape}{hint}")
    check_width(shape[1])


def _from_frame(frame: Any, first_row: int) -> Any:
    """Left to itself, pandas makes objects of nullable columns, and of booleans beside numbers."""
    for name, column in frame.select_dtypes(exclude=["number", "bool"]).items():
        _numbers(np.asarray(column, object), f"column {name!r}", first_row)
    dtypes = set(frame.dtypes)
    if len(dtypes) > 1 or not all(isinstance(dtype, np.dtype) for dtype in dtypes):
        kinds = {np.dtype(getattr(dtype, "numpy_dtype", dtype.type)) for dtype in dtypes}
        if all(kind.kind in "fiub" for kind in kinds):
            return frame.to_numpy(compute_dtype(np.result_type(*kinds)), na_value=np.nan)
    return frame.to_numpy()


def _array(data: Any, first_row: int = 0, what: str = "the data") -> Array:
    if hasattr(data, "filled") and np.ma.is_masked(data):
        where = _place(np.argwhere(np.ma.getmaskarray(data))[0], first_row)
        raise DataError(f"{what} has a masked value at {where}; fill or drop masked values first")
    try:
        array = np.asarray(on_host(data))
    except ValueError:
        lengths = [len(row) if hasattr(row, "__len__") else 1 for row in data]
        row = next((row for row, length in enumerate(lengths) if length != lengths[0]), None)
        if row is None:
            raise DataError(f"{what} is ragged: it has sequences where numbers belong") from None
        found = f"row {first_row + row} has {lengths[row]} values, but row {first_row} has {lengths[0]}"
        raise DataError(f"{what} is ragged: {found}") from None
    # NumPy turns a whole list into text for the sake of one string, which would hide where that is.
    return np.asarray(data, object) if array.dtype.kind == "U" and isinstance(data, list | tuple) else array


def _numbers(array: Array, what: str, first_row: int = 0) -> Array:
    kind = array.dtype.kind
    if kind in "fiub":
        return array
    if kind != "O":
        found = "text" if kind in "SUT" else f"values of type {array.dtype}"
        raise DataError(f"{what} must hold real numbers, not {found}")
    real = (numbers.Real, Decimal, np.bool_)
    if not all(issubclass(found, real) for found in set(map(type, array.flat))):
        at, value = next(item for item in np.ndenumerate(array) if not isinstance(item[1], real))
        found = f"the text {value!r:.60}" if isinstance(value, str | bytes) else f"{value!r:.60}"
        raise DataError(f"{what} must hold real numbers, but has {found} at {_place(at, first_row)}")
    try:
        return array.astype(np.float64)
    except OverflowError:
        raise DataError(f"{what} has a number too large for float64") from None


def _place(at: Any, first_row: int) -> str:
    return f"row {first_row + at[0]}" + (f", column {at[1]}" if len(at) > 1 else "")


def _sparse(matrix: Any, dims: int, first_row: int) -> Csr:
    """Sound sparse rows, from ours or SciPy's. The caller's arrays are never changed."""
    data = _numbers(np.asarray(matrix.data), "the data", first_row)
    rows = Csr(data, np.asarray(matrix.indices), np.asarray(matrix.indptr), int(dims))
    check_bounds(rows, first_row)  # before indices are narrowed, or anything is done with them
    rows = Csr(
        _contiguous(data, compute_dtype(data.dtype)),
        _contiguous(rows.indices, np.int32),
        _contiguous(rows.indptr, np.int64),
        rows.dims,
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
    array = _array(weights, what="weights")
    if array.ndim != 1:
        raise DataError(f"weights must be one number a row, not of shape {array.shape}")
    if rows is not None and len(array) != rows:
        raise DataError(f"there are {len(array)} weights for {rows} rows")
    return _numbers(array, "weights")


def _weighted(block: Block, weights: Array) -> Block:
    if block.weights is not None:
        raise DataError("weights are given twice: in the blocks, and as `weights`")
    return Block(block.values, weights)
