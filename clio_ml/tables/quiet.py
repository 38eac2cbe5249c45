"""Keeping a library's warnings from our caller."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()  # the filters are the process's, and two threads would restore each other's


@contextmanager
def without_warnings(message: str = "", module: str = "") -> Iterator[None]:
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message, module=module)
        yield
