"""Rows that a kernel loads itself, and only those that it is about to read.

Narrow rows are widened then. Rows of pages that stream are read from their file, so a pass that skips most
rows by bounds reads few, and the whole dataset is one block for a team.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.devices.cpu.machine import usable_memory
from chimod_server.devices.cpu.references import by_reference
from chimod_server.devices.cpu.vector import Buffer, Code, Value, vector_code
from chimod_server.passes.resources import Budget
from chimod_server.passes.row_reads import CHECKSUM, NO_FAULT, read_rows, write_checksums
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import RowsInfo, Source
from chimod_server.passes.widen import bytes_of, type_number, widen_rows
from clio_client.contract.blocks import Array, Block, is_narrow
lazy from chimod_server.passes.paged_source import PagedSource

# A file that the system cannot cache is read in whole pages: a disk is much slower at scattered reads.
LARGEST_FILE = usable_memory() // 2
NOTED_SHARE = 8  # checksums and weights may take one part in this many of a job's spare memory


@by_reference
class Deferred(NamedTuple):
    """A block whose rows are not all floats in memory."""

    rows: Array = np.array(0)  # (): in the whole block; 0 if none is deferred
    raw: Array = frozen(np.empty((0, 0), np.uint8))  # (rows, bytes), if they are narrow
    number: Array = np.array(0)  # (): their `type_number`
    file: Array = np.array(-1)  # (): a descriptor, if they are to be read
    offset: Array = np.array(0)  # (): of the block's first row in it
    checksums: Array = np.empty(0, CHECKSUM)  # (rows,)
    fault: Array = np.full(1, NO_FAULT)  # a row that did not match its checksum
    bytes_read: Array = np.zeros(1, np.int64)


NOT_DEFERRED = Deferred()


@vector_code(separate=True)
def load_rows(code: Code, deferred: Any, first: Value, out: Buffer, picks: Buffer, count: Value) -> None:
    """`out` is for the block's rows from `first` on. Fill in `count` picked ones; the others may be spoilt.

    Picks ascend, and must be readable for `widen.AHEAD` items further. A `count` of all the rows needs none.
    """
    with code.when(~count.equals(0)), code.either(deferred.file < 0) as (narrow, stored):
        with narrow:
            raw = deferred.raw.after(first)
            raw.shape = [out.shape[0], *raw.shape[1:]]
            widen_rows.emit(code, deferred.number, raw, out, picks, count)
        with stored:
            read_rows(code, deferred, first, out, picks, count)


@dataclass(frozen=True, slots=True)
class _PartlyStored(Block):
    """Its `values` are only the first rows, which are in the cache."""

    deferred: Deferred = NOT_DEFERRED

    def __len__(self) -> int:
        return int(self.deferred.rows)


def kernel_rows(block: Block) -> tuple[Array, Deferred]:
    """From a block of a `deferring` shard: its first rows, as floats that are ready, and all the others."""
    rows = block.array
    if isinstance(block, _PartlyStored):
        return rows, block.deferred
    if not is_narrow(rows.dtype):
        return frozen(rows), NOT_DEFERRED
    none = frozen(np.empty((0, rows.shape[1]), np.float32))
    return none, Deferred(np.array(len(rows)), bytes_of(rows), np.array(type_number(rows.dtype)))


def deferring(shard: Shard, repeated: bool) -> Shard:
    """The same dense rows, for a kernel that calls `load_rows`. `repeated`: many passes will follow."""
    source, budget = shard.source, shard.resources.budget
    if shard.info.stored_as is not None and shard.info.dtype == np.float32:
        source = source.unwidened()
    elif (
        repeated
        and source.streams
        and isinstance(paged := source, PagedSource)
        and _suits_row_reads(paged, budget)
    ):
        source = shard.keep(_RowSource, lambda: _RowSource(paged, budget))
    return shard if source is shard.source else Shard(source, shard.resources, shard.first_row, shard.whole)


def _noted_bytes(info: RowsInfo) -> int:
    return info.rows * (CHECKSUM.itemsize + (8 if info.weights else 0))


def _suits_row_reads(source: PagedSource, budget: Budget) -> bool:
    info = source.info
    return (
        source.is_as_stored
        and info.rows * info.dims * info.dtype.itemsize <= LARGEST_FILE
        and _noted_bytes(info) * NOTED_SHARE <= budget.spare
    )


class _RowSource(Source):
    """Hands out whole pages, which the cache verifies, until it has noted every row's checksum and weight."""

    def __init__(self, pages: PagedSource, budget: Budget) -> None:
        self.info, self.max_pins = pages.info, pages.max_pins
        self._pages, self._budget, self._noted = pages, budget, False
        self._granted = budget.take(_noted_bytes(self.info))  # another job may just have taken the room
        self._checksums = np.zeros(self.info.rows * self._granted, CHECKSUM)
        self._weights = np.empty(len(self._checksums)) if self.info.weights else None

    @property
    def streams(self) -> bool:
        return True

    def cut(self, start: int, want: int, most: int) -> int:
        stop = self._pages.cut(start, want, most)  # which also lets the cache grow
        if start == 0 and not self._noted:
            self._noted = self._granted and bool(self._checksums.all())
        return start + want if self._noted else stop

    def pin(self, start: int, stop: int) -> AbstractContextManager[Block]:
        if self._noted:
            return self._deferred(start, stop)
        return self._noting(start, stop) if self._granted else self._pages.pin(start, stop)

    @contextmanager
    def _noting(self, start: int, stop: int) -> Iterator[Block]:
        with self._pages.pin(start, stop) as block:
            if self._weights is not None:
                self._weights[start:stop] = block.weights
            write_checksums(block.array, self._checksums[start:stop])
            yield block

    @contextmanager
    def _deferred(self, start: int, stop: int) -> Iterator[Block]:
        file, offset = self._pages.place_of(start)
        deferred = Deferred(
            rows=np.array(stop - start),
            file=np.array(file),
            offset=np.array(offset),
            checksums=self._checksums[start:stop],
            fault=np.full(1, NO_FAULT),
            bytes_read=np.zeros(1, np.int64),
        )
        with self._pages.pin_cached(start, stop) as cached:
            weights = None if self._weights is None else self._weights[start:stop]
            yield _PartlyStored(cached.values, weights, deferred=deferred)
        self._pages.count_read(int(deferred.bytes_read[0]))
        if deferred.fault[0] != NO_FAULT:
            raise self._pages.damaged(start + int(deferred.fault[0]))

    def close(self) -> None:
        self._budget.give(_noted_bytes(self.info) * self._granted)
