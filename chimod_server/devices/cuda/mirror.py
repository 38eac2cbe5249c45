"""Results that the host reads after every pass."""

import math
from collections.abc import Mapping
from itertools import accumulate

import numpy as np
from numpy.typing import DTypeLike

from chimod_server.devices.cuda.arena import Workspace
from chimod_server.devices.cuda.arrays import DeviceArray, pinned_bytes
from chimod_server.devices.cuda.transfers import Stream
from clio_client.contract.blocks import Array


class Mirror:
    """Arrays side by side on the card and again in pinned memory, so that one copy fetches them all."""

    def __init__(self, space: Workspace, parts: Mapping[str, tuple[DTypeLike, tuple[int, ...]]]) -> None:
        sizes = [math.prod(shape) * np.dtype(dtype).itemsize for dtype, shape in parts.values()]
        starts = [0, *accumulate(-(-size // 16) * 16 for size in sizes)]
        self._starts = dict(zip([*parts, None], starts, strict=True))
        self._whole = space.array(np.uint8, starts[-1])
        self._pinned = pinned_bytes(space.arena.driver, starts[-1])
        self.device: dict[str, DeviceArray] = {}
        self.host: dict[str, Array] = {}
        for (name, (dtype, shape)), start, size in zip(parts.items(), starts, sizes, strict=False):
            self.device[name] = DeviceArray(self._whole.address + start, shape, np.dtype(dtype))
            self.host[name] = self._pinned[start : start + size].view(dtype).reshape(shape)

    def clear(self, stream: Stream, before: str | None = None) -> None:
        """Zero the arrays on the card: all, or those before this one."""
        stream.fill(self._whole[: self._starts[before]])

    def fetch(self, stream: Stream) -> None:
        """`host` is up to date once the stream has finished."""
        stream.mirror(self._whole, self._pinned)
