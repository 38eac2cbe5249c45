"""A batch is a few tiles whose memberships one thread holds at a time: small enough to stay in cache."""

import math
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from chimod_server.devices.cpu.memory import aligned
from chimod_server.devices.cpu.vector import VECTOR_BYTES
from chimod_server.modules.soft.tiles import TILE, next_tile
from chimod_server.passes.source import RowsInfo
from clio_client.contract.blocks import Array, Block

# These sizes suit the registers and the caches. No result depends on them.
STRIP = VECTOR_BYTES // 4  # values that a kernel takes at once: two vectors of float64
LONG_STRIP = 2 * STRIP  # rows that `exp` and `log` take at once, so that their long chains overlap
SIDE = 4  # clusters or columns that it takes at once, so that it has eight vectors of sums
CHUNK = 64  # rows that are laid out for a kernel at a time
BATCH_VALUES = 1 << 18  # of rows and memberships together
LINE_VALUES = 8  # in a cache line


def padded(count: int, multiple: int) -> int:
    return count + -count % multiple


def stride_for(count: int) -> int:
    """Room for whole strips, in an odd number of cache lines: then rows do not evict one another."""
    return padded(count, STRIP) | LINE_VALUES


def _batch_rows(info: RowsInfo, k: int) -> int:
    return next_tile(min(info.rows, 1 + BATCH_VALUES // (k + info.dims)))


def _shapes(info: RowsInfo, k: int) -> dict[str, tuple[int, ...]]:
    rows, width = stride_for(_batch_rows(info, k)), stride_for(info.dims + 2)
    return {
        "table": (k, rows),
        "per_row": (4, rows),
        "strips": (CHUNK // STRIP + 1, padded(info.dims, SIDE), STRIP),
        "chunks": (2, CHUNK, width),
        "lists": (2, max(TILE, k * CHUNK)),
    }


class Batch:
    """One thread's arrays. Kernels fill whole strips, so entries past the last row hold nothing of use."""

    def __init__(self, info: RowsInfo, k: int) -> None:
        arrays = {name: aligned(shape, np.float64) for name, shape in _shapes(info, k).items()}
        self.table = arrays["table"]  # (k, rows): squared distances, and then memberships
        self.weights, self.nearest, self.costs, labels = arrays["per_row"]
        self.weights[:] = 1
        self.labels = labels.view(np.int32)
        self.strips, self.chunks = arrays["strips"], arrays["chunks"]  # rows in the forms that kernels read
        # Lists of the rows that count in a cluster, and by how much.
        self.members, self.shares = arrays["lists"][0].view(np.int64), arrays["lists"][1]
        self.lengths = np.empty(k, np.int64)
        self._rows = _batch_rows(info, k)

    @staticmethod
    def nbytes(info: RowsInfo, k: int) -> int:
        return 8 * (sum(map(math.prod, _shapes(info, k).values())) + k)

    def pieces(self, block: Block) -> Iterable[tuple[int, Block]]:
        """A block as batches, each after its offset."""
        if len(block) <= self._rows:
            return [(0, block)]
        return ((at, block[at : at + self._rows]) for at in range(0, len(block), self._rows))


class Memberships(Protocol):
    """A model in the form that kernels read. It is picklable."""

    @property
    def k(self) -> int: ...

    @property
    def products(self) -> int:
        """About how many multiply-adds a row takes."""

    def fill(self, rows: Array, batch: Batch) -> None:
        """Write each row's column of `table`, its label, its squared distance from that cluster (`nearest`)
        and what it adds to the objective (`costs`). A row's values depend on no other row.
        """
