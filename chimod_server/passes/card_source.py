"""Rows in a caller's own array on the card, read in place."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from chimod_server.devices.cuda import GpuShare
from chimod_server.devices.cuda.arena import Workspace
from chimod_server.devices.cuda.arrays import DeviceArray
from chimod_server.devices.cuda.card import Card
from chimod_server.devices.cuda.tensors import Tensor, magnitudes, normalize, widen
from chimod_server.passes.description import describe
from chimod_server.passes.source import Magnitudes, RowsInfo, Source
from clio_client.contract.blocks import Array, Block, compute_dtype
from clio_client.errors import ResourceError

BLOCK_BYTES = 4 << 20  # the most that a pass on the CPU fetches at a time
ALIGNMENT = 16  # of the kernels' widest loads


class CardSource(Source):
    """Validated on creation. Only a pass that has no kernel for the card brings rows to the host."""

    max_pins = sys.maxsize
    on_card = True

    def __init__(
        self, card: Card, tenant: GpuShare, tensor: Tensor, weights: Array | None, dtype: np.dtype[Any] | None
    ) -> None:
        """`dtype` may widen the type that the rows compute in."""
        self.card, self.tensor, self.weights = card, tensor, weights
        self._share = card.arena.pool.share(tenant.tenant, tenant.quota, tenant.weight)
        rows, dims = tensor.first.shape
        self.info = RowsInfo(rows, dims, dtype or compute_dtype(tensor.first.dtype), Magnitudes())
        self._block_rows = max(1, BLOCK_BYTES // (dims * self.info.dtype.itemsize))
        with card.turn(), ExitStack() as on_failure:
            self._space = on_failure.enter_context(closing(Workspace(card.arena, self._share)))
            if not tensor.is_compact:
                self.tensor = Tensor.of(self._space.array(self.info.dtype, rows, dims))
                widen(card, card.compute, tensor, self.tensor.first)
            self.info = self._described()
            on_failure.pop_all()

    @property
    def in_place(self) -> DeviceArray | None:
        """The rows, if kernels can read them just as they are. Others are widened into pages."""
        values = self.tensor.first
        ready = values.dtype == self.info.dtype and values.address % ALIGNMENT == 0
        return values if ready and self.weights is None else None

    def cut(self, start: int, want: int, most: int) -> int:
        return start + min(want, self._block_rows)

    @contextmanager
    def pin(self, start: int, stop: int) -> Iterator[Block]:
        # No turn: the job whose turn it is may be this one, on another thread.
        with self.card.driver.current():
            values = self.card.copies.download(self.tensor.first[start:stop])
        weights = None if self.weights is None else self.weights[start:stop]
        yield Block(values.astype(self.info.dtype, copy=False), weights)

    def take(self, positions: Array) -> Array:
        out, card = np.empty((len(positions), self.info.dims), self.info.dtype), self.card
        with card.turn(), closing(Workspace(card.arena, self._share)) as space:
            places = space.array(np.int64, self._block_rows)
            rows = space.array(out.dtype, self._block_rows, self.info.dims)
            for start in range(0, len(positions), self._block_rows):
                some = positions[start : start + self._block_rows]
                card.compute.upload(places[: len(some)], some)
                widen(card, card.compute, self.tensor, rows, taken=places[: len(some)])
                card.compute.download(rows[: len(some)], out[start : start + len(some)])
        return out

    @cached_property
    def _unit_values(self) -> DeviceArray | None:
        with self.card.turn(), suppress(ResourceError):  # with no room for a copy, the host does it
            values = self._space.array(self.info.dtype, self.info.rows, self.info.dims)
            widen(self.card, self.card.compute, self.tensor, values)
            if normalize(self.card, self._share, values):
                return values
        return None

    def at_unit_length(self) -> CardSource | None:
        if self._unit_values is None:
            return None
        unit = copy(self)  # it shares this one's memory, and so its closing
        unit.tensor = Tensor.of(self._unit_values)
        return unit

    def close(self) -> None:
        self.card.release(self._space)

    def _described(self) -> RowsInfo:
        largest, smallest, bad_row = magnitudes(self.card, self._share, self.tensor)
        if bad_row is not None:
            with self.pin(bad_row, bad_row + 1) as block:
                describe(block, bad_row)  # raises the error that names the value
        weights = None
        if self.weights is not None:
            weights = describe(Block(np.zeros((self.info.rows, 1), np.float32), self.weights), 0).weights
        return replace(self.info, values=Magnitudes(largest, smallest), weights=weights)
