"""Drawn rows as the local search sees them: dense points, between which distances are Euclidean.

Rows of another metric are mapped to points that lie about as far apart, and sparse rows to a sketch.
"""

import sys

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.modules.ml_kmeans.kernels.search.partition import Window
from chimod_server.modules.ml_kmeans.kernels.search.sketch import add_rows, sketch
from chimod_server.modules.ml_kmeans.kernels.seeder import measuring_type
from chimod_server.modules.ml_kmeans.lloyd.stopping import AS_IF_DENSE
from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from chimod_server.modules.ml_kmeans.metrics.views import rows_in_memory
from chimod_server.modules.ml_kmeans.seeding.drawing import Drawn
from chimod_server.numerics.csr_view import UNWEIGHTED, csr_view, row_size
from chimod_server.passes.row_state import RowState
from chimod_server.passes.rows import Rows
from chimod_server.passes.sequential import take
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array

WINDOW_BYTES, FEWEST_IN_WINDOW, MOST_IN_WINDOW = 2 << 20, 16, 1 << 14  # points that are handled together
SCATTERED_BYTES = 256  # rows this wide are read as fast where they lie as from a compact copy
SKETCH_DIMS = 256
PIECE_VALUES = 1 << 16  # of rows that are sketched or summed at once
LIGHTEST = 1e-100  # of the heaviest weight: a lighter point counts as this, so that no product underflows


def point_dims(info: RowsInfo) -> int:
    return SKETCH_DIMS if is_sketched(info) else info.dims


def is_sketched(info: RowsInfo) -> bool:
    return info.nonzeros is not None and info.dims > AS_IF_DENSE


def is_faithful(info: RowsInfo, metric: Metric) -> bool:
    """Whether the points are the rows themselves, and their distance the metric's own."""
    return metric.squared and not is_sketched(info)


def point_bytes(info: RowsInfo) -> int:
    return point_dims(info) * measuring_type(info).itemsize


def window_size(info: RowsInfo) -> int:
    return min(max(WINDOW_BYTES // point_bytes(info), FEWEST_IN_WINDOW), MOST_IN_WINDOW)


class Points:
    """In the caller's own array, or a copy if the budget allows, or else in a file. Results are the same."""

    def __init__(self, info: RowsInfo, drawn: Drawn) -> None:
        self.count, self.dims, self.dtype = len(drawn.positions), point_dims(info), measuring_type(info)
        self.window_size = window_size(info)
        self.weights: Array = UNWEIGHTED
        if drawn.weights is not None:
            self.weights = frozen(np.maximum(drawn.weights / drawn.weights.max(), LIGHTEST))
        self._drawn = drawn
        self._values: Array | None = None
        self._positions: Array | None = None  # of the points among the values, if those are more
        self._kept: RowState | None = None

    @property
    def most_at_once(self) -> int:
        return self.window_size if self._values is None else sys.maxsize

    def read(self, rows: Rows, metric: Metric) -> Steps[None]:
        info, positions = rows.info, self._drawn.positions
        as_they_are = self.dtype == info.dtype and metric.is_plain(info) and info.rows < 2**31
        in_place = as_they_are and (self.count == info.rows or point_bytes(info) >= SCATTERED_BYTES)
        if in_place and (whole := (yield from rows_in_memory(rows))) is not None:
            self._values = frozen(whole)
            self._positions = None if self.count == info.rows else positions.astype(np.int32)
            return
        if self.count <= self.window_size:
            self._values = frozen((yield from _points(rows, metric, positions)))
            return
        self._kept = RowState(rows.resources.budget, (self.count, self.dims), self.dtype, zeroed=False)
        for start in range(0, self.count, self.window_size):
            some = yield from _points(rows, metric, positions[start : start + self.window_size])
            with self._kept.window(start, start + len(some)) as window:
                window[:] = some
        self._values = None if self._kept.array is None else frozen(self._kept.array)

    def window(self, places: Array, start: int, stop: int) -> Window:
        """The points at `places[start:stop]`: no more than `most_at_once`."""
        if self._values is not None:
            picks = places[start:stop]
            return Window(
                self._values, picks if self._positions is None else self._positions.take(picks), start
            )
        assert self._kept is not None
        values = self._kept.take(places[start:stop])
        return Window(frozen(values), np.arange(len(values), dtype=np.int32), start)

    def means(self, rows: Rows, labels: Array) -> Steps[Array]:
        """The means of the rows themselves. Every label up to the highest must be in use."""
        weights = self.weights if len(self.weights) else np.ones(self.count)
        masses = np.bincount(labels, weights)
        sums, shares = np.zeros((len(masses), rows.info.dims)), weights / masses[labels]
        for some in _pieces(rows.info, self.count):
            block = yield from take(rows, self._drawn.positions[some])
            add_rows(csr_view(block.values), labels[some], shares[some], sums)
        return sums

    def close(self) -> None:
        self._values = None
        if self._kept is not None:
            self._kept.close()


def _points(rows: Rows, metric: Metric, positions: Array) -> Steps[Array]:
    info = rows.info
    if info.nonzeros is None:
        return metric.embedded((yield from rows.fetch(positions))).astype(measuring_type(info), copy=False)
    points = np.zeros((len(positions), point_dims(info)), measuring_type(info))
    for some in _pieces(info, len(positions)):
        csr = csr_view((yield from take(rows, positions[some])).values)
        values = frozen(metric.embedded(csr.data).astype(info.dtype, copy=False))
        sketch(csr._replace(data=values), is_sketched(info), points[some])
    return points


def _pieces(info: RowsInfo, count: int) -> list[slice]:
    step = max(1, int(PIECE_VALUES / (row_size(info) + 1)))
    return [slice(start, start + step) for start in range(0, count, step)]
