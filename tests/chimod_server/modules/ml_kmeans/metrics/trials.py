"""Fitting under a metric straight through the module, and holding the result against its formula."""

import numpy as np
import scipy.sparse

from clio_client.contract.inputs import in_place
from tests import oracle
from tests.chimod_server.modules.ml_kmeans.cases import shard_of
from tests.chimod_server.modules.ml_kmeans.metrics import formulas
from tests.chimod_server.modules.scattered import Scattered, run

METRICS = ("euclidean", "cosine", "cityblock", "kl", "itakura_saito")


def fit(metric, rows, k, iters, weights=None, sparse=False, resources=None, scattered=False, **options):
    """From the first k rows, unless `options` give centroids."""
    rows = scipy.sparse.csr_array(rows) if sparse else rows
    held = Scattered(rows, weights) if scattered else shard_of(*in_place(rows, weights), resources)
    start = {} if "init_centroids" in options else {"init_rows": np.arange(k)}
    return run(held, k=k, iters=iters, metric=metric, **start | options)[0]


def check(metric, rows, k, iters, weights=None, sparse=False, center=None, **how):
    result = fit(metric, rows, k, iters, weights, sparse, center=center, **how)
    oracle.assert_same(result, formulas.fit(metric, rows, rows[:k], iters, weights, sparse, center))
    return result


def in_domain(metric, rows):
    if metric == "cosine":
        rows[~rows.any(axis=1), 0] = 1
    if metric == "itakura_saito":
        rows[rows == 0] = 1
    return np.abs(rows) if metric in ("kl", "itakura_saito") else rows + 0  # sparse rows have no -0.0


def weights_of(kind, n, seed=0):
    rng = np.random.default_rng(seed)
    kinds = {
        "whole": rng.integers(4, size=n),
        "tenths": rng.integers(4, size=n) * 0.1,
        "equal": np.full(n, 0.1),
        "real": rng.exponential(size=n),
        "wild": 10 ** rng.uniform(-30, 30, n),
    }
    return kind and np.concatenate([[0.1 if kind == "equal" else 1.0], kinds[kind][1:]])
