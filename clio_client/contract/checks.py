"""The structure of blocks. Kernels trust shapes and indices, and anyone can write a client."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np

from clio_client.contract.blocks import MAX_DIMS, NARROW_TYPES, Array, Block, Csr, compute_dtype
from clio_client.errors import DataError, LimitError

NO_ROWS = "the data is empty: it has no rows"


class BlockChecker:
    """Each block of a call is sound, and all have one form. Only key:value rows may differ in width."""

    def __init__(self) -> None:
        self.rows, self._form = 0, ""

    def accept(self, block: Block) -> bool:
        """Returns whether the block has any rows."""
        check_block(block, self.rows)
        if not len(block):
            return False
        form = _form(block)
        if self.rows and form != self._form:
            raise DataError(f"the block at row {self.rows} has {form}, but earlier ones have {self._form}")
        self.rows, self._form = self.rows + len(block), form
        return True

    def finish(self) -> None:
        if not self.rows:
            raise DataError(NO_ROWS)


def checked(blocks: Iterable[Block]) -> Iterator[Block]:
    checker = BlockChecker()
    yield from filter(checker.accept, blocks)
    checker.finish()


def sole_block(block: Block) -> Block:
    """Check one that is all the rows of a call."""
    (block,) = checked([block])
    return block


def _form(block: Block) -> str:
    values = block.values
    width = str(values.shape[1])
    if isinstance(values, Csr):
        width = f"{width} sparse" if values.fixed_width else "sparse"
    weighted = "" if block.weights is None else " with weights"
    return f"{width} columns of {_name_of(compute_dtype(values.dtype))}{weighted}"


@cache
def _name_of(dtype: np.dtype[Any]) -> str:
    """NumPy works it out in Python each time, which a small call would notice."""
    return dtype.name


def check_block(block: Block, first_row: int = 0) -> None:
    values = block.values
    if isinstance(values, Csr):
        _check_array("sparse values", values.data, 1, "float32", "float64")
        _check_array("sparse indices", values.indices, 1, "int32")
        _check_array("row offsets", values.indptr, 1, "int64")
        check_bounds(values, first_row)
        if (at := first_disorder(values)) is not None:
            fault = "repeats" if values.indices[at] == values.indices[at - 1] else "is out of order"
            raise DataError(f"column {values.indices[at]} {fault} in row {first_row + _row_of(values, at)}")
    else:
        _check_array("rows", values, 2, "float32", "float64", *NARROW_TYPES)
        check_width(values.shape[1])
    check_names(block)
    if block.weights is not None:
        _check_array("weights", block.weights, 1, "float64")
        if len(block.weights) != len(block):
            raise DataError(f"there are {len(block.weights)} weights for {len(block)} rows")


def check_names(block: Block) -> None:
    if block.columns is None:
        return
    if isinstance(block.values, Csr):
        raise DataError("sparse rows cannot have column names")
    if len(block.columns) != block.values.shape[1]:
        raise DataError(f"there are {len(block.columns)} names for {block.values.shape[1]} columns")


def _check_array(name: str, array: Array, ndim: int, *dtypes: str) -> None:
    if array.ndim != ndim or _name_of(array.dtype) not in dtypes or not array.dtype.isnative:
        wanted = f"{ndim}-dimensional {' or '.join(dtypes)}"
        raise DataError(f"{name} must be {wanted}, not {array.dtype} of shape {array.shape}")
    if not (array.flags.c_contiguous and array.flags.aligned):
        raise DataError(f"{name} must be contiguous and aligned")


def check_finite(name: str, centers: Array) -> None:
    if np.count_nonzero(np.isfinite(centers)) < centers.size:  # a third of the time of `all`
        row, column = np.argwhere(~np.isfinite(centers))[0]
        found = "NaN" if np.isnan(centers[row, column]) else "infinity"
        raise DataError(f"{name} has {found} at row {row}, column {column}")


def check_weight_values(weights: Array, first_row: int = 0) -> None:
    if not (usable := np.isfinite(weights) & (weights >= 0)).all():
        row = int(usable.argmin())
        raise DataError(
            f"the weight of row {first_row + row} is {weights[row]}; weights must be finite and not negative"
        )


def check_width(dims: int) -> None:
    if dims < 1:
        raise DataError("the data is empty: it has no columns")
    if dims > MAX_DIMS:
        raise LimitError(f"the data has {dims:,} columns; the limit is {MAX_DIMS:,}")


def check_bounds(rows: Csr, first_row: int = 0) -> None:
    """Every offset and index points inside what it indexes."""
    check_width(rows.dims)
    indices, indptr = rows.indices, rows.indptr
    if len(indices) != len(rows.data):
        raise DataError(f"sparse rows have {len(indices)} indices for {len(rows.data)} values")
    if not len(indptr) or indptr[0] != 0 or indptr[-1] != len(indices) or (indptr[1:] < indptr[:-1]).any():
        raise DataError(f"the row offsets of sparse rows must rise from 0 to {len(indices)}")
    if indices.min(initial=0) < 0 or indices.max(initial=0) >= rows.dims:
        at = int(np.argmax((indices < 0) | (indices >= rows.dims)))
        row = first_row + _row_of(rows, at)
        raise DataError(f"row {row} has column {indices[at]}, outside 0 to {rows.dims - 1}")


def first_disorder(rows: Csr) -> int | None:
    """The position of the first index that is not above the one before it in its row."""
    faults = np.zeros(len(rows.indices) + 1, bool)
    np.less_equal(rows.indices[1:], rows.indices[:-1], out=faults[1:-1])
    faults[rows.indptr] = False
    return int(faults.argmax()) or None


def _row_of(rows: Csr, position: int) -> int:
    return int(np.searchsorted(rows.indptr, position, "right")) - 1
