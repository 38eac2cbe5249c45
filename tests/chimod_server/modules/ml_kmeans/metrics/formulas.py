"""The formulas of docs/metrics.md on dense NumPy arrays. They share no code with the product."""

import math
from fractions import Fraction

import numpy as np

from tests.oracle import Expected, exact_sum

FLOOR = 2.0**-500
SHORT = 4096


def in_order(terms):
    return np.add.accumulate(terms, axis=1)[:, -1]


def unit(vectors):
    wide = vectors.astype(np.float64)
    wide[in_order(wide * wide) < 2.0**-900] *= 2.0**600
    squares = in_order(wide * wide)
    slack = 2.0**-21 if vectors.dtype == np.float32 else (np.count_nonzero(wide, axis=1) + 4) * 2.0**-52
    squares[(abs(squares - 1) <= slack) | (squares == 0)] = 1
    return (wide / np.sqrt(squares)[:, None]).astype(vectors.dtype)


def bregman_terms(metric, x, c):
    x, c = np.maximum(x, FLOOR), np.maximum(c, FLOOR)
    m, e = np.frexp(x / c)
    m, e = np.where(m < math.sqrt(0.5), (2 * m, e - 1), (m, e))
    s = np.where(e == 0, (x - c) / (x + c), (m - 1) / (m + 1))
    tail = s * s * (2 / 21)
    for odd in (19, 17, 15, 13, 11, 9, 7, 5, 3):
        tail = (tail + 2 / odd) * (s * s)
    tail *= s
    log = e * 0.6931471805599453 + (2 * s + tail)
    if metric == "kl":
        return np.where(e == 0, s * (x - c) + x * tail, x * log - (x - c))
    return np.where(e == 0, s * (x - c) / c - tail, x / c - 1 - log)


def distances(metric, rows, center, split):
    x, c = rows.astype(np.float64), center.astype(np.float64)
    if metric in ("kl", "itakura_saito"):
        terms, absent, split = bregman_terms(metric, x, c), c, True
    else:
        terms, absent = (abs(x - c), abs(c)) if metric == "cityblock" else ((x - c) ** 2, c * c)
    if not split:
        return in_order(terms)
    return in_order(np.where(x != 0, terms, 0)) + [math.fsum(absent[row == 0].tolist()) for row in x]


def nearest(metric, rows, centers, sparse):
    split = sparse and np.count_nonzero(centers, axis=1).max() > SHORT
    return np.argmin([distances(metric, rows, center, split) for center in centers], axis=0)


def median(values, weights):
    if len(set(weights.tolist())) == 1:
        return np.median(values.astype(np.float64), axis=0) + 0.0
    ratios = [Fraction(weight) for weight in weights.tolist()]
    scale = max(ratio.denominator for ratio in ratios)
    whole, out = np.array([int(ratio * scale) for ratio in ratios], object), []
    for column in values.astype(np.float64).T:
        order = np.argsort(column)
        doubled = 2 * np.cumsum(whole[order])
        low, high = np.argmax(doubled >= whole.sum()), np.argmax(doubled > whole.sum())
        out.append((column[order[low]] + column[order[high]]) / 2 + 0.0)
    return out


def mean(values, weights):
    mass, terms = Fraction(math.fsum(weights)), values.astype(np.float64) * weights[:, None]
    return [float(exact_sum(column[column != 0]) / mass) for column in terms.T]


def fit(metric, rows, start, iters, weights=None, sparse=False, center=None):
    rows, centers = (unit(rows), unit(start)) if metric == "cosine" else (rows, start.copy())
    middle = median if (center or ("median" if metric == "cityblock" else "mean")) == "median" else mean
    weights = np.ones(len(rows)) if weights is None else weights
    for _ in range(iters):
        labels = nearest(metric, rows, centers, sparse)
        for cluster in np.unique(labels[weights > 0]):
            point = np.array([middle(rows[labels == cluster], weights[labels == cluster])], rows.dtype)
            if metric != "cosine" or point.any():
                centers[cluster] = unit(point) if metric == "cosine" else point
    counts = np.bincount(labels, minlength=len(centers))
    labels, own = nearest(metric, rows, centers, sparse), np.empty(len(rows))
    for cluster in np.unique(labels):
        own[labels == cluster] = distances(metric, rows[labels == cluster], centers[cluster], sparse)
    share = 0.5 if metric == "cosine" else 1
    reported = np.sqrt(own) if metric == "euclidean" else own * share
    return Expected(centers, counts, math.fsum(own * weights) * share, labels, reported, [])
