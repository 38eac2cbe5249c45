"""A batch as a stream reads it: a chunk at a time, checked, and in the form that the metric works with."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from chimod_server.modules.ml_kmeans import Metric, at_unit_length, ranker_for
from chimod_server.numerics.csr_view import row_size
from chimod_server.numerics.normalize import first_zero_row
from chimod_server.numerics.superaccumulator import cost_of
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.rows import Rows
from chimod_server.passes.sequential import take
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from chimod_server.passes.validation import magnitudes_of, validate
from chimod_server.passes.widen import widened
from clio_client.contract.blocks import Array, Block, Csr
from clio_client.contract.features import features_for
from clio_client.contract.results import Model
from clio_client.errors import DataError, LimitError

# The size of a chunk can change a result, so the memory that is free has no say in it.
CHUNK_ROWS, CHUNK_VALUES = 2048, 1 << 19
CHUNK_VALUE_BYTES, CHUNK_ROW_BYTES = 48, 64  # a value in all its forms; a row's label, distance and weight
# Within these no square or sum can overflow or vanish, however long the stream is.
VALUE_RANGE, WEIGHT_RANGE = (1e-100, 1e100), (1e-50, 1e50)


def _chunk_rows(info: RowsInfo) -> int:
    return min(CHUNK_ROWS, math.ceil(CHUNK_VALUES / max(row_size(info), 1)))


def chunk_bytes(info: RowsInfo) -> int:
    return int(min(_chunk_rows(info), info.rows) * (row_size(info) * CHUNK_VALUE_BYTES + CHUNK_ROW_BYTES))


class Labeller:
    """Exact nearest centroids, by points that seldom serve more than one batch."""

    def __init__(self, metric: Metric, points: Array, dtype: np.dtype[Any], sparse: bool) -> None:
        centroids = points.astype(dtype)
        self.form = dtype, sparse
        self._ranker = ranker_for(metric, metric.valid(centroids, centroids), sparse, CHUNK_ROWS)

    def label(self, values: Array | Csr, labels: Array, distances: Array, threads: int) -> Steps[None]:
        rows, step = len(values), self._ranker.step_rows(values, 1, threads)
        for start in range(0, rows, step):
            some = slice(start, min(start + step, rows))
            self._ranker.rank(values[some], 1, labels[some], distances[some], threads)
            yield None


class Batch:
    def __init__(
        self, rows: Rows | Block, info: RowsInfo, metric: Metric, centers: Array, model: Model | None = None
    ) -> None:
        """The rows get the type and width of `centers`, and first the columns and scaling of any `model`."""
        self._rows, self._metric, self._centers, self._model = rows, metric, centers, model
        self._info = info
        if model is None or model.column_scales is None:
            _check_range(info, centers)
        step = _chunk_rows(info)
        self.chunks = [range(start, min(start + step, info.rows)) for start in range(0, info.rows, step)]
        self._last: tuple[range, Block] | None = None

    def read(self, chunk: range) -> Steps[Block]:
        if self._last is None or self._last[0] != chunk:
            rows = self._rows
            if isinstance(rows, Block):
                block = rows[chunk.start : chunk.stop]
            elif isinstance(rows, Shard) and isinstance(rows.source, ArraySource):
                with rows.source.pin(chunk.start, chunk.stop) as pinned:
                    block = pinned  # an array's rows outlast their pin, and so need no copy
            else:
                block = yield from take(rows, chunk)
            self._last = chunk, self._prepared(block, chunk.start)
        return self._last[1]

    def evaluate(self, centers: Array, threads: int, keep: bool) -> Steps[tuple[float, Array, Array]]:
        """The objective, labels and distances; unless `keep`, those are only the last chunk's."""
        info, metric, units = self._info, self._metric, 0
        labeller = Labeller(metric, centers, centers.dtype, info.nonzeros is not None)
        room = info.rows if keep else len(self.chunks[0])
        labels, distances = np.zeros(room, np.int32), np.zeros(room)
        for chunk in self.chunks:
            block = yield from self.read(chunk)
            some = slice(chunk.start, chunk.stop) if keep else slice(len(chunk))
            yield from labeller.label(block.values, labels[some], distances[some], threads)
            units += cost_of(block, distances[some])
        return metric.objective(units), labels, metric.reported(distances)

    def _prepared(self, block: Block, first_row: int) -> Block:
        if self._model is not None:
            block = features_for(
                self._model, Block(block.values, block.weights, self._info.columns), first_row
            )
            if self._model.column_scales is not None:
                _check_range(validate(block, first_row), self._centers)
        values, dtype = block.values, self._centers.dtype
        width, dims = values.shape[1], self._centers.shape[1]
        if width > dims or (width < dims and not isinstance(values, Csr)):
            raise DataError(f"the model has {dims} columns, but the data has {width}")
        values = widened(replace(values, dims=dims) if isinstance(values, Csr) else values, dtype)
        if self._metric.unit:
            _check_directions(values, block.weights, first_row)
            values = at_unit_length(values)
        return Block(values, block.weights)


def _check_range(info: RowsInfo, centers: Array) -> None:
    largest = info.values.largest
    if centers.dtype == np.float64:
        largest = max(largest, magnitudes_of(centers).largest)
    if largest and not VALUE_RANGE[0] <= largest <= VALUE_RANGE[1]:
        raise LimitError(f"the largest value is {largest:.3g}; partial_fit needs it within {VALUE_RANGE}")
    if info.weights and not (
        WEIGHT_RANGE[0] <= info.weights.smallest and info.weights.largest <= WEIGHT_RANGE[1]
    ):
        raise LimitError(f"partial_fit needs the weights that are not 0 to be within {WEIGHT_RANGE}")


def _check_directions(values: Array | Csr, weights: Array | None, first_row: int) -> None:
    done = 0
    while (found := first_zero_row(values[done:])) is not None:
        if weights is None or weights[done + found]:
            row = first_row + done + found
            raise DataError(f"the data has only zeros in row {row}; cosine needs a direction")
        done += found + 1
