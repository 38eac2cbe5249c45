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

    def __init__(self, budget: Budget, rows: int, groups: int) -> None:
        fields = ((rows,), np.int32), ((rows,), np.float32), ((rows, groups), np.float32)
        self._states = [RowState(budget, shape, kind) for shape, kind in fields]
        slot, upper, lower = (state.array for state in self._states)
        self.whole: Bounds | None = None
        if slot is not None and upper is not None and lower is not None:
            self.whole = Bounds(slot, upper, lower.reshape(groups, rows))

    def open(self, start: int, stop: int, write: bool = True) -> AbstractContextManager[tuple[Bounds, int]]:
        """Bounds that cover these rows, and where the rows start in them."""
        return self._windows(start, stop, write) if self.whole is None else nullcontext((self.whole, start))

    @contextmanager
    def _windows(self, start: int, stop: int, write: bool) -> Iterator[tuple[Bounds, int]]:
        with ExitStack() as stack:
            slot, upper, lower = (stack.enter_context(s.window(start, stop, write)) for s in self._states)
            by_group = np.ascontiguousarray(lower.T)  # no copy for one group, the plan when memory is short
            yield Bounds(slot, upper, by_group), 0
            if write and len(by_group) > 1:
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
