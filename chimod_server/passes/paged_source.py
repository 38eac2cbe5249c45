"""Rows of a stored dataset, read through its page cache."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from typing import Any

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.passes.source import RowsInfo, Source
from chimod_server.passes.widen import WIDENED_BYTES, widened
from chimod_server.storage.page_cache import Counts, PageCache
from clio_client.contract.blocks import Block
from clio_client.contract.results import Stats
from clio_client.errors import StorageError


class PagedSource(Source):
    """One job's view of an open cache."""

    def __init__(
        self,
        cache: PageCache,
        info: RowsInfo,
        counts: Counts,
        first_row: int = 0,
        cache_key: tuple[str, ...] = (),
    ) -> None:
        """`info` describes the rows from `first_row` on. It may widen their type, and leave out weights."""
        self.info = info
        self.cache_key = cache_key
        self.max_pins = sys.maxsize if cache.layout.pages <= cache.spare else cache.spare
        self._cache, self._first_row = cache, first_row
        self._counts = counts
        self._read_as(info.dtype)

    def _read_as(self, dtype: np.dtype[Any]) -> None:
        info, form = self.info, self._cache.layout.form
        self._dtype, self._most = dtype, sys.maxsize
        self._changed = dtype != form.dtype or (info.weights is None and form.weighted)
        if dtype != form.dtype:
            row_values = info.dims if info.nonzeros is None else 1 + info.nonzeros // info.rows
            self._most = max(1, WIDENED_BYTES // (dtype.itemsize * row_values))

    @property
    def stats(self) -> Stats:
        return Stats(**vars(self._counts))

    @property
    def streams(self) -> bool:
        self._cache.grow(self._counts)
        return self._cache.kept_rows < self._first_row + self.info.rows

    @property
    def is_as_stored(self) -> bool:
        """Whether blocks have the type and the weights of the files."""
        return not self._changed

    def cut(self, start: int, want: int, most: int) -> int:
        if start == 0:  # a pass begins, and memory may have come free since the last
            self._cache.grow(self._counts)
        stop = self._cache.cut(self._first_row + start, min(want, self._most), min(most, self._most))
        return stop - self._first_row

    def pin(self, start: int, stop: int) -> AbstractContextManager[Block]:
        pinned = self._cache.pin(self._first_row + start, self._first_row + stop, self._counts)
        return self._converted(pinned) if self._changed else pinned

    def pin_cached(self, start: int, stop: int) -> AbstractContextManager[Block]:
        """The first of these dense rows, as many as the cache keeps."""
        if (stop := min(stop, self._cache.kept_rows - self._first_row)) > start:
            return self.pin(start, stop)
        return nullcontext(Block(frozen(np.empty((0, self.info.dims), self._dtype))))

    def place_of(self, row: int) -> tuple[int, int]:
        """Where a dense row is stored: a descriptor, which lasts as long as the job, and an offset."""
        return self._cache.reader().values_file, self._cache.layout.form.offsets(self._first_row + row, 0)[0]

    def count_read(self, nbytes: int) -> None:
        """Rows that were read past the cache count as the pages that they would fill."""
        layout = self._cache.layout
        self._counts.faults += round(nbytes * layout.pages / layout.nbytes[-1])

    def damaged(self, row: int) -> StorageError:
        self._counts.get_errors += 1
        page = self._cache.layout.page_of(self._first_row + row)
        return self._cache.reader().damaged(page, "a row no longer matches its checksum")

    def unwidened(self) -> Source:
        source = copy(self)
        source._read_as(self.info.stored_dtype)
        return source

    @contextmanager
    def _converted(self, pinned: AbstractContextManager[Block]) -> Iterator[Block]:
        with pinned as block:
            values = block.values if block.values.dtype == self._dtype else widened(block.values, self._dtype)
            yield Block(values, block.weights if self.info.weights else None)
