"""A shard's rows on a worker: the blocks as they came or, if those do not fit, pages behind a cache."""

import sys
from bisect import bisect_right
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

from chimod_server.distributed.host import HostBudget
from chimod_server.passes.paged_source import PagedSource
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import RowsInfo, Source
from chimod_server.passes.widen import WIDENED_BYTES, widened
from chimod_server.storage.faults import storing
from chimod_server.storage.layout import Form
from chimod_server.storage.page_cache import TABLE_BYTES, Counts, PageCache
from chimod_server.storage.page_files import PageWriter, read_layout
from clio_client.contract.blocks import Block, Csr

PAGE_BYTES = 1 << 20
WHAT = "a worker's shard"


class StoredShard:
    def __init__(self, rows: range, whole: RowsInfo, budget: HostBudget) -> None:
        self._rows, self._whole, self._budget = rows, whole, budget
        self._count = self._nonzeros = 0
        self._blocks: list[Block] = []
        self._writer: PageWriter | None = None
        self._closers = ExitStack()
        self._require(budget.limits.need)

    def append(self, first_row: int, block: Block) -> None:
        """Blocks come in order. Rows that came before are passed over, so a delivery can be repeated."""
        seen = self._rows.start + self._count - first_row
        assert seen >= 0
        if seen >= len(block):
            return
        block, budget = block[seen:], self._budget
        # Bounds save more time than rows in memory do, so the rows leave some room for them.
        if (
            self._writer is None
            and block.nbytes + budget.limit // 8 <= budget.spare
            and budget.take(block.nbytes)
        ):
            self._blocks.append(block)
        else:
            self._page(block)
        self._count += len(block)
        self._nonzeros += len(block.values.data) if isinstance(block.values, Csr) else 0

    @cached_property
    def shard(self) -> Shard:
        """Once all its rows have come."""
        assert self._count == len(self._rows)
        info = replace(self._whole, rows=self._count, nonzeros=self._whole.nonzeros and self._nonzeros)
        narrow = info.stored_as is not None
        source = self._paged(self._writer, info) if self._writer else _Blocks(self._blocks, info, narrow)
        shard = Shard(source, self._budget.resources, self._rows.start, self._whole)
        return self._closers.enter_context(closing(shard))

    def close(self) -> None:
        self._closers.close()
        self._free_blocks()

    def _require(self, nbytes: int) -> None:
        self._budget.require(nbytes)
        self._closers.callback(self._budget.give, nbytes)

    def _free_blocks(self) -> None:
        self._budget.give(sum(block.nbytes for block in self._blocks))
        self._blocks.clear()

    def _page(self, block: Block) -> None:
        with storing(f"store {WHAT}"):
            if self._writer is None:
                folder = TemporaryDirectory(dir=self._budget.host.folder, ignore_cleanup_errors=True)
                self._paths = Path(self._closers.enter_context(folder)).joinpath
                page_bytes = min(PAGE_BYTES, self._budget.limit // 256)
                self._writer = PageWriter(self._paths, Form.of(block), None, page_bytes)
                self._closers.callback(self._writer.abandon)
            for each in (*self._blocks, block):
                self._budget.count_disk(self._writer, each.nbytes)
                self._writer.append(each)
        self._free_blocks()

    def _paged(self, writer: PageWriter, info: RowsInfo) -> Source:
        with storing(f"store {WHAT}"):
            written = writer.finish()
        budget, frames = self._budget, self._budget.resources.threads
        self._require(frames * written.frame_bytes + written.pages * TABLE_BYTES)
        layout = read_layout(self._paths, writer.form, written.checksum, WHAT)
        cache = PageCache(self._paths, layout, WHAT, budget.host.pool, budget.share, layout.pages, frames)
        cache.open()
        self._closers.callback(cache.clear)
        self._closers.callback(cache.close)
        return PagedSource(cache, info, Counts())


class _Blocks(Source):
    """Consecutive blocks in memory."""

    max_pins = sys.maxsize

    def __init__(self, blocks: list[Block], info: RowsInfo, widening: bool) -> None:
        self.info, self._blocks, self._widening = info, blocks, widening
        self._starts = [0, *accumulate(map(len, blocks))]

    def cut(self, start: int, want: int, most: int) -> int:
        if self._widening:
            want = min(want, max(1, WIDENED_BYTES // (self.info.dims * self.info.dtype.itemsize)))
        return min(start + want, self._starts[bisect_right(self._starts, start)])

    def pin(self, start: int, stop: int) -> AbstractContextManager[Block]:
        at = bisect_right(self._starts, start) - 1
        block = self._blocks[at][start - self._starts[at] : stop - self._starts[at]]
        if self._widening:
            block = replace(block, values=widened(block.values, self.info.dtype))
        return nullcontext(block)

    def unwidened(self) -> Source:
        return _Blocks(self._blocks, self.info, widening=False)
