"""An open card: its memory, its two streams and its compiled programs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from chimod_server.devices.cuda.arena import Arena, Workspace
from chimod_server.devices.cuda.driver import Driver
from chimod_server.devices.cuda.program import Program
from chimod_server.devices.cuda.transfers import Ring, Stream
from clio_client.errors import DeviceError

USABLE = 0.9  # of the memory that is free at the start; kernels and the driver need some of their own
BUFFER_BYTES = 4 << 20  # long enough on the link to hide the Python around a copy


class Card:
    """Jobs share it by turns. Freeing memory needs only `lock`, and reading results not even that."""

    def __init__(self, memory: int | None, on_fault: Callable[[str], None]) -> None:
        self.driver = driver = Driver(on_fault)
        self.lock = threading.RLock()
        self._programs: dict[tuple[Path, np.dtype[Any]], Program] = {}
        with driver.current():
            usable = int(driver.free_bytes() * USABLE)
            self.limit = usable if memory is None else min(memory, usable)
            ring = Ring(driver, max(4096, min(BUFFER_BYTES, self.limit // 64)))
            self.compute, self.copies = Stream(driver, ring), Stream(driver, ring)
        self.arena = Arena(driver, self.limit, self._finish_quietly)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Sole use of the card, which is idle again afterwards."""
        with self.lock, self.driver.current():
            try:
                self.arena.drop_unwanted()
                yield
            finally:
                self._finish()

    def program(self, path: Path, dtype: np.dtype[Any]) -> Program:
        if (path, dtype) not in self._programs:
            self._programs[path, dtype] = Program(self.driver, self.compute, path, dtype)
        return self._programs[path, dtype]

    def release(self, space: Workspace) -> None:
        """Free a job's arrays outside its turn."""
        with self.lock:
            space.close()

    def close(self) -> None:
        with self.lock:
            self.arena.most_idle = 0
            self.arena.evict_all()
            self.driver.close()

    def _finish(self) -> None:
        self.copies.finish()
        self.compute.finish()

    def _finish_quietly(self) -> None:
        with suppress(DeviceError):  # after a fault nothing runs, and cleaning up must still go through
            self._finish()
