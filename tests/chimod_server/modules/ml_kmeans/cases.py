"""Inputs that try the numerical contract. Every device is run over `CASES`."""

from typing import NamedTuple

import numpy as np

from chimod_server.module import FitContext
from chimod_server.modules.ml_kmeans import MODULE
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.resources import Resources
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import finish
from clio_client.contract.params import KMeansParams

KINDS = ("noise", "blobs", "ties", "duplicates", "bisectors", "outlier", "mixed scales", "tight blobs")


def rows_of(kind, n, dims, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(n, dims))
    centers = rng.normal(size=(5, dims))[rng.integers(5, size=n)]
    if kind == "blobs":
        rows += 3 * centers
    elif kind == "tight blobs":
        rows += 1e4 * centers
    elif kind == "ties":
        rows = rng.integers(3, size=(n, dims))
    elif kind == "duplicates":
        rows = centers
    elif kind == "bisectors":  # all but the first few rows lie almost halfway between two of those
        first, second = rng.integers(min(n, 8), size=(2, n))
        rows[8:] = ((rows[first] + rows[second]) / 2 + rows * 10 ** rng.uniform(-8, -2, (n, 1)))[8:]
    elif kind == "outlier":
        rows[min(1, n - 1)] = 1e12
    elif kind == "mixed scales":
        rows *= 10 ** rng.uniform(-12, 12, (n, dims))
    return rows.astype(dtype)


class Case(NamedTuple):
    rows: np.ndarray
    k: int
    iters: int = 3
    weights: np.ndarray | None = None


def _weights(n):
    return np.random.default_rng(1).choice([0, 0.1, 1, 3, 1e6], n)


CASES = {
    "one value": Case(rows_of("noise", 1, 1), 1),
    "one column": Case(rows_of("noise", 100, 1), 3),
    "as many centroids as rows": Case(rows_of("noise", 4, 50), 4),
    "narrow": Case(rows_of("blobs", 301, 3), 70, 6),
    "odd width": Case(rows_of("noise", 200, 17), 33),
    "wide": Case(rows_of("noise", 150, 300), 40),
    "float64": Case(rows_of("blobs", 200, 40, np.float64), 35),
    "far from the origin": Case(rows_of("blobs", 200, 32) + 1e4, 40),
    "near overflow": Case(rows_of("noise", 100, 33) * np.float32(5e37), 33),
    "subnormal": Case(rows_of("noise", 100, 33) * np.float32(1e-41), 33),
    "huge float64": Case(rows_of("noise", 100, 33, np.float64) * 1e140, 33),
    "tiny float64": Case(rows_of("noise", 100, 33, np.float64) * 1e-150, 33),
    "weights": Case(rows_of("blobs", 200, 40), 35, 3, _weights(200)),
    "float64 weights": Case(rows_of("noise", 200, 5, np.float64), 7, 3, _weights(200)),
    "bisectors in a plane": Case(rows_of("bisectors", 1000, 2), 8, 1),
    **{kind: Case(rows_of(kind, 250, 48), 34) for kind in KINDS[2:]},
}


def shard_of(rows, weights=None, resources=None):
    resources = resources or Resources()
    return Shard(ArraySource(rows, weights, resources), resources)


def fit(case, resources=None):
    """Fit from the first k rows, straight through the module."""
    shard = shard_of(case.rows, case.weights, resources)
    params = KMeansParams(case.k, case.iters, init_centroids=case.rows[: case.k])
    MODULE().admit(shard.info, params)
    try:
        return finish(MODULE().fit(shard, params, FitContext(0, labels=True)))
    finally:
        shard.close()
