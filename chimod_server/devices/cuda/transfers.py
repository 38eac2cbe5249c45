"""Streams of work on the card, and the fixed ring of pinned buffers that all copies go through."""

from itertools import cycle
from queue import SimpleQueue

import numpy as np

from chimod_server.devices.cuda.arrays import DeviceArray, pinned_bytes
from chimod_server.devices.cuda.driver import Driver
from clio_client.contract.blocks import Array

BUFFERS = 16
MARKS = 4 * BUFFERS


class Ring:
    """Buffers in the order of their last use, each with the event that ends that use."""

    def __init__(self, driver: Driver, buffer_bytes: int) -> None:
        self.buffer_bytes = buffer_bytes
        self.buffers: SimpleQueue[tuple[Array, int]] = SimpleQueue()
        for buffer in pinned_bytes(driver, BUFFERS * buffer_bytes).reshape(BUFFERS, -1):
            self.buffers.put((buffer, driver.new_event()))


class Stream:
    """Work that the card does in order, while the host goes on. Safe to use from several threads."""

    def __init__(self, driver: Driver, ring: Ring) -> None:
        self._driver, self._ring = driver, ring
        self.handle = driver.new_stream()
        self._marks = cycle([driver.new_event() for _ in range(MARKS)])

    def mark(self) -> int:
        """An event for the work so far. Events are reused, so an old one may come to stand for more."""
        event = next(self._marks)
        self._driver.record(event, self.handle)
        return event

    def follow(self, event: int) -> None:
        self._driver.follow(self.handle, event)

    def finish(self) -> None:
        self._driver.finish(self.handle)

    def fill(self, array: DeviceArray, byte: int = 0) -> None:
        if array.nbytes:
            self._driver.fill(array.address, byte, array.nbytes, self.handle)

    def copy(self, to: DeviceArray, source: DeviceArray) -> None:
        self._driver.copy(to.address, source.address, source.nbytes, self.handle)

    def upload(self, to: DeviceArray, values: Array) -> None:
        """Start to send values. The caller may change them as soon as this returns."""
        self._copy(to, np.ascontiguousarray(values, to.dtype), up=True)

    def download(self, source: DeviceArray, out: Array | None = None) -> Array:
        """Wait for the work so far, and fetch an array. `out` must be contiguous."""
        out = np.empty(source.shape, source.dtype) if out is None else out
        self._copy(source, out, up=False)
        return out

    def _copy(self, device: DeviceArray, host: Array, up: bool) -> None:
        if host.nbytes != device.nbytes:
            raise ValueError(f"cannot copy between {host.shape} on the host and {device.shape} on the card")
        driver, flat, step = self._driver, host.reshape(-1).view(np.uint8), self._ring.buffer_bytes
        for start in range(0, len(flat), step):
            piece = flat[start : start + step]
            buffer, done = self._ring.buffers.get()
            try:
                driver.wait(done)
                if up:
                    buffer[: len(piece)] = piece
                    driver.copy(device.address + start, buffer.ctypes.data, len(piece), self.handle)
                    driver.record(done, self.handle)
                else:
                    driver.copy(buffer.ctypes.data, device.address + start, len(piece), self.handle)
                    self.finish()
                    piece[:] = buffer[: len(piece)]
            finally:
                self._ring.buffers.put((buffer, done))
