"""How CPU kernels are compiled: without the GIL, with IEEE arithmetic, and cached on disk."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic

F = TypeVar("F", bound=Callable[..., Any])

# Without Numba's runtime a kernel cannot allocate, and pays for no reference counts. Its caller owns
# every array, which is also how the memory budget comes to see them all.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


@cache
def _folder_digest(folder: Path) -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).digest()


def _folders_seen(module: str) -> set[Path]:
    names = vars(sys.modules[module])
    others = {value.__module__ for value in names.values() if isinstance(value, Dispatcher | _Intrinsic)} - {
        module
    }
    return {Path(names["__file__"]).parent}.union(*map(_folders_of_imported, others))


_folders_of_imported = cache(_folders_seen)


def kernel(function: F) -> F:
    """Compile a function that Python calls."""
    compiled = numba.njit(cache=True, **_OPTIONS)(function)
    # Numba checks only the file that defines a kernel, and would miss a change in the code that it calls.
    # So key the cache on the folders of all the compiled functions that this file can reach, and on ours.
    folders = sorted({Path(__file__).parent, *_folders_seen(function.__module__)})
    compiled._cache._cache_file._source_stamp = tuple(map(_folder_digest, folders))
    return cast(F, compiled)


def part(function: F) -> F:
    """Compile a function that only kernels call. It gets no Python wrapper, which saves compile time."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inlined(function: F) -> F:
    """Like `part`, for one that calls large ones, and so is better compiled only within its caller."""
    return cast(F, numba.njit(inline="always", **_OPTIONS)(function))


def frozen(array: Any) -> Any:
    """A read-only view, so that one compiled form serves callers' read-only and writable arrays."""
    view = array.view()
    view.setflags(False)
    return view
