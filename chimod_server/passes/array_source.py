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
from chimod_server.passes.widen import WIDENED_BYTES, is_laid_out, widened
from clio_client.contract.blocks import Array, Block, Csr, Names, compute_dtype, is_narrow, stored_dtype

SMALL_BYTES = 1 << 18  # rows that one thread checks sooner than a pass could be set up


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
        self._dtype = dtype = dtype or compute_dtype(values.dtype)
        self._most = sys.maxsize
        if rows == 1 and not isinstance(values, Csr):
            # NumPy calls a lone row contiguous even with a stride of 0, and kernels divide by the stride.
            values = values.copy()
        if not isinstance(values, Csr) and not (values.dtype == dtype and is_laid_out(values)):
            values = self._rearranged(values, resources)
        self._rows = Block(values, weights, columns)
        stored_as = values.dtype if is_narrow(values.dtype) else None
        if values.nbytes <= SMALL_BYTES:
            found = describe(self._converted(self._rows), first_row)
        else:
            nonzeros = len(values.data) if isinstance(values, Csr) else None
            self.info = RowsInfo(rows, dims, dtype, Magnitudes(), None, nonzeros, stored_as=stored_as)
            found = finish(described(self.unwidened(), resources, first_row))
        self.info = found if stored_as is None else replace(found, dtype=dtype, stored_as=stored_as)

    def _rearranged(self, values: Array, resources: Resources) -> Array:
        """A copy that is quicker to read, if there is room. Narrow rows that are many stay narrow."""
        held = stored_dtype(values.dtype)
        if not is_narrow(held) or values.size * self._dtype.itemsize <= WIDENED_BYTES:
            held = self._dtype
        elif values.dtype == bool:
            values = values.view(held)
        ready = values.dtype == held and is_laid_out(values)
        if not ready and resources.budget.take(values.size * held.itemsize):
            values = values.astype(held, order="C")
        if not (values.dtype == self._dtype and is_laid_out(values)):
            self._most = max(1, WIDENED_BYTES // (values.shape[1] * self._dtype.itemsize))
        return values

    def cut(self, start: int, want: int, most: int) -> int:
        return start + min(want, self._most)

    def pin(self, start: int, stop: int) -> AbstractContextManager[Block]:
        return nullcontext(self._converted(self._rows[start:stop]))

    def take(self, positions: Array) -> Array | None:
        values = self._rows.values
        return None if isinstance(values, Csr) else widened(values[positions], self._dtype)

    def unwidened(self) -> Source:
        return self if self.info.stored_as is None else _Unwidened(self._rows, self.info)

    def _converted(self, block: Block) -> Block:
        if self._most == sys.maxsize and block.values.dtype == self._dtype:
            return block
        return Block(widened(block.values, self._dtype), block.weights, block.columns)


class _Unwidened(Source):
    max_pins = sys.maxsize

    def __init__(self, rows: Block, info: RowsInfo) -> None:
        self._rows, self.info = rows, info
        self._most = info.rows if is_laid_out(rows.array) else max(1, WIDENED_BYTES // rows.array[0].nbytes)

    def cut(self, start: int, want: int, most: int) -> int:
        return start + min(want, self._most)

    def pin(self, start: int, stop: int) -> AbstractContextManager[Block]:
        block = self._rows[start:stop]
        return nullcontext(replace(block, values=np.require(block.array, requirements=("C", "A"))))
