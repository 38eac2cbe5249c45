"""Fitting under a metric straight through the module, on one shard or several."""

from functools import reduce
from itertools import pairwise

import numpy as np
import scipy.sparse

from chimod_server.module import FitContext
from chimod_server.modules.ml_kmeans import MODULE
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.resources import Resources
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import finish
from clio_client.contract.inputs import in_place
from clio_client.contract.params import KMeansParams
from tests import oracle
from tests.ml_kmeans.metrics import formulas

METRICS = ("euclidean", "cosine", "cityblock", "kl", "itakura_saito")


class Shards:
    """Rows in several shards, as workers would hold them."""

    def __init__(self, values, weights, resources, count):
        self._whole = Shard(ArraySource(values, weights, resources), resources)
        self.info, self.fetch, self.shards = self._whole.info, self._whole.fetch, []
        for start, stop in pairwise(len(values) * i * i // count**2 for i in range(count + 1)):
            source = ArraySource(
                values[start:stop], None if weights is None else weights[start:stop], resources
            )
            self.shards.append(Shard(source, resources, start, self.info))

    def run(self, task):
        results = []
        for shard in self.shards:
            results.append((yield from task.run(shard)))
        return reduce(task.merge, results)

    def close(self):
        for shard in self.shards:
            shard.close()


def fit(metric, rows, k, iters, weights=None, sparse=False, resources=None, shards=1, **options):
    """From the first k rows, unless `options` give centroids."""
    values, weights = in_place(scipy.sparse.csr_array(rows) if sparse else rows, weights)
    held = Shards(values, weights, resources or Resources(), shards)
    params = KMeansParams(k, iters, metric=metric, **options).for_array()
    try:
        MODULE().admit(held.info, params)
        return finish(MODULE().fit(held, params, FitContext(0, labels=True)))
    finally:
        held.close()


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
