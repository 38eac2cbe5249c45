"""What `ml_kmeans` refuses before doing any work, and the memory that it cannot do without."""

import math

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.assigner import Evaluation
from chimod_server.modules.ml_kmeans.kernels.sparse.assigner import table_bytes
from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from chimod_server.modules.ml_kmeans.metrics.prepare import Prepared, prepare
from chimod_server.numerics.limbs import limbs_for
from chimod_server.numerics.ranges import Ranges
from chimod_server.passes.rows import Rows
from chimod_server.passes.source import Magnitudes, RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import MAX_CENTROID_VALUES, Array
from clio_client.contract.checks import check_width
from clio_client.errors import DataError, LimitError, ParamsError

LARGEST_TOTAL = 1.7e308
LARGEST_TERM = 1e290  # of a sum: splitting it into limbs takes some room above it
SMALLEST_TERM = 2.0**-1022  # below it, a value times a weight loses digits
SMALLEST_WEIGHT, LIGHT_WEIGHT = 1e-280, 1e-30  # of the heaviest row
CENTROID_COPIES = 8  # the start, old, new and best ones, a result's, and the filters' three forms
GIVEN_COPIES = 6  # where the caller gives the start, which is then counted with the call
MOST_ACCUMULATED = 2**31
SMALLEST_SPREAD = 1.5e-154  # whose square is the smallest normal float64
ORDINARY = Magnitudes(largest=1e38, smallest=1e-130)


def check_size(info: RowsInfo, k: int) -> None:
    if k > info.rows:
        raise ParamsError(f"k={k} is more than the number of rows, {info.rows}")
    if k * info.dims > MAX_CENTROID_VALUES:
        raise LimitError(
            f"k x dims is {k * info.dims:,} ({k} x {info.dims}); the limit is {MAX_CENTROID_VALUES:,}"
        )


def check_positions(info: RowsInfo, init_rows: Array | None) -> None:
    if init_rows is not None and (last := init_rows.max()) >= info.rows:
        raise ParamsError(f"init_rows has position {last}, but there are {info.rows} rows")


def check_accumulated(info: RowsInfo) -> None:
    """For a method that adds all the rows to one accumulator, whose digits would overflow."""
    if info.rows > MOST_ACCUMULATED:
        raise LimitError(
            f"there are {info.rows:,} rows; this method takes {MOST_ACCUMULATED:,}, k-means more"
        )


def check_terms(info: RowsInfo) -> None:
    """Refuse values and weights that cannot be summed."""
    weight = 1.0 if info.weights is None else info.weights.largest
    if not weight:
        raise DataError("all the weights are zero")
    if max(info.values.largest, 1.0) * max(weight, 1.0) > LARGEST_TERM:
        raise _overflow(f"values up to {info.values.largest:.3g}", info)


def prepared(rows: Rows, metric: Metric, centroids: Array | None, fitting: bool = True) -> Steps[Prepared]:
    """The rows and the caller's centroids, checked and in the form that the metric works with."""
    what = "init_centroids" if fitting else "the model"
    if centroids is not None:
        centroids = given_centroids(centroids, rows.info, what)
    check_terms(rows.info)
    ready = yield from prepare(rows, metric, centroids, what, fitting)
    yield from check_range(ready.rows, ready.centroids, summed=fitting)
    return ready


