"""What `ml_kmeans` refuses before doing any work, and the memory that it cannot do without."""

from __future__ import annotations

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.limbs import limbs_for
from chimod_server.passes.rows import RowsInfo
from clio_client.contract.blocks import MAX_CENTROID_VALUES, Array
from clio_client.contract.checks import check_width
from clio_client.errors import DataError, LimitError, ParamsError

LARGEST_TOTAL = 1.7e308
LARGEST_TERM = 1e280  # of a sum: splitting it into limbs takes some room above it
SMALLEST_SPREAD = 1.5e-154  # whose square is the smallest normal float64


def check_size(info: RowsInfo, k: int) -> None:
    if k > info.rows:
        raise ParamsError(f"k={k} is more than the number of rows, {info.rows}")
    if k * info.dims > MAX_CENTROID_VALUES:
        raise LimitError(
            f"k x dims is {k * info.dims:,} ({k} x {info.dims}); the limit is {MAX_CENTROID_VALUES:,}"
        )


def check_range(info: RowsInfo, centroids: Array | None = None) -> None:
    """Refuse magnitudes at which float64 distances or sums stop meaning anything."""
    largest = info.values.largest
    weight = 1.0 if info.weights is None else info.weights.largest
    if weight == 0:
        raise DataError("all the weights are zero")
    gap = largest + max(largest, 0.0 if centroids is None else float(np.abs(centroids).max()))
    if (
        gap * gap * info.dims * info.rows * max(weight, 1.0) > LARGEST_TOTAL
        or weight * max(largest, 1.0) > LARGEST_TERM
    ):
        weighted = "" if info.weights is None else f" with weights up to {weight:.3g}"
        raise LimitError(
            f"values up to {gap - largest:.3g}{weighted} would overflow float64 in squared distances "
            "or their sums; scale the data down"
        )
    if 0 < gap < SMALLEST_SPREAD:
        raise LimitError(f"values of at most {largest:.3g} underflow float64 when squared; scale the data up")


def given_centroids(centroids: Array, info: RowsInfo, what: str) -> Array:
    """The caller's centroids in the rows' type."""
    check_width(centroids.shape[1])
    if centroids.shape[1] != info.dims and info.nonzeros is None:  # sparse rows go on in zeros
        raise DataError(
            f"{what} has {centroids.shape[1]} columns (shape {centroids.shape}), but the data has {info.dims}"
        )
    if float(np.abs(centroids).max()) > float(np.finfo(info.dtype).max):
        raise DataError(f"{what} has values too large for the data's type, {info.dtype}")
    return np.require(centroids, info.dtype, ("C", "A"))


def least_memory(info: RowsInfo, k: int) -> int:
    """Centroids (old, new, best, and the filters' three forms), one worker's sums, and scratch space."""
    limbs = len(limbs_for(info)[0].magic)
    padding = 16 if info.nonzeros is None else 0
    return (k + padding) * (info.dims + 8) * (6 * info.dtype.itemsize + 8 * limbs) + (2 << 20)
