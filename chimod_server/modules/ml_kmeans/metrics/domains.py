"""What rows and given centroids must be like for a metric, and the pass that names the first that is not."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from chimod_server.numerics.csr_view import csr_view, row_size
from chimod_server.numerics.normalize import first_zero_row, normalize
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import Magnitudes, RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block, Csr
from clio_client.errors import LimitError

# Given some rows and the number of the first, says what is wrong with the first bad one.
type Domain = Callable[[Array | Csr, int], str | None]
# The centroid for each point, in the type of the second array, which fills in where the point has none.
type Projection = Callable[[Array, Array], Array]
# Given the rows, and the magnitudes of rows and centroids together, refuses what float64 cannot measure.
type MagnitudeCheck = Callable[[RowsInfo, Magnitudes], None]

SMALLEST_VALUE = 1e-140  # for the divergences: well clear of their floor
LARGEST_RATIO_SUM = 1e300
ROW_SECONDS, VALUE_SECONDS = 2e-9, 2e-10  # to look for a fault


def not_zero(values: Array | Csr, first_row: int) -> str | None:
    row = first_zero_row(values)
    return None if row is None else f"only zeros in row {first_row + row}; cosine needs a direction"


def not_negative(values: Array | Csr, first_row: int) -> str | None:
    return first_below(0.0, values, first_row, "kl needs values that are not negative")


def positive(values: Array | Csr, first_row: int) -> str | None:
    least, need = float(np.finfo(values.dtype).smallest_subnormal), "itakura_saito needs positive values"
    if isinstance(values, Csr) and len(values.data) < len(values) * values.dims:
        row = int(np.argmax(np.diff(values.indptr) < values.dims))
        before = first_below(least, values[:row], first_row, need)
        return before or first_below(least, values[row : row + 1].dense(), first_row + row, need)
    return first_below(least, values, first_row, need)


def first_below(least: float, values: Array | Csr, first_row: int, need: str) -> str | None:
    csr = csr_view(values)
    if not len(csr.data) or csr.data.min() >= least:
        return None
    at = int(np.argmax(csr.data < least))
    row = int(np.searchsorted(csr.starts, at, "right")) - 1
    column = csr.columns[at if csr.sparse else at - csr.starts[row]]
    return f"{csr.data[at]:g} at row {first_row + row}, column {column}; {need}"


def check_for_kl(info: RowsInfo, magnitudes: Magnitudes) -> None:
    if 0 < info.values.largest < SMALLEST_VALUE:
        raise LimitError(
            f"values of at most {info.values.largest:.3g} are too small for kl; scale the data up"
        )


def check_for_itakura_saito(info: RowsInfo, magnitudes: Magnitudes) -> None:
    weight = 1.0 if info.weights is None else max(info.weights.largest, 1.0)
    total = magnitudes.largest / magnitudes.smallest * info.dims * info.rows * weight
    if magnitudes.smallest < SMALLEST_VALUE or total > LARGEST_RATIO_SUM:
        raise LimitError(
            f"values from {magnitudes.smallest:.3g} to {magnitudes.largest:.3g} "
            "take itakura_saito beyond float64"
        )


def any_points(points: Array, fallback: Array) -> Array:
    return np.require(points, fallback.dtype, ("C", "A"))


def unit_points(points: Array, fallback: Array) -> Array:
    points = any_points(points, fallback)
    out = np.empty_like(points)
    normalize(points, out.reshape(-1))
    if not_zero(out, 0):
        lost = ~out.any(axis=1)
        out[lost] = fallback[lost]
    return out


def not_negative_points(points: Array, fallback: Array) -> Array:
    return _at_least(0.0, points, fallback)


def positive_points(points: Array, fallback: Array) -> Array:
    return _at_least(float(np.finfo(fallback.dtype).smallest_subnormal), points, fallback)


def _at_least(least: float, points: Array, fallback: Array) -> Array:
    points = any_points(points, fallback)
    return points if points.min() >= least else np.where(points >= least, points, fallback)


def _runs_with_weight(weights: Array) -> list[list[int]]:
    """The start and stop of each run of rows that have weight."""
    edges = np.flatnonzero(np.diff(weights > 0, prepend=False, append=False))
    runs: list[list[int]] = edges.reshape(-1, 2).tolist()
    return runs


@dataclass(frozen=True)
class FirstFault:
    domain: Domain
    dims: int
    weighted_only: bool = False  # a row without weight may lie outside the domain

    def run(self, shard: Shard) -> Steps[str | None]:
        if self.domain is not_zero and shard.source.at_unit_length():
            return None
        faults: dict[int, str] = {}

        def look(block: Block, start: int, _: int) -> None:
            values = block.values
            if isinstance(values, Csr):  # a sparse block may be narrower than the whole
                values = Csr(values.data, values.indices, values.indptr, self.dims)
            first = shard.first_row + start
            fault = self.domain(values, first)
            if fault and self.weighted_only and block.weights is not None:
                found = (self.domain(values[a:b], first + a) for a, b in _runs_with_weight(block.weights))
                fault = next(filter(None, found), None)
            if fault:
                faults[start] = fault

        yield from shard.scan(look, ROW_SECONDS + row_size(shard.info) * VALUE_SECONDS)
        return faults[min(faults)] if faults else None

    def merge(self, first: str | None, second: str | None) -> str | None:
        return first or second
