"""Arrays on the card, and page-locked ones on the host."""

import ctypes
import math
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from chimod_server.devices.cuda.driver import Driver
from clio_client.contract.blocks import Array


@dataclass(frozen=True, slots=True)
class DeviceArray:
    """A C-contiguous view of device memory. It owns nothing."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, dtype: DTypeLike) -> DeviceArray:
        """The same bytes as another type of the same size."""
        return DeviceArray(self.address, self.shape, np.dtype(dtype))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> DeviceArray:
        start, stop, _ = rows.indices(len(self))
        skipped = start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return DeviceArray(self.address + skipped, (stop - start, *self.shape[1:]), self.dtype)


def pinned_bytes(driver: Driver, nbytes: int) -> Array:
    """Host memory that the card can copy to and from while the host works. It lasts as long as any view."""
    address = driver.allocate(nbytes, pinned=True)
    memory = (ctypes.c_char * nbytes).from_address(address)
    weakref.finalize(memory, driver.free, address, pinned=True).atexit = False
    return np.frombuffer(memoryview(memory), np.uint8)
