"""Rows that are distances already: item (i, j) is what row i costs with medoid j."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.devices.cpu.memory import aligned
from chimod_server.modules.ml_kmeans import FirstFault, first_below, limits
from chimod_server.modules.ml_kmedoids.kernels.swaps import Assignment
from chimod_server.modules.ml_kmedoids.kernels.tiles import LANES, gather
from chimod_server.modules.ml_kmedoids.search import LARGE_MATRIX, Run, Tiles, in_panels
from chimod_server.passes.rows import Rows
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block, Csr
from clio_client.contract.results import Prediction
from clio_client.errors import DataError, LimitError

# Rounding noise is at most so many steps of the type at 1, and at most this share of the largest distance.
NOISE_STEPS, NOISE_SHARE = 64, 1e-3
# Of so many rows, more than this share must be far from themselves for a matrix to be refused.
DIAGONAL_SAMPLE, FAR_SHARE = 32, 0.9
GATHER_SECONDS, SORT_SECONDS = 5e-10, 5e-8  # for each value


def check_form(info: RowsInfo, width: int) -> None:
    if info.nonzeros is not None:
        raise DataError("a precomputed matrix must be dense: a missing distance is not a distance of zero")
    if info.dims != width:
        raise DataError(
            f"a precomputed matrix needs a column for each of the {width} rows that are clustered, "
            f"but its shape is ({info.rows}, {info.dims})"
        )
    if info.values.largest * info.rows * (info.weights.largest if info.weights else 1) > limits.LARGEST_TOTAL:
        raise LimitError(f"distances up to {info.values.largest:.3g} would overflow float64; scale them down")


def check_rows(rows: Rows, width: int) -> Steps[None]:
    """A formula such as 1 - X @ X.T leaves values just below zero. They are taken as zero."""
    check_form(rows.info, width)
    largest = rows.info.values.largest
    noise = min(NOISE_STEPS * float(np.finfo(rows.info.dtype).eps) * max(largest, 1.0), NOISE_SHARE * largest)
    if fault := (yield from rows.run(FirstFault(partial(_below, -noise), rows.info.dims))):
        raise DataError(f"the matrix has {fault}")


def _below(floor: float, values: Array | Csr, first_row: int) -> str | None:
    return first_below(floor, values, first_row, "a distance cannot be negative")


def check_diagonal(rows: Rows) -> Steps[None]:
    """Refuse similarities. A row need not be at distance 0 from itself, since any costs can be clustered."""
    positions = np.arange(0, rows.info.rows, -(-rows.info.rows // DIAGONAL_SAMPLE))
    sample = yield from rows.fetch(positions)
    own = sample[np.arange(len(sample)), positions]
    if np.count_nonzero(own - sample.min(axis=1) > sample.max(axis=1) - own) > FAR_SHARE * len(own):
        raise DataError(
            "the matrix seems to hold similarities, not distances: "
            "each row is farthest from itself, or nearly; pass 1 - S or -log(S) in place of S"
        )


class Matrix(Tiles):
    """One tile of every candidate is kept if there is room. Otherwise each tile takes a pass."""

    def __init__(self, rows: Rows, positions: Array, weights: Array) -> None:
        super().__init__(np.bincount(positions, weights, rows.info.rows), rows.info.dtype, len(positions))
        self.positions = np.sort(positions)  # neighbouring columns are the cheapest to gather
        self.order = np.searchsorted(self.positions, positions)
        self._rows, self._picks = rows, in_panels(self.positions)
        self._whole: Array | None = None
        self._budget, nbytes = (
            rows.resources.budget,
            self._picks.size * rows.info.rows * self.dtype.itemsize,
        )
        is_large = self.step < self.panels
        self._taken = nbytes if is_large and nbytes <= LARGE_MATRIX and self._budget.take(nbytes) else 0

    def close(self) -> None:
        self._whole = None
        self._budget.give(self._taken)

    def sweep(self, run: Run) -> Steps[Run]:
        if self._whole is None and (self._taken or self.panels <= self.step):
            self._whole = yield from self._rows.run(_Gather(self._picks))
        return (yield from super().sweep(run))

    def columns(self, candidates: Array) -> Steps[Array]:
        if (tile := self._whole) is None:
            tile = yield from self._rows.run(_Gather(in_panels(self.positions[candidates])))
            candidates = np.arange(len(candidates))
        return tile[candidates // LANES, :, candidates % LANES]

    def tile(self, start: int, stop: int, assignment: Assignment) -> Steps[Array]:
        if self._whole is None:
            return (yield from self._rows.run(_Gather(self._picks[start:stop])))
        return self._whole[start:stop]


@dataclass(frozen=True, slots=True)
class _Gather:
    picks: Array

    def run(self, shard: Shard) -> Steps[Array]:
        tile = aligned((len(self.picks), shard.info.rows, LANES), shard.info.dtype)
        yield from shard.scan(
            lambda block, start, _: gather(frozen(block.array), self.picks, tile, start),
            self.picks.size * GATHER_SECONDS,
        )
        return tile

    def merge(self, first: Array, second: Array) -> Array:
        return np.concatenate([first, second], axis=1)


@dataclass(frozen=True, slots=True)
class NearestColumns:
    """Each row's `top` nearest medoids, in order."""

    medoids: Array
    top: int

    def run(self, shard: Shard) -> Steps[Prediction]:
        shape = shard.info.rows, self.top
        found = Prediction(np.empty(shape, np.int32), np.empty(shape))

        def visit(block: Block, start: int, _: int) -> None:
            distances = np.maximum(block.array[:, self.medoids], 0)
            labels = distances.argsort(axis=1, kind="stable")[:, : self.top]
            found.labels[start : start + len(block)] = labels
            found.distances[start : start + len(block)] = np.take_along_axis(distances, labels, axis=1)

        yield from shard.scan(visit, SORT_SECONDS * len(self.medoids))
        return found

    def merge(self, first: Prediction, second: Prediction) -> Prediction:
        return Prediction.joined([first, second])