def check_range(rows: Rows, centroids: Array | None = None, summed: bool = True) -> Steps[None]:
    """Refuse rows whose float64 distances stop meaning anything, or whose sums do if they are `summed`."""
    info = rows.info
    if summed and info.weights:
        _check_light_weights(info.values, info.weights.largest)
    terms = max(info.rows * (info.weights.largest if info.weights else 1.0), 1.0) if summed else 1.0
    largest = max(info.values.largest, 0.0 if centroids is None else _largest(centroids))
    smallest = min(info.values.smallest, largest or math.inf)
    # Magnitudes clear nearly all data without a pass: distinct values differ by a part in 2**53 or more.
    if 4 * largest * largest * info.dims * terms < LARGEST_TOTAL and smallest > SMALLEST_SPREAD * 2**53:
        return
    low, high = yield from rows.run(Ranges())
    if centroids is not None:
        low, high = np.minimum(low, centroids.min(axis=0)), np.maximum(high, centroids.max(axis=0))
    with np.errstate(over="ignore"):
        spreads = high - low
    widest = float(spreads.max())
    diagonal = math.hypot(*spreads.tolist())
    if diagonal * diagonal * terms > LARGEST_TOTAL:
        raise _overflow(f"values up to {widest:.3g} apart", info)
    if 0 < widest < SMALLEST_SPREAD:
        raise LimitError(
            f"the values are at most {widest:.3g} apart, which underflows float64 when squared; "
            "scale the data up"
        )


def is_ordinary(values: Magnitudes, centroids: Array) -> bool:
    """Whether a small table of these values, without weights, surely passes every check of ranges here."""
    in_range = ORDINARY.smallest < values.smallest <= values.largest < ORDINARY.largest
    return in_range and (centroids.itemsize <= 4 or _largest(centroids) < ORDINARY.largest)


def _check_light_weights(values: Magnitudes, heaviest: float) -> None:
    """Under ordinary weights only the largest values count, as larger weights would not save the others."""
    if heaviest < SMALLEST_WEIGHT:
        raise LimitError(f"weights of at most {heaviest:.3g} underflow float64 in sums; scale the weights up")
    value = values.smallest if heaviest < LIGHT_WEIGHT else values.largest
    if 0 < value < SMALLEST_TERM / heaviest:
        raise LimitError(
            f"values of {value:.3g} times weights of at most {heaviest:.3g} underflow float64; "
            "scale the weights up"
        )


def _overflow(values: str, info: RowsInfo) -> LimitError:
    weighted = "" if info.weights is None else f" with weights up to {info.weights.largest:.3g}"
    return LimitError(
        f"{values}{weighted} would overflow float64 in squared distances or sums; scale the data down"
    )


def _largest(values: Array) -> float:
    return max(float(values.max()), -float(values.min()))


def given_centroids(centroids: Array, info: RowsInfo, what: str) -> Array:
    """The caller's centroids in the rows' type."""
    check_width(centroids.shape[1])
    if centroids.shape[1] != info.dims and (info.nonzeros is None or info.fixed_width):
        raise DataError(
            f"{what} has {centroids.shape[1]} columns (shape {centroids.shape}), but the data has {info.dims}"
        )
    if centroids.itemsize > info.dtype.itemsize and _largest(centroids) > float(np.finfo(info.dtype).max):
        raise DataError(f"{what} has values too large for the data's type, {info.dtype}")
    return np.require(centroids, info.dtype, ("C", "A"))


def cluster_warnings(measure: Evaluation) -> tuple[str, ...]:
    found, k = np.count_nonzero(measure.counts), len(measure.counts)
    if found == k:
        return ()
    cause = (
        'the others have no rows; try on_empty="farthest"'
        if measure.objective
        else "there are no more distinct rows"
    )
    return (f"only {found} {'cluster exists' if found == 1 else 'clusters exist'}, not k={k}: {cause}",)


def least_memory(info: RowsInfo, k: int, copies: int = CENTROID_COPIES) -> int:
    """Centroids, one thread's sums, and scratch space."""
    limbs = len(limbs_for(info)[0].magic)
    padding = 16 if info.nonzeros is None else 0
    return (k + padding) * (info.dims + 8) * (copies * info.dtype.itemsize + 8 * limbs) + (2 << 20)


def model_memory(centroids: Array) -> int:
    """The least that predicting needs, which may meet sparse rows."""
    return 4 * centroids.nbytes + table_bytes(*centroids.shape) + (2 << 20)
