"""Measuring what a value keeps in memory, and letting go of what an error keeps."""

import sys
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np


def bytes_of(value: Any) -> int:
    """The arrays and texts in a record, however deep they lie."""
    if value is None or isinstance(value, int | float):
        return 0
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, tuple | list):
        return sum(map(bytes_of, value))
    if hasattr(value, "__dataclass_fields__"):
        return sum(bytes_of(getattr(value, name, None)) for name in value.__dataclass_fields__)
    if isinstance(value, Mapping):
        return sum(map(bytes_of, value.values()))
    return sys.getsizeof(value)


def clear_variables(error: BaseException | None) -> None:
    """A traceback keeps the arrays of every function that it passed, often until a garbage collection."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
