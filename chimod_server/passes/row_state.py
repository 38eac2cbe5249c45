"""State for each row of a shard: in memory while the budget allows, otherwise in a nameless file."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from chimod_server.devices.cpu.memory import reused
from chimod_server.passes.resources import Budget
from clio_client.contract.blocks import Array
from clio_client.errors import ResourceError


class RowState:
    """An array of `shape`, whose first axis is the rows. Reach it through `window`."""

    def __init__(self, budget: Budget, shape: tuple[int, ...], dtype: DTypeLike, zeroed: bool = True) -> None:
        self._budget = budget
        self._row = np.dtype((dtype, shape[1:]))
        self._nbytes = shape[0] * self._row.itemsize
        self.array: Array | None = None  # the whole state, if it is in memory
        self._file: IO[bytes] | None = None
        if budget.take(self._nbytes):
            self.array = np.zeros(shape, dtype) if zeroed else reused(shape, dtype, budget.spare)
        else:
            self._file = budget.spill_file(self._nbytes)

    def window(self, start: int, stop: int, write: bool = True) -> AbstractContextManager[Array]:
        """The state of these rows. Windows that are open at the same time must not overlap."""
        if self.array is not None:
            return nullcontext(self.array[start:stop])
        return self._spilled(start, stop, write)

    def take(self, rows: Array) -> Array:
        """The state of these rows, which have all been written, in the order given."""
        if self.array is not None:
            return self.array[rows]
        assert self._file is not None
        file, size = self._file.fileno(), self._row.itemsize
        return np.frombuffer(b"".join([os.pread(file, size, row * size) for row in rows.tolist()]), self._row)

    @contextmanager
    def _spilled(self, start: int, stop: int, write: bool) -> Iterator[Array]:
        assert self._file is not None
        window = np.empty(stop - start, self._row)
        raw, offset = window.reshape(-1).view(np.uint8), start * self._row.itemsize
        raw[os.preadv(self._file.fileno(), [raw.data], offset) :] = 0  # past the end: not yet written
        yield window
        try:
            while write and len(raw):
                written = os.pwrite(self._file.fileno(), raw.data, offset)
                raw, offset = raw[written:], offset + written
        except OSError as error:
            raise ResourceError(f"no room on disk for the job's per-row state: {error.strerror}") from error

    def close(self) -> None:
        if self.array is not None:
            self.array = None
            self._budget.give(self._nbytes)
        elif self._file is not None:
            self._file.close()
