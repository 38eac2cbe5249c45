"""Allocating what the kernels keep for each row and for each thread."""

import mmap
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import numpy as np

from chimod_server.devices.cpu.memory import aligned
from chimod_server.modules.ml_kmeans.kernels.dense.picks import TOGETHER
from chimod_server.modules.ml_kmeans.kernels.dense.records import (
    BATCH,
    PANEL,
    SCRATCH,
    STRIP,
    Bounds,
    Magic,
    Sums,
    Tile,
)
from chimod_server.numerics.row_sums import PADDING
from chimod_server.numerics.superaccumulator import ACCUMULATOR_DIGITS
from chimod_server.passes.parallel import parallel_ranges
from chimod_server.passes.resources import Budget
from chimod_server.passes.row_state import RowState
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import Source
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array

GAP_BYTES = 4096
FEW_GROUPS = 64
NEW_BYTE_SECONDS = 5e-10  # for memory that has never been written


class RowBounds:
    """The `Bounds` of all a shard's rows. Each field is in memory or in a file, as the budget allows."""

    def __init__(self, budget: Budget, rows: int, groups: int, scratch_rows: int) -> None:
        """With `scratch_rows`, only the slots outlast a tile, and the other bounds have that many rows."""
        self._groups, self._states = groups, [RowState(budget, (rows,), np.int32, zeroed=False)]
        self._scratch = aligned((1 + groups, scratch_rows), np.float32) if scratch_rows else None
        self.whole: Bounds | None = None
        if self._scratch is not None:
            if self._states[0].array is not None:
                self.whole = Bounds(self._states[0].array, self._scratch[0], self._scratch[1:])
        else:
            rows = -(-rows // PANEL) * PANEL | PANEL  # each group starts on a cache line, in a set of its own
            for shape in (rows,), (rows, groups):
                self._states.append(RowState(budget, shape, np.float32, zeroed=False))
            slot, upper, lower = (state.array for state in self._states)
            if slot is not None and upper is not None and lower is not None:
                self.whole = Bounds(slot, upper, lower.reshape(groups, rows))

    def touched(self, shard: Shard) -> Steps[None]:
        """A block writes to each group's bounds, so the first would wait for a new huge page for each."""
        if self.whole is not None and len(lower := self.whole.lower) > FEW_GROUPS:

            def touch(start: int, stop: int) -> None:
                lower[start:stop, :: mmap.PAGESIZE // lower.itemsize] = 0

            yield from parallel_ranges(shard, touch, len(lower), lower[0].nbytes * NEW_BYTE_SECONDS)

    def open(self, start: int, stop: int) -> AbstractContextManager[tuple[Bounds, int, int]]:
        """Bounds that cover these rows, and where the rows start in the slots and in the rest."""
        if self.whole is None:
            return self._windows(start, stop)
        return nullcontext((self.whole, start, start if self._scratch is None else SCRATCH))

    def slots(self, start: int, stop: int) -> AbstractContextManager[Array]:
        return self._states[0].window(start, stop, write=False)

    @contextmanager
    def _windows(self, start: int, stop: int) -> Iterator[tuple[Bounds, int, int]]:
        with ExitStack() as stack:
            slot, *kept = (stack.enter_context(state.window(start, stop)) for state in self._states)
            if self._scratch is not None:
                yield Bounds(slot, self._scratch[0], self._scratch[1:]), 0, SCRATCH
                return
            upper, lower = kept
            by_group = np.ascontiguousarray(lower.T)  # no copy for one group, the plan when memory is short
            yield Bounds(slot, upper, by_group), 0, 0
            if self._groups > 1:
                lower[:] = by_group.T

    def close(self) -> None:
        self.whole = None
        for state in self._states:
            state.close()


def _gap(threads: int, item_bytes: int) -> int:
    """Items to leave unused after a thread's part, or its core would prefetch what the next one writes."""
    return (threads > 1) * -(-GAP_BYTES // max(item_bytes, 1))


def scratch_rows(threads: int, tile_rows: int) -> int:
    """For an array that has a tile for each thread."""
    return threads * (tile_rows + _gap(threads, 4))


def new_shares(threads: int, k: int, dims: int, magic: Magic) -> Sums:
    shape, gap = (len(magic.sums), -(-dims // PADDING) * PADDING), _gap(threads, 8)
    return Sums(
        counts=np.zeros((threads, k + gap), np.int64),
        sums=aligned((threads, k + _gap(threads, 8 * shape[0] * shape[1]), *shape), np.int64),
        mass=np.zeros((threads, k + gap // PADDING, len(magic.mass), PADDING), np.int64),
        changed=np.zeros((threads, k + 8 * gap), np.bool_),
        work=np.zeros((threads, 24 + gap), np.int64),
        accumulator=np.zeros((threads, ACCUMULATOR_DIGITS + gap), np.int64),
    )


def new_tiles(threads: int, groups: int, rows: int, source: Source) -> Tile:
    info = source.info
    gap, strips = _gap(threads, 4), rows // STRIP + TOGETHER
    scores = aligned((2, threads, groups + _gap(threads, 4 * rows), rows + BATCH), np.int32)
    by_row = aligned((7, threads, rows + gap), np.int32)
    home, winner, cutoff = by_row[:3]
    upper, squared_error, linear_error, stretch = by_row[3:].view(np.float32)
    return Tile(
        marks=np.zeros((threads, groups + gap // strips, strips), np.int32),
        firsts=scores[0],
        seconds=scores[1],
        marked=np.zeros((threads, strips + gap), np.int32),
        chosen=np.zeros((threads, rows + 2 * BATCH + gap), np.int32),
        home=home,
        winner=winner,
        cutoff=cutoff,
        upper=upper,
        squared_error=squared_error,
        linear_error=linear_error,
        stretch=stretch,
        rows=np.empty(
            (threads, 0 if info.stored_as is None and not source.streams else rows, info.dims), info.dtype
        ),
    )
