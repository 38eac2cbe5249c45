"""The numerical contract in plain NumPy: slow, and easy to check by eye."""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from chimod_server.modules.ml_kmeans import limits
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.resources import Resources
from clio_client.contract.blocks import Array, Csr
from clio_client.contract.params import KMeansParams
from clio_client.contract.results import KMeansResult

CELLS = 1 << 18  # distances held at once


def checked_reference(values: Array | Csr, init_centroids: Any, iters: int) -> KMeansResult:
    """`reference`, for any rows and centroids that a real fit accepts."""
    source = ArraySource(values, None, Resources())
    flat = len(init_centroids) and np.isscalar(next(iter(init_centroids)))
    k = max(1, len(init_centroids) // (source.info.dims if flat else 1))
    params = KMeansParams(k, iters, init_centroids=init_centroids)
    assert params.init_centroids is not None
    limits.check_size(source.info, k)
    start = limits.given_centroids(params.init_centroids, source.info, "init_centroids")
    with source.pin(0, source.info.rows) as block:
        return reference(block.array, start, iters)


def reference(rows: Array, init_centroids: Array, iters: int) -> KMeansResult:
    """Euclidean Lloyd on float32 or float64 rows that have been checked."""
    centroids = np.array(init_centroids, rows.dtype)
    counts = np.zeros(len(centroids), np.int64)
    for _ in range(iters):
        labels, _ = _nearest(rows, centroids)
        counts = np.bincount(labels, minlength=len(centroids))
        for cluster in np.flatnonzero(counts):
            centroids[cluster] = [_exact_mean(column.tolist()) for column in rows[labels == cluster].T]
    labels, squares = _nearest(rows, centroids)
    return KMeansResult(
        centers=centroids,
        counts=counts if iters else np.bincount(labels, minlength=len(centroids)),
        objective=math.fsum(squares),
        iterations=iters,
        stop_reason="iters",
        labels=labels,
        distances=np.sqrt(squares),
    )


def _nearest(rows: Array, centroids: Array) -> tuple[Array, Array]:
    labels, squares = np.empty(len(rows), np.int32), np.empty(len(rows))
    step = max(1, CELLS // len(centroids))
    for start in range(0, len(rows), step):
        some = slice(start, start + step)
        table = np.zeros((len(rows[some]), len(centroids)))
        for ours, theirs in zip(rows[some].T, centroids.T, strict=True):
            table += np.square(np.subtract.outer(ours, theirs, dtype=np.float64))
        labels[some], squares[some] = table.argmin(axis=1), table.min(axis=1)
    return labels, squares


def _exact_mean(values: list[float]) -> float:
    count, total = len(values), Fraction()
    while rounded := math.fsum(values):  # take out what fsum can say until nothing is left
        total += Fraction(rounded)
        values.append(-rounded)
    return float(total / count)
