"""What a pass holds for each row: kept on the card while there is room, and otherwise made span by span."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from chimod_server.devices.cuda.arena import Workspace
from chimod_server.devices.cuda.arrays import DeviceArray
from chimod_server.passes.device_rows import DeviceRows
from chimod_server.passes.device_uploads import Span
from chimod_server.passes.row_state import RowState
from clio_client.contract.blocks import Array

STATE_BYTES = 21


class RowArrays:
    """The fields of a record, with an entry for every row if `kept`, or else for one span."""

    def __init__(self, kept: bool, **arrays: DeviceArray) -> None:
        self.kept, self._arrays = kept, arrays

    def of(self, rows: slice) -> dict[str, DeviceArray]:
        rows = rows if self.kept else slice(rows.stop - rows.start)
        return {name: array[rows] for name, array in self._arrays.items()}


def rounded_rows(rows: DeviceRows, space: Workspace, most: int, width: int, repeated: bool) -> RowArrays:
    """The fp16 copy is cheap to make again, so it is kept only if it leaves room for all the pages."""
    count = rows.shard.info.rows
    kept = count <= most or (repeated and rows.nbytes + count * (2 * width + 12) <= rows.spare)
    count = count if kept else most
    return RowArrays(
        kept,
        halves=space.array(np.uint16, count, width),
        squares=space.array(np.float64, count),
        factors=space.array(np.float32, count),
    )


class Labels:
    """Labels and bounds. If the card has no room, the host keeps the labels and no row is skipped."""

    def __init__(self, rows: DeviceRows, space: Workspace, most: int, repeated: bool) -> None:
        self._stream, count = rows.card.compute, rows.shard.info.rows
        kept = count <= most or (repeated and count * STATE_BYTES <= rows.spare)
        length = count if kept else most
        self._arrays = RowArrays(
            kept,
            labels=space.array(np.int32, length),
            upper=space.array(np.float64, length),
            lower=space.array(np.float64, length),
        )
        self._count = count
        self.marks = space.array(np.uint8, count) if kept and repeated else None
        self._host = (
            RowState(rows.shard.resources.budget, (count,), np.int32) if repeated and not kept else None
        )

    @contextmanager
    def open(self, span: Span, fresh: bool) -> Iterator[dict[str, DeviceArray]]:
        """The fields of a State for these rows. Fresh rows have no label yet."""
        state, stream = self._arrays.of(span.rows), self._stream
        if fresh:
            stream.fill(state["labels"], 0xFF)
        if fresh or not self._arrays.kept:
            stream.fill(state["lower"])
        if self._host is None:
            yield state
            return
        with self._host.window(span.rows.start, span.rows.stop) as labels:
            if not fresh:
                stream.upload(state["labels"], labels)
            yield state
            stream.download(state["labels"], labels)

    @property
    def whole(self) -> dict[str, DeviceArray]:
        """The fields of a State for all the rows, if the card keeps them."""
        return self._arrays.of(slice(0, self._count))

    def read(self, start: int, stop: int) -> Array:
        if self._host is None:
            assert self._arrays.kept, "a single pass keeps only its last span's labels"
            return self._stream.download(self._arrays.of(slice(start, stop))["labels"])
        with self._host.window(start, stop, write=False) as labels:
            return labels.copy()

    def close(self) -> None:
        if self._host is not None:
            self._host.close()
