"""All the device memory that we hold, under one limit: what jobs work in, and cached pages of rows."""

import math
from collections.abc import Callable, Hashable
from itertools import accumulate
from queue import SimpleQueue

import numpy as np
from numpy.typing import DTypeLike

from chimod_server.devices.cuda.arrays import DeviceArray
from chimod_server.devices.cuda.driver import Driver
from chimod_server.storage.eviction import Pool, Prefix, Share
from clio_client.errors import ResourceError

Key = tuple[Hashable, ...]  # a dataset, then whatever tells one form of its rows from another

# Freed memory that is kept: a share of the limit, up to so many bytes and blocks.
IDLE_SHARE, MOST_IDLE, MOST_BLOCKS = 1 / 4, 8 << 30, 512


class Arena:
    """Memory is taken from the card as it is needed, so other programs can use the rest.

    Allocating takes longer than a small pass, so some freed blocks are kept for the next job of that shape.
    """

    def __init__(self, driver: Driver, limit: int, finish: Callable[[], None]) -> None:
        """`finish` waits until the card is using no memory."""
        self.driver, self.pool, self._finish = driver, Pool(limit), finish
        self._cached: dict[Key, Pages] = {}
        # Datasets to drop at the next turn. The garbage collector names them, at times when no lock is safe.
        self.unwanted: SimpleQueue[Hashable] = SimpleQueue()
        self._transit: Workspace | None = None
        self.most_idle = min(int(limit * IDLE_SHARE), MOST_IDLE)
        self._sizes: dict[int, int] = {}  # of the blocks in use, by address
        self._idle: dict[int, int] = {}  # the same for freed blocks, oldest first

    def pages(self, key: Key, share: Share, sizes: list[int]) -> Pages:
        if key not in self._cached:
            self._cached[key] = Pages(self, share, sizes)
        return self._cached[key]

    def claim_transit(self, frames: Workspace) -> bool:
        """Only the job whose turn it is needs frames to stream through. True if it has lost its own."""
        before, self._transit = self._transit, frames
        if before is not None and before is not frames:
            before.close()
        return before is not frames

    def drop(self, dataset: Hashable) -> None:
        for key in [key for key in self._cached if key[0] == dataset]:
            self.pool.remove(self._cached.pop(key).prefix)

    def drop_unwanted(self) -> None:
        while not self.unwanted.empty():
            self.drop(self.unwanted.get())

    def evict_all(self) -> None:
        for pages in self._cached.values():
            self.pool.remove(pages.prefix)
        self.trim(0)

    @property
    def idle_bytes(self) -> int:
        return sum(self._idle.values())

    def allocate(self, nbytes: int) -> int:
        """A block that the pool has counted already."""
        address = next((address for address, size in self._idle.items() if size == nbytes), None)
        if address is None:
            self.trim(self.pool.free)
            address = self.driver.allocate(nbytes)
        self._idle.pop(address, None)
        self._sizes[address] = nbytes
        return address

    def trim(self, most: int) -> None:
        """Give idle blocks back to the card, until at most this many bytes of them are left."""
        excess = self.idle_bytes - most
        for address in list(self._idle):
            if excess <= 0:
                break
            excess -= self._idle.pop(address)
            self.driver.free(address)

    def free(self, addresses: list[int]) -> None:
        if addresses:
            self._finish()
        self._idle |= {address: self._sizes.pop(address) for address in addresses}
        self.trim(self.most_idle if len(self._idle) <= MOST_BLOCKS else 0)


class Pages:
    """The cached pages of one dataset: those of a prefix that the pool sets, once they have been read."""

    def __init__(self, arena: Arena, share: Share, sizes: list[int]) -> None:
        self._arena, self._sizes = arena, sizes
        self.prefix = Prefix(share, [0, *accumulate(sizes)], self._shrink)
        self.held: dict[int, int] = {}  # addresses, by page
        self.readers = 0

    def read(self, readers: int) -> None:
        """Count jobs in or out. While there are any, the pages do not give way to another dataset's."""
        self.readers += readers
        self.prefix.busy = self.readers > 0

    def admit(self, page: int) -> int | None:
        """Memory for a page that may be kept. It belongs in `held` once it is filled."""
        if page >= self.prefix.pages:
            return None
        try:
            return self._arena.allocate(self._sizes[page])
        except ResourceError:  # another program has the memory, so the page streams past like the rest
            return None

    def _shrink(self) -> None:
        self._arena.free([self.held.pop(page) for page in list(self.held) if page >= self.prefix.pages])


class Workspace:
    """Arrays that a job works in. They count against its tenant, and go back together."""

    def __init__(self, arena: Arena, share: Share) -> None:
        self.arena, self.share = arena, share
        self._addresses: list[int] = []
        self._nbytes = 0

    def array(self, dtype: DTypeLike, *shape: int) -> DeviceArray:
        """Uninitialised. Cached pages give way to it."""
        pool, nbytes = self.arena.pool, max(1, math.prod(shape)) * np.dtype(dtype).itemsize
        uncharged = pool.limit - sum(share.charged for share in pool.shares.values())
        for left, name in (
            (self.share.limit - self.share.charged, "the tenant's quota"),
            (uncharged, "the limit"),
        ):
            if nbytes > left:
                raise ResourceError(
                    f"out of device memory: the job holds {self._nbytes:,} bytes and needs {nbytes:,} more, "
                    f"but {name} leaves {left:,}"
                )
        pool.charge(self.share, nbytes)
        self._nbytes += nbytes
        try:
            address = self.arena.allocate(nbytes)
        except ResourceError:  # the card has less than the limit promises
            self.arena.evict_all()
            address = self.arena.allocate(nbytes)
        self._addresses.append(address)
        return DeviceArray(address, shape, np.dtype(dtype))

    def close(self) -> None:
        self.arena.free(self._addresses)
        self.arena.pool.charge(self.share, -self._nbytes)
        self._addresses, self._nbytes = [], 0
