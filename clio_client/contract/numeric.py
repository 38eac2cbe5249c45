"""Whatever NumPy can read, as an array of real numbers or an error that says where it is not one."""

import numbers
import warnings
from decimal import Decimal
from typing import Any

import numpy as np

from clio_client.contract.blocks import Array, is_real, on_host
from clio_client.errors import ClioWarning, DataError

EXACT_INTEGERS = 2**53  # float64 holds every whole number up to this
FEW_STEPS = 1024  # a column that spans no more steps of float64 than this is mostly rounding


class RoundingError(DataError):
    """Whole numbers that float64 cannot tell apart."""


def as_array(data: Any, first_row: int = 0, what: str = "the data") -> Array:
    if hasattr(data, "filled") and np.ma.is_masked(data):
        where = _place(np.argwhere(np.ma.getmaskarray(data))[0], first_row)
        raise DataError(f"{what} has a masked value at {where}; fill or drop masked values first")
    try:
        array = np.asarray(on_host(data))
    except ValueError:
        check_lengths([len(row) if _is_vector(row) else -1 for row in data], first_row, what)
        raise DataError(f"{what} is ragged: it has sequences where numbers belong") from None
    if array.dtype == object and array.ndim == 1 and any(map(_is_vector, array)):
        return as_array(list(array), first_row, what)  # how pandas holds a column of vectors
    # NumPy turns a whole list into text for the sake of one string, which would hide where that is.
    return np.asarray(data, object) if array.dtype.kind == "U" and isinstance(data, list | tuple) else array


def _is_vector(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def check_lengths(lengths: Any, first_row: int, what: str = "the data") -> None:
    """Refuse rows of different lengths. A missing row has the length -1."""
    lengths = np.asarray(lengths)
    if lengths.min() < 0:
        raise DataError(
            f"{what} is ragged: row {first_row + lengths.argmin()} is missing, or is not a vector"
        )
    if row := int(np.argmax(lengths != lengths[0])):
        found = f"row {first_row + row} has {lengths[row]} values, but row {first_row} has {lengths[0]}"
        raise DataError(f"{what} is ragged: {found}")


def real_numbers(array: Array, what: str, first_row: int = 0) -> Array:
    if is_real(array.dtype):
        check_rounding(array, what)
        return array
    if array.dtype != object:
        found = "text" if array.dtype.kind in "SUT" else f"values of type {array.dtype}"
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


def check_rounding(array: Array, what: str) -> None:
    """Speak up if float64 makes different whole numbers equal. Timestamps in nanoseconds seldom are."""
    if array.dtype.kind not in "iu" or array.itemsize < 8 or not _is_past_exact(array):
        return
    for number, column in enumerate(array.reshape(len(array), -1).T):
        if not _is_past_exact(column):
            continue
        distinct = np.unique(column)
        rounded = distinct.astype(np.float64)
        if len(merged := np.flatnonzero(rounded[1:] == rounded[:-1])):
            at, place = merged[0], f" in column {number}" if array.ndim > 1 else ""
            text = (
                f"{what} has {distinct[at]} and {distinct[at + 1]}{place}, which rounding to float64 "
                "makes equal; subtract an offset first"
            )
            if rounded[-1] - rounded[0] <= FEW_STEPS * abs(np.spacing(rounded[at])):
                raise RoundingError(text)
            warnings.warn(text, ClioWarning, stacklevel=2)
            return


def _is_past_exact(array: Array) -> bool:
    return max(int(array.max(initial=0)), -int(array.min(initial=0))) > EXACT_INTEGERS


def _place(at: Any, first_row: int) -> str:
    return f"row {first_row + at[0]}" + (f", column {at[1]}" if len(at) > 1 else "")
