"""Labels and distances that stay on the card, for a caller whose rows are there."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from chimod_server.devices.cuda.arrays import DeviceArray
from chimod_server.devices.cuda.card import Card
from chimod_server.devices.cuda.tensors import SOURCE, address_of
from clio_client.contract.blocks import Array


class CardAnswer:
    """It outlives the job, so its memory is CuPy's and not the arena's.

    It can be rooted or scaled in place, as metrics report their distances. `np.asarray` fetches it.
    """

    def __init__(self, card: Card, dtype: DTypeLike, *shape: int) -> None:
        """Call it within a turn."""
        self._card, self.owner = card, card.driver.callers_array(shape, dtype)
        self.values = DeviceArray(address_of(self.owner, card.compute), shape, np.dtype(dtype))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        with self._card.driver.current():
            return np.asarray(self._card.compute.download(self.values), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is not np.sqrt or options != {"out": inputs}:
            return NotImplemented
        return self._rescale(root=True, factor=1.0)

    def __imul__(self, factor: float) -> CardAnswer:
        return self._rescale(root=False, factor=factor)

    def _rescale(self, root: bool, factor: float) -> CardAnswer:
        values = self.values
        with self._card.turn():
            program, count = self._card.program(SOURCE, values.dtype), values.nbytes // values.dtype.itemsize
            scaling = program.record("Scaling", values=values, count=count, root=root, factor=factor)
            program.launch("rescale", scaling)
        return self


class Answers:
    """Labels and distances of one shape, gathered span by span on the card or on the host."""

    def __init__(self, card: Card, on_card: bool, *shape: int) -> None:
        self._stream = card.compute

        def empty(dtype: DTypeLike) -> Any:  # modules hand either kind on to the caller in the same way
            return CardAnswer(card, dtype, *shape) if on_card else np.empty(shape, dtype)

        self.labels, self.distances = empty(np.int32), empty(np.float64)

    def put(self, rows: slice, labels: DeviceArray, distances: DeviceArray) -> None:
        for whole, part in ((self.labels, labels), (self.distances, distances)):
            if isinstance(whole, CardAnswer):
                self._stream.copy(whole.values[rows], part[: rows.stop - rows.start])
            else:
                self._stream.download(part[: rows.stop - rows.start], whole[rows])
