"""Reading pages, with their checksums verified."""

from __future__ import annotations

import os
from collections.abc import Sequence
from time import monotonic

import numpy as np
from xxhash import xxh3_64_intdigest

from chimod_server.storage.faults import storing
from chimod_server.storage.layout import TABLE, TABLE_ROW, Form, Layout, Paths
from clio_client.errors import StorageError

READ_AHEAD_BYTES = 8 << 20
DISK_SECONDS = 3e-4  # a read that takes this long probably waited for the disk


def read_layout(paths: Paths, form: Form, checksum: int, what: str) -> Layout:
    with storing(f"read {what}"):
        table = paths(TABLE).read_bytes()
    if xxh3_64_intdigest(table) != checksum:
        raise StorageError(f"the page table of {what} is damaged; register the data again")
    return Layout(form, np.frombuffer(table, TABLE_ROW))


class PageReader:
    """Reads into the caller's memory. A mapped file would kill the process if it were cut short."""

    def __init__(self, paths: Paths, layout: Layout, what: str) -> None:
        self._layout, self._what = layout, what
        self._ahead = max(2, READ_AHEAD_BYTES * layout.pages // layout.nbytes[-1])
        self._cold_until = (
            0.0  # advice costs a tenth of a read from the kernel's cache, so is not always given
        )
        self._files: list[int] = []
        try:
            with storing(f"read {what}"):
                for part in layout.form.parts:
                    self._files.append(os.open(paths(part.name), os.O_RDONLY))
        except BaseException:
            self.close()
            raise

    def read(self, page: int, into: Sequence[memoryview]) -> None:
        """Fill one buffer a part. While the disk is being waited for, ask it for a page further on too."""
        began, later, checksum = monotonic(), page + self._ahead, 0
        advise = began < self._cold_until and later < self._layout.pages and hasattr(os, "posix_fadvise")
        try:
            for number, (file, offsets) in enumerate(zip(self._files, self._layout.offsets, strict=True)):
                if advise:
                    size = offsets[later + 1] - offsets[later]
                    os.posix_fadvise(file, offsets[later], max(size, 1), os.POSIX_FADV_WILLNEED)
                rest, at = into[number], offsets[page]
                while rest and (count := os.preadv(file, [rest], at)):
                    rest, at = rest[count:], at + count
                if rest:
                    raise self._damaged(page, "its file is cut short")
                checksum ^= xxh3_64_intdigest(into[number], number)
        except OSError as error:
            raise self._damaged(page, str(error.strerror)) from error
        if checksum != self._layout.checksums[page]:
            raise self._damaged(page, "its checksum does not match")
        if (now := monotonic()) - began > DISK_SECONDS:
            self._cold_until = now + 20 * (now - began)

    def _damaged(self, page: int, why: str) -> StorageError:
        return StorageError(f"page {page} of {self._what} is damaged ({why}); register the data again")

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())
