"""Rows as a metric wants to see them: at unit length, or without the columns that are zero throughout."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from chimod_server.numerics.csr_view import row_size
from chimod_server.numerics.normalize import normalize
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.fetch import fetched
from chimod_server.passes.resources import Resources
from chimod_server.passes.rows import Rows
from chimod_server.passes.shard import Shard, Task, commutes
from chimod_server.passes.source import Magnitudes, RowsInfo, Source
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block, Csr

VIEW = "view"  # the key that a shard keeps its changed rows under
ROW_SECONDS, BYTE_SECONDS = 5e-9, 2e-10  # to change a row
CHANGED_BYTES = 4 << 20  # the most that one block holds when rows are changed as they are read


@dataclass(frozen=True)
class Change:
    unit: bool = False
    columns: Array | None = None  # of sparse rows, ascending: those that remain, renumbered from 0

    def describe(self, info: RowsInfo) -> RowsInfo:
        if self.unit:
            # A bound, not a measurement, so that every shard arrives at the same limbs without a pass.
            least = info.values.smallest / (2 * info.values.largest * math.sqrt(info.dims))
            info = replace(
                info, values=Magnitudes(1.5, max(least, float(np.finfo(info.dtype).smallest_subnormal)))
            )
        return info if self.columns is None else replace(info, dims=len(self.columns))


@dataclass(frozen=True)
class View:
    """`Rows` whose tasks run on changed rows. If `repeated`, each shard keeps a copy where there is room."""

    inner: Rows
    change: Change
    repeated: bool

    @cached_property
    def info(self) -> RowsInfo:
        return self.change.describe(self.inner.info)

    @property
    def resources(self) -> Resources:
        return self.inner.resources

    def run[R](self, task: Task[R]) -> Steps[R]:
        return self.inner.run(_Through(task, self.change, self.repeated))

    def fetch(self, positions: Array) -> Steps[Array]:
        return fetched(self, positions)


def rows_in_memory(rows: Rows) -> Steps[Array | None]:
    """All the dense rows as one array that stays valid, if this machine holds them so anyway."""
    if isinstance(rows, View) and isinstance(outer := rows.inner, Shard) and rows.repeated:
        copy = yield from outer.keep(VIEW, lambda: ChangedRows(outer, rows.change)).copied()
        return None if copy is None else copy.array
    if isinstance(rows, Shard) and isinstance(rows.source, ArraySource) and rows.at_hand:
        with rows.source.pin(0, rows.info.rows) as block:
            return block.array
    return None


@dataclass(frozen=True)
class _Through[R]:
    task: Task[R]
    change: Change
    repeated: bool

    @property
    def commutes(self) -> bool:
        return commutes(self.task)

    def run(self, shard: Shard) -> Steps[R]:
        changed = shard.keep(VIEW, lambda: ChangedRows(shard, self.change))
        if self.repeated:
            yield from changed.copied()
        return (yield from self.task.run(changed.shard))

    def merge(self, first: R, second: R) -> R:
        return self.task.merge(first, second)


class ChangedRows(Source):
    """The `Source` of one shard's changed rows, and the `shard` over it."""

    def __init__(self, outer: Shard, change: Change) -> None:
        self._outer, self._change = outer, change
        whole = change.describe(outer.whole)
        self.info = replace(outer.info, dims=whole.dims, values=whole.values, stored_as=None)
        self.max_pins = outer.source.max_pins
        if key := outer.source.cache_key:
            self.cache_key = (*key, "unit")  # devices cache only dense rows, which have no other change
        self._row_bytes = row_size(self.info) * (
            self.info.dtype.itemsize + 4 * (self.info.nonzeros is not None)
        )
        self._copy: Block | None = None
        self._taken, self._tried = 0, False
        self._renumbered: Array | None = None
        if change.columns is not None:
            self._renumbered = np.zeros(max(outer.whole.dims, change.columns[-1] + 1), np.int32)
            self._renumbered[change.columns] = np.arange(len(change.columns))
        source: Source = self
        if change.unit and (on_card := outer.source.at_unit_length()):
            source, on_card.info, self._tried = on_card, self.info, True  # so the host makes no copy
        self.shard = Shard(source, outer.resources, outer.first_row, None if outer.alone else whole)

    def cut(self, start: int, want: int, most: int) -> int:
        if self._copy is not None:
            return start + want
        fits = max(1, int(CHANGED_BYTES / (self._row_bytes + 8)))
        return self._outer.source.cut(start, min(want, fits), min(most, fits))

    @contextmanager
    def pin(self, start: int, stop: int) -> Iterator[Block]:
        if self._copy is not None:
            yield self._copy[start:stop]
            return
        with self._outer.source.pin(start, stop) as block:
            out = self._room(len(block), len(block.values.data) if isinstance(block.values, Csr) else None)
            self._write(block.values, out, 0)
            yield Block(out, block.weights)

    def copied(self) -> Steps[Block | None]:
        """All the changed rows, if they fit in half of the spare memory. The rest is for the bounds."""
        info, budget = self.info, self._outer.resources.budget
        if not self._tried:
            nbytes = int(info.rows * (self._row_bytes + 16))
            wanted = self._outer.info.stored_as is None  # narrow rows were chosen to save memory
            if wanted and not self._taken and 2 * nbytes <= budget.spare and budget.take(nbytes):
                self._taken = nbytes
            if self._taken:
                self._copy = yield from self._fill()
                self.max_pins = sys.maxsize
            self._tried = True
        return self._copy

    def in_one_piece(self) -> Steps[Block | None]:
        """Unchanged rows that stay valid: a source's own array if it has one, else a copy if that fits."""
        source, rows = self._outer.source, self.info.rows
        if isinstance(source, ArraySource) and source.cut(0, rows, rows) == rows:
            with source.pin(0, rows) as block:
                return block
        return (yield from (source if isinstance(source, ChangedRows) else self).copied())

    def close(self) -> None:
        self.shard.close()
        self._outer.resources.budget.give(self._taken)
        self._copy, self._taken = None, 0

    def _fill(self) -> Steps[Block]:
        info = self.info
        out = self._room(info.rows, info.nonzeros)
        weights = None if info.weights is None else np.empty(info.rows)

        def visit(block: Block, start: int, _: int) -> None:
            self._write(block.values, out, start)
            if weights is not None:
                weights[start : start + len(block)] = block.weights

        # Where a sparse block goes depends on those before it, so one thread takes them in order.
        yield from self._outer.scan(
            visit, ROW_SECONDS + self._row_bytes * BYTE_SECONDS, 1 if isinstance(out, Csr) else None
        )
        return Block(out, weights)

    def _room(self, rows: int, nonzeros: int | None) -> Array | Csr:
        dims, dtype = self.info.dims, self.info.dtype
        if nonzeros is None:
            return np.empty((rows, dims), dtype)
        return Csr(
            np.empty(nonzeros, dtype), np.empty(nonzeros, np.int32), np.zeros(rows + 1, np.int64), dims
        )

    def _write(self, values: Array | Csr, out: Array | Csr, start: int) -> None:
        stop = start + len(values)
        if isinstance(values, Csr) and isinstance(out, Csr):
            out.indptr[start : stop + 1] = values.indptr + out.indptr[start]
            span = slice(out.indptr[start], out.indptr[stop])
            if self._renumbered is None:
                out.indices[span] = values.indices
            else:
                self._renumbered.take(values.indices, out=out.indices[span], mode="clip")
            source, target = values.data, out.data[span]
        else:
            source, target = Block(values).array.reshape(-1), Block(out).array[start:stop].reshape(-1)
        if self._change.unit:
            normalize(values, target)
        else:
            target[:] = source
