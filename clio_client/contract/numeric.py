"""Whatever NumPy can read, as an array of real numbers or an error that says where it is not one."""

import numbers
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from clio_client.contract.blocks import Array, is_real, is_tensor, on_host
from clio_client.errors import DataError, warn

EXACT_INTEGERS = 2**53  # float64 holds every whole number up to this
FEW_STEPS = 1024  # a column that spans no more steps of float64 than this is mostly rounding


class RoundingError(DataError):
    """Whole numbers that float64 cannot tell apart."""


class VectorsError(DataError):
    """Vectors that do not make rows of one length."""


def as_array(data: Any, first_row: int = 0, what: str = "the data") -> Array:
    if hasattr(data, "filled") and np.ma.is_masked(data):
        where = _place(np.argwhere(np.ma.getmaskarray(data))[0], first_row)
        raise DataError(f"{what} has a masked value at {where}; fill or drop masked values first")
    if isinstance(data, list | tuple):
        return _stacked(data, first_row, what)
    try:
        array = np.asarray(on_host(data))
    except TypeError as error:
        raise DataError(f"{what} is a {type(data).__name__}, which NumPy cannot read as an array") from error
    if array.dtype == object and array.ndim == 1 and any(map(is_vector, array)):
        return _stacked(list(array), first_row, what)  # how pandas holds a column of vectors
    return array


def _stacked(rows: Sequence[Any], first_row: int, what: str) -> Array:
    if rows and is_tensor(rows[0]):
        rows = [on_host(row) for row in rows]
    try:
        array = np.asarray(rows)
    except ValueError:
        check_lengths([len(row) if is_vector(row) else -1 for row in rows], first_row, what)
        raise VectorsError(f"{what} is ragged: it has sequences where numbers belong") from None
    # One string turns every number into text, and one float rounds the integers, hiding a fault.
    if array.dtype.kind == "U" or (array.dtype == np.float64 and is_past_exact(array)):
        return np.asarray(rows, object)
    return array


def is_vector(value: Any) -> bool:
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    return is_sequence or getattr(value, "ndim", 0) == 1 or (isinstance(value, np.ndarray) and value.ndim > 1)


def check_lengths(lengths: Any, first_row: int, what: str = "the data") -> None:
    """Refuse rows of different lengths. A missing row has the length -1."""
    lengths = np.asarray(lengths)
    if lengths.min() < 0:
        row = first_row + lengths.argmin()
        raise VectorsError(f"{what} is ragged: row {row} is missing, or is not a vector")
    if row := int(np.argmax(lengths != lengths[0])):
        found = f"row {first_row + row} has {lengths[row]} values, but row {first_row} has {lengths[0]}"
        raise VectorsError(f"{what} is ragged: {found}")


def real_numbers(array: Array, what: str, first_row: int = 0) -> Array:
    if is_real(array.dtype):
        if array.dtype.kind in "iu" and array.itemsize == 8:
            _check_rounding(array, array, what)
        return array
    if array.dtype.kind in "SUT":
        array = array[:1].astype(object)  # every item is text, so the first is named
    if array.dtype != object:
        raise DataError(f"{what} must hold real numbers, not values of type {array.dtype}")
    real = (numbers.Real, Decimal, np.bool_)
    if not all(issubclass(found, real) for found in set(map(type, array.flat))):
        at, value = next(item for item in np.ndenumerate(array) if not isinstance(item[1], real))
        found = f"the text {value!r:.60}" if isinstance(value, str | bytes) else f"{value!r:.60}"
        raise DataError(f"{what} must hold real numbers, but has {found} at {_place(at, first_row)}")
    try:
        floats = array.astype(np.float64)
    except OverflowError:
        raise DataError(f"{what} has a number too large for float64") from None
    if np.isfinite(floats).all():  # otherwise they will be refused
        _check_rounding(array, floats, what)
    return floats


def _check_rounding(array: Array, sizes: Array, what: str) -> None:
    """Speak up if float64 makes different whole numbers equal. Timestamps in nanoseconds seldom are.

    `sizes` are the same values, exact or not, in a type that NumPy compares quickly.
    """
    if not is_past_exact(sizes):
        return
    columns = array.reshape(len(array), -1).T
    for number, size in enumerate(sizes.reshape(len(array), -1).T):
        if not is_past_exact(size):
            continue
        distinct = np.unique(columns[number])
        rounded = distinct.astype(np.float64)
        if len(merged := np.flatnonzero(rounded[1:] == rounded[:-1])):
            at, place = merged[0], f" in column {number}" if array.ndim > 1 else ""
            text = (
                f"{what} has {distinct[at]} and {distinct[at + 1]}{place}, which rounding to float64 "
                "makes equal; subtract an offset first"
            )
            if rounded[-1] - rounded[0] <= FEW_STEPS * abs(np.spacing(rounded[at])):
                raise RoundingError(text)
            warn(text)


def is_past_exact(array: Array) -> bool:
    return max(float(array.max(initial=0)), -float(array.min(initial=0))) >= EXACT_INTEGERS


def _place(at: Any, first_row: int) -> str:
    return f"row {first_row + at[0]}" + (f", column {at[1]}" if len(at) > 1 else "")
