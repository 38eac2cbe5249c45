"""A uniform sample of the rows, kept as they go by, for plots."""

from collections.abc import Iterable, Iterator

import numpy as np

from clio_client.contract.blocks import Array, Block, Csr
from clio_client.contract.inputs import in_place
from clio_ml.tables.convert import selected

MOST_VALUES = 4 << 20
LEAST_ROWS = 100


class Sample:
    """Every row draws a ticket, and the lowest tickets are kept."""

    def __init__(self, rows: int) -> None:
        self._most = rows
        self._random = np.random.default_rng(0)
        self._tickets = np.empty(0)
        self.positions = np.empty(0, np.int64)  # of the rows that are kept
        self._kept: list[Array | Csr] = []

    def watch(self, blocks: Iterable[Block]) -> Iterator[Block]:
        start = 0
        for block in blocks:
            if not isinstance(block.values, Csr):
                self._most = self._affordable(block.values.shape[1])
            tickets = self._random.random(len(block))
            lower = tickets < (self._tickets.max() if len(self._tickets) >= self._most else 1)
            if lower.any():
                self._kept.append(selected(block.values, lower))
                self._tickets = np.concatenate([self._tickets, tickets[lower]])
                self.positions = np.concatenate([self.positions, start + np.flatnonzero(lower)])
                self._thin()
            start += len(block)
            yield block

    def finish(self) -> tuple[Array | Csr, Array, Array]:
        """The rows; the columns in which any has a value; and the rows' dense values in those columns."""
        rows = self._kept[0]
        if not isinstance(rows, Csr):
            return rows, np.arange(rows.shape[1]), rows
        self._most = self._affordable(len(np.unique(rows.indices)) or 1)
        self._thin()
        rows = self._kept[0]
        assert isinstance(rows, Csr)
        columns = np.union1d(rows.indices, [0])
        narrow = Csr(rows.data, np.searchsorted(columns, rows.indices), rows.indptr, len(columns))
        return rows, columns, narrow.dense()

    def _affordable(self, dims: int) -> int:
        return min(self._most, max(LEAST_ROWS, MOST_VALUES // dims))

    def _thin(self) -> None:
        lowest = self._tickets <= np.sort(self._tickets)[: self._most][-1]
        self._kept, self._tickets = [selected(in_place(self._kept)[0], lowest)], self._tickets[lowest]
        self.positions = self.positions[lowest]
