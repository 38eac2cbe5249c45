"""Rows in the caller's own memory, read in place."""

import sys
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from typing import Any

import numpy as np

from chimod_server.devices.cpu.team import Team
from chimod_server.passes.resources import Resources
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import Magnitudes, RowsInfo
from chimod_server.passes.steps import finish
from chimod_server.passes.validation import joined, validate
from clio_client.contract.blocks import Array, Block, Csr, compute_dtype
from clio_client.errors import DataError

CONVERTED_BYTES = 4 << 20  # the most that one block holds when rows are converted as they are read


class ArraySource:
    """A two-dimensional array of any numeric type and layout, or CSR rows. Validated on creation."""

    max_pins = sys.maxsize

    def __init__(
        self,
        values: Array | Csr,
        weights: Array | None,
        resources: Resources,
        first_row: int = 0,
        dtype: np.dtype[Any] | None = None,
    ) -> None:
        """`first_row` is where rows count from in errors. `dtype` may widen the type that they compute in."""
        rows, dims = values.shape
        self._dtype = dtype or compute_dtype(values.dtype)
        self._values, self._weights = values, weights
        self._most = sys.maxsize
        if not isinstance(values, Csr) and not (values.dtype == self._dtype and _in_order(values)):
            if resources.budget.take(rows * dims * self._dtype.itemsize):
                self._values = np.require(values, self._dtype, ("C", "A"))
            else:
                self._most = max(1, CONVERTED_BYTES // (dims * self._dtype.itemsize))
        self.info = RowsInfo(rows, dims, self._dtype, Magnitudes())
        self.info = self._validate(resources, first_row)

    def cut(self, start: int, want: int, most: int) -> int:
        return start + min(want, self._most)

    def pin(self, start: int, stop: int) -> AbstractContextManager[Block]:
        values = self._values[start:stop]
        if isinstance(values, Csr):
            values = Csr(
                values.data.astype(self._dtype, copy=False), values.indices, values.indptr, values.dims
            )
        elif self._most != sys.maxsize:
            values = np.require(values, self._dtype, ("C", "A"))
        return nullcontext(Block(values, None if self._weights is None else self._weights[start:stop]))

    def _validate(self, resources: Resources, first_row: int) -> RowsInfo:
        parts: list[RowsInfo] = []
        faults: dict[int, DataError] = {}

        def look(block: Block, start: int, team: Team) -> None:
            try:
                parts.append(validate(block, first_row + start, team))
            except DataError as error:
                faults[start] = error  # the first bad row is the one reported, whichever thread met it

        if not self.info.rows:
            with self.pin(0, 0) as nothing:
                return validate(nothing)
        row_bytes = self._values.nbytes / self.info.rows
        finish(Shard(self, resources).scan_in_team(look, row_bytes * 3e-11))
        if faults:
            raise faults[min(faults)]
        return reduce(joined, parts)


def _in_order(values: Array) -> bool:
    return values.flags.c_contiguous and values.flags.aligned
