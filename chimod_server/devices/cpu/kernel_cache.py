"""Where compiled kernels are kept between processes."""

import hashlib
import pickle
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import IndexDataCacheFile
from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic


class KernelFiles(IndexDataCacheFile):  # type: ignore[misc]
    """One file for each compiled form of a kernel, which says what it holds.

    Numba's own store numbers its files and writes their index first. So after two processes have saved at
    once, or one has died while saving, it can hand out the code for other argument types, or for old source.
    """

    def __init__(self, compiled: Any) -> None:
        # Numba checks only the file that defines a kernel, and would miss a change in the code that it calls.
        folders = sorted({Path(__file__).parent, *_folders_seen(compiled.py_func.__module__)})
        self._stamp = b"".join(map(_folder_digest, folders)) + numba.__version__.encode() + b"\n"
        self._base = compiled._cache._impl.filename_base
        super().__init__(compiled._cache.cache_path, self._base, self._stamp)

    def save(self, key: Any, data: Any) -> None:
        with self._open_for_write(self._path(key)) as file:
            file.write(self._stamp + self._dump((key, data)))

    def load(self, key: Any) -> Any:
        try:
            held = self._path(key).read_bytes()
        except OSError:
            return None
        if not held.startswith(self._stamp):
            return None
        held_key, data = pickle.loads(held[len(self._stamp) :])
        return data if held_key == key else None

    def _path(self, key: Any) -> Path:
        digest = hashlib.sha256(repr(key).encode()).hexdigest()
        return Path(self._cache_path, f"{self._base}.{digest[:16]}.nbc")


@cache
def _folder_digest(folder: Path) -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).digest()


def _folders_seen(module: str) -> set[Path]:
    """Those of all the compiled functions that this module can reach."""
    names = vars(sys.modules[module])
    homes = {value.__module__ for value in names.values() if isinstance(value, Dispatcher | _Intrinsic)}
    return {Path(names["__file__"]).parent}.union(*map(_folders_of_imported, homes - {module}))


_folders_of_imported = cache(_folders_seen)
