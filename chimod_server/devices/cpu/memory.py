"""Arrays for kernels: aligned to cache lines and, if they are large, reused from one job to the next."""

import ctypes
import math
import os
import threading
import weakref
from time import monotonic, sleep
from typing import Any

import numpy as np

from clio_client.contract.blocks import Array

LINE = 64  # a vector that straddles two cache lines takes twice as long to load
SMALLEST_KEPT, MOST_KEPT = 1 << 18, 256 << 20  # bytes in one array, and in all
KEPT_SECONDS = 10.0


def address_of(array: Array) -> int:
    """Of a writable array that is not empty. NumPy's own ways take four times as long."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array))


def aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """Zeros that start on a cache line."""
    return _within(np.zeros(math.prod(shape) + LINE, dtype), shape)


def reused(shape: tuple[int, ...], dtype: Any, spare: int) -> Array:
    """Like `aligned`, but holding anything. `spare` is the memory that the job may still take.

    Touching memory for the first time can cost more than a fit's work on it, above all in a virtual machine.
    So an array that is small beside `spare` is kept for a while after its last view has gone.
    """
    count = math.prod(shape) + LINE
    nbytes = count * np.dtype(dtype).itemsize
    if not SMALLEST_KEPT <= nbytes <= min(spare // 8, MOST_KEPT):
        return _within(np.empty(count, dtype), shape)
    memory = _pool.take(nbytes)
    lease = np.frombuffer(memory.data, dtype, count)  # views refer to this one, and not to `memory`
    weakref.finalize(lease, _pool.put, memory).atexit = False
    return _within(lease, shape)


def _within(raw: Array, shape: tuple[int, ...]) -> Array:
    return np.ndarray(shape, raw.dtype, raw, -address_of(raw) % LINE)


class _BufferPool:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # a garbage collection can call `put` from anywhere
        self._kept: list[Array] = []
        self._until = 0.0  # 0 while no thread waits to clear the pool

    def take(self, nbytes: int) -> Array:
        with self._lock:
            for number, memory in enumerate(self._kept):
                if nbytes <= len(memory) <= nbytes * 1.125:
                    return self._kept.pop(number)
            self._kept.clear()  # the work has changed, and what is kept must not add to its peak
            if not self._until:
                threading.Thread(target=self._clear_later, name="chimod-pool", daemon=True).start()
            self._until = monotonic() + KEPT_SECONDS
        return np.empty(nbytes, np.uint8)

    def put(self, memory: Array) -> None:
        with self._lock:
            if self._until and sum(map(len, self._kept)) + len(memory) <= MOST_KEPT:
                self._kept.append(memory)
                self._until = monotonic() + KEPT_SECONDS

    def _clear_later(self) -> None:
        while True:
            with self._lock:
                if (left := self._until - monotonic()) <= 0:
                    self._kept, self._until = [], 0.0
                    return
            sleep(left)


_pool = _BufferPool()
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]  # a child has none of our threads
