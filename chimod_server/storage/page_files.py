"""Writing pages once, and reading them back with their checksums verified."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic
from typing import IO, NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from chimod_server.storage.faults import storing
from chimod_server.storage.layout import TABLE, TABLE_ROW, Form, Layout, Paths
from clio_client.contract.blocks import Array, Block, Csr
from clio_client.errors import StorageError

READ_AHEAD_BYTES = 8 << 20
DISK_SECONDS = 3e-4  # a read that takes this long probably waited for the disk
COLD_READS = 20  # after one that did, read ahead for as long as so many more would take
SPARE_TABLE = "new"  # lists the same rows as larger pages, until it is known which table to keep


class Written(NamedTuple):
    """What the catalog must keep in order to plan for the pages and to read them."""

    pages: int
    page_rows: int  # the most rows in a page
    frame_bytes: int  # room for any one page
    checksum: int  # of the table


class _Size(NamedTuple):
    rows: int
    nonzeros: int | None = None  # a page of sparse rows also ends when it has this many

    @classmethod
    def about(cls, nbytes: int, form: Form) -> _Size:
        rows = max(1, nbytes // sum(form.offsets(1, 0)))
        return cls(rows, max(1, nbytes // sum(form.offsets(0, 1))) if form.sparse else None)


class _Pager:
    """Cuts the rows that pass into pages, and lists them with their checksums."""

    def __init__(self, form: Form, size: _Size, table: IO[bytes]) -> None:
        self._form, self._size, self._table = form, size, table
        self._hashes = [xxh3_64(seed=number) for number in range(len(form.parts))]
        self._table_hash = xxh3_64()
        self._listed = (0, 0)  # rows and non-zeros in the pages that have ended
        self._rows = self._nonzeros = 0  # in the open page
        self._most_rows = self._most_nonzeros = self.pages = 0

    @property
    def frame_bytes(self) -> int:
        return int(sum(self._form.offsets(self._most_rows, self._most_nonzeros)))

    def append(self, parts: list[memoryview], rows: int, indptr: Array | None) -> None:
        row = nonzero = 0
        while row < rows:
            stop = min(rows, row + self._size.rows - self._rows)
            if indptr is not None and self._size.nonzeros:
                stop = min(stop, int(indptr.searchsorted(nonzero + self._size.nonzeros - self._nonzeros)))
            last = 0 if indptr is None else int(indptr[stop])
            spans = self._form.offsets(row, nonzero), self._form.offsets(stop, last)
            for running, part, low, high in zip(self._hashes, parts, *spans, strict=True):
                running.update(part[low:high])
            self._rows, self._nonzeros = self._rows + stop - row, self._nonzeros + last - nonzero
            self._most_rows = max(self._most_rows, self._rows)
            self._most_nonzeros = max(self._most_nonzeros, self._nonzeros)
            if self._rows == self._size.rows or self._nonzeros >= (self._size.nonzeros or np.inf):
                self._end_page()
            row, nonzero = stop, last

    def _end_page(self) -> None:
        checksum = 0
        for running in self._hashes:
            checksum ^= running.intdigest()
            running.reset()
        self._listed = self._listed[0] + self._rows, self._listed[1] + self._nonzeros
        self._rows = self._nonzeros = 0
        row = np.array([*self._listed, checksum], TABLE_ROW.base).tobytes()
        self._table_hash.update(row)
        self._table.write(row)
        self.pages += 1

    def finish(self) -> Written:
        if self._rows:
            self._end_page()
        return Written(self.pages, self._most_rows, self.frame_bytes, self._table_hash.intdigest())


class PageWriter:
    """Rows go straight to the files, so memory does not depend on the size of a page or a dataset.

    Large pages stream faster, but a dataset needs enough of them to share among the cores, and its length
    is not known until its end. Since only the table says where pages begin, it is written both ways.
    """

    def __init__(self, paths: Paths, form: Form, page_rows: int | None, *page_bytes: int) -> None:
        """Without `page_rows`, a page holds about `page_bytes`: one size, or a small and a large one."""
        sizes = [_Size(page_rows)] if page_rows else [_Size.about(nbytes, form) for nbytes in page_bytes]
        small, large = sizes[0], sizes[-1]
        self.form = form
        self._paths, self._page_rows = paths, small.rows
        self._nonzeros = 0
        self._files: dict[str, IO[bytes]] = {}
        self._small = _Pager(form, small, self._file(TABLE))
        self._large = None if large == small else _Pager(form, large, self._file(SPARE_TABLE))

    @property
    def frame_bytes(self) -> int:
        return self._small.frame_bytes

    def table_bytes(self, rows: int) -> int:
        """About how much so many rows add to the table."""
        return rows * TABLE_ROW.itemsize // self._page_rows

    def append(self, block: Block) -> None:
        values, indptr = block.values, None
        if isinstance(values, Csr):
            arrays, indptr = [values.data, values.indices, values.indptr[1:] + self._nonzeros], values.indptr
            self._nonzeros += len(values.data)
        else:
            arrays = [values]
        if block.weights is not None:
            arrays.append(block.weights)
        parts = []
        for part, array in zip(self.form.parts, arrays, strict=True):
            parts.append(np.ascontiguousarray(array, part.dtype).reshape(-1).view(np.uint8).data)
            self._file(part.name).write(parts[-1])
        for pager in filter(None, (self._small, self._large)):
            pager.append(parts, len(block), indptr)

    def _file(self, name: str) -> IO[bytes]:
        if name not in self._files:
            self._files[name] = self._paths(name).open("xb")  # buffered, so a short write is an error
        return self._files[name]

    def finish(self, enough_pages: int = 1) -> Written:
        """The large pages are kept if there are enough of them."""
        small, large = self._small.finish(), self._large and self._large.finish()
        for file in self._files.values():
            file.close()
        if large and large.pages >= enough_pages:
            self._paths(SPARE_TABLE).replace(self._paths(TABLE))
            return large
        self._paths(SPARE_TABLE).unlink(missing_ok=True)
        return small

    @contextmanager
    def taken_back(self, nbytes: int) -> Iterator[Iterator[Block]]:
        """The dense rows written so far, in blocks of about this size. A new writer may take their paths."""
        with ExitStack() as stack:
            for file in self._files.values():
                file.close()
            files = [stack.enter_context(self._paths(part.name).open("rb")) for part in self.form.parts]
            for name in self._files:
                self._paths(name).unlink()
            yield _blocks_in(files, self.form, _Size.about(nbytes, self.form).rows)

    def abandon(self) -> None:
        for file in self._files.values():
            with suppress(OSError):  # flushing fails again on a full disk
                file.close()
        self._paths(SPARE_TABLE).unlink(missing_ok=True)


def _blocks_in(files: Sequence[IO[bytes]], form: Form, rows: int) -> Iterator[Block]:
    sizes = form.offsets(rows, 0)
    while raw := files[0].read(sizes[0]):
        weights = np.frombuffer(files[1].read(sizes[1])) if form.weighted else None
        yield Block(np.frombuffer(raw, form.dtype).reshape(-1, form.dims), weights)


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
        # Advice costs a tenth of a read from the kernel's cache, so it is given only while reads are slow.
        self._cold_until = 0.0
        self._files: list[int] = []
        try:
            with storing(f"read {what}"):
                for part in layout.form.parts:
                    self._files.append(os.open(paths(part.name), os.O_RDONLY))
        except BaseException:
            self.close()
            raise

    @property
    def values_file(self) -> int:
        return self._files[0]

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
                    raise self.damaged(page, "its file is cut short")
                checksum ^= xxh3_64_intdigest(into[number], number)
        except OSError as error:
            raise self.damaged(page, str(error.strerror)) from error
        if checksum != self._layout.checksums[page]:
            raise self.damaged(page, "its checksum does not match")
        if (now := monotonic()) - began > DISK_SECONDS:
            self._cold_until = now + COLD_READS * (now - began)

    def damaged(self, page: int, why: str) -> StorageError:
        return StorageError(f"page {page} of {self._what} is damaged ({why}); register the data again")

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())
