"""Memory for consecutive pages, laid out so that any run of their rows is one block with no copy."""

import mmap
from contextlib import suppress

import numpy as np

from chimod_server.storage.layout import Layout
from clio_client.contract.blocks import Array, Block, Csr

ABSENT, LOADING, READY = range(3)

HUGE_BYTES = 4 << 20  # from this size NumPy, too, asks for huge pages


class Frames:
    """Anonymous mappings, one a part: they cost nothing until written, and can be handed back in part."""

    def __init__(self, layout: Layout, sizes: list[int], pages: int) -> None:
        self._layout = layout
        self.first = 0  # the page in the first frame
        self.states = bytearray(pages)
        self.pins: list[int] = []  # for each pin, the number of frames up to its end
        self._maps = [mmap.mmap(-1, max(size, 8), mmap.MAP_PRIVATE) for size in sizes]
        for memory in self._maps:
            if len(memory) >= HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
                with suppress(OSError):  # a kernel built without them
                    memory.madvise(mmap.MADV_HUGEPAGE)
        self._views = [memoryview(memory) for memory in self._maps]
        self._arrays: list[Array] = [
            np.frombuffer(view.toreadonly(), part.dtype)
            for view, part in zip(self._views, layout.form.parts, strict=True)
        ]

    def buffers(self, page: int) -> list[memoryview]:
        return [
            view[offsets[page] - offsets[self.first] : offsets[page + 1] - offsets[self.first]]
            for view, offsets in zip(self._views, self._layout.offsets, strict=True)
        ]

    def block(self, page: int, start: int, stop: int) -> Block:
        """The dataset's rows from `start`, which lies in `page`."""
        layout, form, arrays = self._layout, self._layout.form, self._arrays
        low, high = start - layout.rows[self.first], stop - layout.rows[self.first]
        weights = arrays[-1][low:high] if form.weighted else None
        if not form.sparse:
            return Block(arrays[0][low * form.dims : high * form.dims].reshape(-1, form.dims), weights)
        before = layout.nonzeros[page] if start == layout.rows[page] else int(arrays[2][low - 1])
        indptr = np.zeros(high - low + 1, np.int64)
        np.subtract(arrays[2][low:high], before, out=indptr[1:])
        at = before - layout.nonzeros[self.first]
        span = slice(at, at + int(indptr[-1]))
        return Block(Csr(arrays[0][span], arrays[1][span], indptr, form.dims), weights)

    def trim(self, pages: int) -> None:
        """Give the system back all but the first frames."""
        self.states[pages:] = bytes(len(self.states) - pages)
        for memory, offsets in zip(self._maps, self._layout.offsets, strict=True):
            start = -(-offsets[pages] // mmap.PAGESIZE) * mmap.PAGESIZE
            if start < len(memory):
                memory.madvise(mmap.MADV_DONTNEED, start)
