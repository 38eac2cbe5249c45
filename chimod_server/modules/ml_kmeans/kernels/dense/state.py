"""Allocating what the kernels keep for each row and for each thread."""

import mmap
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import numpy as np

from chimod_server.devices.cpu.lanes import REGISTER_LANES
from chimod_server.devices.cpu.memory import aligned
from chimod_server.modules.ml_kmeans.kernels.dense.picks import TOGETHER
from chimod_server.modules.ml_kmeans.kernels.dense.records import (
    BATCH,
    PANEL,
    SCRATCH,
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
DOUBTS_A_ROW = 12  # that there is room for; one group can add two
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
    info, gap = source.info, _gap(threads, 4)
    listed, strips = rows + 2 * BATCH + gap, rows // REGISTER_LANES + TOGETHER + gap
    deferred = info.stored_as is not None or source.streams
    marks, rivals = np.zeros((2, threads, strips), np.int32), np.zeros((threads, 2, strips), np.int32)
    lists = aligned((7, threads, listed), np.int32)
    doubts = np.empty((3, threads, DOUBTS_A_ROW * rows + gap), np.int32)
    pieces = -(-info.dims // REGISTER_LANES) * (groups > 1)
    return Tile(
        active=marks[0],
        rivals=rivals,
        marked=marks[1],
        chosen=lists[0],
        homes=np.empty((threads, groups + 1 + gap // rows, rows + 2 * BATCH), np.int32),
        home_sizes=np.empty((threads, groups + 1 + gap), np.int32),
        challenged=lists[1],
        firsts=lists[2],
        seconds=lists[3],
        expansion_error=np.empty((threads, 2 + gap), np.float32),
        home=lists[4],
        winner=lists[5],
        near=lists[6].view(np.float32),
        ranges=np.empty((threads, rows + gap, 2)),
        doubt_rows=doubts[0],
        doubt_slots=doubts[1],
        doubt_bounds=doubts[2].view(np.float32),
        centred=aligned((threads, pieces + gap // REGISTER_LANES**2, REGISTER_LANES**2), np.float32),
        sides=aligned((threads, groups + gap // REGISTER_LANES, REGISTER_LANES), np.float32),
        rows=np.empty((threads, rows * deferred, info.dims), info.dtype),
    )
