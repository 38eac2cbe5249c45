"""Rows in the caller's own memory, read in place."""

import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from chimod_server.passes.description import describe, described
from chimod_server.passes.resources import Resources
from chimod_server.passes.source import Magnitudes, RowsInfo, Source
from chimod_server.passes.steps import finish
from clio_client.contract.blocks import Array, Block, Csr, Names, compute_dtype

SMALL_BYTES = 1 << 18  # rows that one thread checks sooner than a pass could be set up
CONVERTED_BYTES = 4 << 20  # the most that one block holds when rows are converted as they are read


class ArraySource(Source):
    """A two-dimensional array of any numeric type and layout, or CSR rows. Validated on creation."""

    max_pins = sys.maxsize

    def __init__(
        self,
        values: Array | Csr,
        weights: Array | None,
        resources: Resources,
        first_row: int = 0,
        dtype: np.dtype[Any] | None = None,
        columns: Names | None = None,
    ) -> None:
        """`first_row` is where rows count from in errors. `dtype` may widen the type that they compute in."""
        rows, dims = values.shape
        self._dtype = dtype or compute_dtype(values.dtype)
        self._values, self._weights, self._columns = values, weights, columns
        self._most = sys.maxsize
        if not isinstance(values, Csr) and not (values.dtype == self._dtype and _in_order(values)):
            if resources.budget.take(rows * dims * self._dtype.itemsize):
                self._values = np.require(values, self._dtype, ("C", "A"))
            else:
                self._most = max(1, CONVERTED_BYTES // (dims * self._dtype.itemsize))
        if values.nbytes <= SMALL_BYTES:
            with self.pin(0, rows) as block:
                self.info = describe(block, first_row)
        else:
            nonzeros = len(values.data) if isinstance(values, Csr) else None
            self.info = RowsInfo(rows, dims, self._dtype, Magnitudes(), None, nonzeros)
            self.info = finish(described(self, resources, first_row))

    def cut(self, start: int, want: int, most: int) -> int:
        return start + min(want, self._most)

    def pin(self, start: int, stop: int) -> AbstractContextManager[Block]:
        values = self._values[start:stop]
        if isinstance(values, Csr):
            values = replace(values, data=values.data.astype(self._dtype, copy=False))
        elif self._most != sys.maxsize:
            values = np.require(values, self._dtype, ("C", "A"))
        weights = None if self._weights is None else self._weights[start:stop]
        return nullcontext(Block(values, weights, self._columns))


def _in_order(values: Array) -> bool:
    return values.flags.c_contiguous and values.flags.aligned
