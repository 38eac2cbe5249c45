"""Allocating what the kernels keep for each row and for each worker."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache

import numpy as np

from chimod_server.devices.cpu.vector import aligned
from chimod_server.modules.ml_kmeans.kernels.cpu.records import BATCH, Bounds, Sums, Tile
from chimod_server.modules.ml_kmeans.kernels.cpu.sums import LANES
from chimod_server.passes.resources import Budget
from chimod_server.passes.row_state import RowState
from clio_client.contract.blocks import Array


class RowBounds:
    """The `Bounds` of all a shard's rows. Each field is in memory or in a file, as the budget allows."""

    def __init__(self, budget: Budget, rows: int, groups: int, repeated: bool) -> None:
        """Unless `repeated`, only the slots outlast a block."""
        self._groups, self._states = groups, [RowState(budget, (rows,), np.int32)]
        self.whole: Bounds | None = None
        if repeated:
            self._states += [RowState(budget, shape, np.float32) for shape in ((rows,), (rows, groups))]
            slot, upper, lower = (state.array for state in self._states)
            if slot is not None and upper is not None and lower is not None:
                self.whole = Bounds(slot, upper, lower.reshape(groups, rows))

    def open(self, start: int, stop: int) -> AbstractContextManager[tuple[Bounds, int]]:
        """Bounds that cover these rows, and where the rows start in them."""
        return self._windows(start, stop) if self.whole is None else nullcontext((self.whole, start))

    def slots(self, start: int, stop: int) -> AbstractContextManager[Array]:
        return self._states[0].window(start, stop, write=False)

    @contextmanager
    def _windows(self, start: int, stop: int) -> Iterator[tuple[Bounds, int]]:
        with ExitStack() as stack:
            slot, *kept = (stack.enter_context(state.window(start, stop)) for state in self._states)
            if not kept:
                scratch = np.zeros((1 + self._groups, stop - start), np.float32)
                yield Bounds(slot, scratch[0], scratch[1:]), 0
                return
            upper, lower = kept
            by_group = np.ascontiguousarray(lower.T)  # no copy for one group, the plan when memory is short
            yield Bounds(slot, upper, by_group), 0
            if self._groups > 1:
                lower[:] = by_group.T

    def close(self) -> None:
        self.whole = None
        for state in self._states:
            state.close()


def new_sums(k: int, dims: int, magic: Array, mass_magic: Array) -> Sums:
    """The small arrays are padded, so that two workers never write to one cache line."""
    tallies = np.zeros(k + 16, np.int64)
    return Sums(
        counts=tallies[:k],
        sums=aligned((k, len(magic), -(-dims // LANES) * LANES), np.int64),
        mass=np.zeros((k, len(mass_magic), LANES), np.int64),
        changed=np.zeros(k + 64, np.bool_)[:k],
        magic=magic,
        mass_magic=mass_magic,
        work=tallies[k : k + 3],
    )


def new_tile(groups: int, rows: int) -> Tile:
    ints = aligned((2 * groups + 8, rows), np.int32)
    best, runner_up, winner, cutoff = ints[-8:-4]
    least, squared_error, linear_error, stretch = ints[-4:].view(np.float32)
    return Tile(
        firsts=ints[:groups],
        seconds=ints[groups:-8],
        picks=np.zeros(rows + 2 * BATCH, np.int32),
        least=least,
        best=best,
        runner_up=runner_up,
        winner=winner,
        squared_error=squared_error,
        linear_error=linear_error,
        stretch=stretch,
        cutoff=cutoff,
        bit_places=_bit_places(),
    )


@cache
def _bit_places() -> Array:
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return np.argsort(1 - bits, axis=1, kind="stable").astype(np.int32)
