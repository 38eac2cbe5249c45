"""The numerical contract, in Python's own numbers. It shares no code with the product."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np


class Expected(NamedTuple):
    centers: np.ndarray
    counts: np.ndarray
    objective: float
    labels: np.ndarray
    distances: np.ndarray
    moved: list


def nearest(rows, centers):
    """Labels and squared distances. `accumulate` adds strictly in order."""
    rows, centers = rows.astype(np.float64), centers.astype(np.float64)
    table = np.stack([np.add.accumulate((rows - center) ** 2, axis=1)[:, -1] for center in centers], axis=1)
    return table.argmin(axis=1), table.min(axis=1)


def exact_sum(values):
    ratios = (value.as_integer_ratio() for value in values.tolist())
    return Fraction(sum(top << (1075 - bottom.bit_length()) for top, bottom in ratios), 2**1074)


def fit(rows, init_centroids, iters, weights=None):
    centers = np.array(init_centroids, rows.dtype)
    weights = np.ones(len(rows)) if weights is None else weights
    terms = rows.astype(np.float64) * weights[:, None]
    labels, moved = np.full(len(rows), -1), []
    for _ in range(iters):
        before, labels = labels, nearest(rows, centers)[0]
        moved.append(int((labels != before).sum()))
        for cluster in np.unique(labels):
            if mass := Fraction(math.fsum(weights[labels == cluster])):
                centers[cluster] = [float(exact_sum(column) / mass) for column in terms[labels == cluster].T]
    last, (labels, squares) = labels, nearest(rows, centers)
    counts = np.bincount(last if iters else labels, minlength=len(centers))
    return Expected(centers, counts, math.fsum(squares * weights), labels, np.sqrt(squares), moved)


def assert_same(result, expected):
    assert result.centers.dtype == expected.centers.dtype
    assert result.centers.tobytes() == expected.centers.tobytes()
    assert result.counts.tolist() == expected.counts.tolist()
    assert result.objective == expected.objective
    if result.labels is not None:
        assert result.labels.tolist() == expected.labels.tolist()
        assert result.distances.tobytes() == expected.distances.tobytes()
