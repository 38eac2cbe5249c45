"""Measuring what a value keeps in memory, and letting go of what an error keeps."""

import sys
import traceback
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_NUMBERS = int, float, type(None)


def bytes_of(value: Any) -> int:
    """The arrays and texts in a record, however deep they lie."""
    parts: Iterable[Any]
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, tuple | list):
        parts = value
    elif hasattr(value, "__dataclass_fields__"):
        parts = [getattr(value, name, None) for name in value.__dataclass_fields__]
    elif isinstance(value, Mapping):
        parts = value.values()
    else:
        return 0 if isinstance(value, _NUMBERS) else sys.getsizeof(value)
    return sum([bytes_of(part) for part in parts if not isinstance(part, _NUMBERS)])


def clear_variables(error: BaseException | None) -> None:
    """A traceback keeps the arrays of every function that it passed, often until a garbage collection."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
