"""Writing pages once, and reading them back with their checksums verified."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import IO, NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from chimod_server.storage.faults import storing
from chimod_server.storage.layout import TABLE, TABLE_ROW, Form, Layout
from clio_client.contract.blocks import Block, Csr
from clio_client.errors import StorageError

Paths = Callable[[str], Path]  # from the name of a part to its file

READ_AHEAD_BYTES = 8 << 20
DISK_SECONDS = 3e-4  # a read that takes this long probably waited for the disk


class Written(NamedTuple):
    """What the catalog must keep in order to plan for the pages and to read them."""

    pages: int
    page_rows: int  # the most rows in a page
    frame_bytes: int  # room for any one page
    checksum: int  # of the table


class PageWriter:
    """Rows go straight to the files, so memory does not depend on the size of a page or a dataset."""

    def __init__(self, paths: Paths, form: Form, page_rows: int | None, page_bytes: int) -> None:
        """Without `page_rows`, a page holds about `page_bytes`."""
        self.form = form
        self._most_rows = page_rows or max(1, page_bytes // sum(form.offsets(1, 0)))
        self._enough_nonzeros = (
            None if page_rows or not form.sparse else page_bytes // sum(form.offsets(0, 1))
        )
        self._files: dict[str, IO[bytes]] = {}
        self._paths = paths
        self._hashes = [xxh3_64(seed=number) for number in range(len(form.parts))]
        self._table_hash = xxh3_64()
        self._rows = self._nonzeros = 0
        self._page_start = (0, 0)  # rows and non-zeros before the open page
        self._pages = self._largest_rows = self._largest_nonzeros = 0

    @property
    def frame_bytes(self) -> int:
        return int(sum(self.form.offsets(self._largest_rows, self._largest_nonzeros)))

    def table_bytes(self, rows: int) -> int:
        """About how much so many rows add to the table."""
        return rows * TABLE_ROW.itemsize // self._most_rows

    def append(self, block: Block) -> None:
        while len(block):
            rows, nonzeros = self._open_page()
            take = min(len(block), self._most_rows - rows)
            if isinstance(block.values, Csr):
                take = self._sparse_rows(block.values, take, nonzeros)
            self._write(block[:take])
            block = block[take:]
            rows, nonzeros = self._open_page()
            self._largest_rows = max(self._largest_rows, rows)
            self._largest_nonzeros = max(self._largest_nonzeros, nonzeros)
            if rows == self._most_rows or (self._enough_nonzeros and nonzeros >= self._enough_nonzeros):
                self._end_page()

    def _open_page(self) -> tuple[int, int]:
        return self._rows - self._page_start[0], self._nonzeros - self._page_start[1]

    def _sparse_rows(self, values: Csr, most: int, nonzeros: int) -> int:
        if not self._enough_nonzeros:
            return most
        return min(most, int(np.searchsorted(values.indptr, self._enough_nonzeros - nonzeros)))

    def _write(self, block: Block) -> None:
        values = block.values
        if isinstance(values, Csr):
            arrays = [values.data, values.indices, values.indptr[1:] + self._nonzeros]
            self._nonzeros += len(values.data)
        else:
            arrays = [values]
        if block.weights is not None:
            arrays.append(block.weights)
        for part, array, running in zip(self.form.parts, arrays, self._hashes, strict=True):
            raw = np.ascontiguousarray(array, part.dtype).reshape(-1).view(np.uint8).data
            running.update(raw)
            self._file(part.name).write(raw)
        self._rows += len(block)

    def _end_page(self) -> None:
        checksum = 0
        for running in self._hashes:
            checksum ^= running.intdigest()
            running.reset()
        self._page_start = self._rows, self._nonzeros
        row = np.array([*self._page_start, checksum], TABLE_ROW.base).tobytes()
        self._table_hash.update(row)
        self._file(TABLE).write(row)
        self._pages += 1

    def _file(self, name: str) -> IO[bytes]:
        if name not in self._files:
            self._files[name] = self._paths(name).open("xb")  # buffered, so a short write is an error
        return self._files[name]

    def finish(self) -> Written:
        if self._rows > self._page_start[0]:
            self._end_page()
        for file in self._files.values():
            file.close()
        return Written(self._pages, self._largest_rows, self.frame_bytes, self._table_hash.intdigest())

    def abandon(self) -> None:
        for file in self._files.values():
            with suppress(OSError):  # flushing fails again on a full disk
                file.close()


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
