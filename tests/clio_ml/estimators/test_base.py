import os
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from chimod_server.passes.shard import Shard
from clio_ml.estimators import BisectingKMeans, KMeans, KMedoids

X = np.random.default_rng(0).normal(size=(60, 3))


@pytest.mark.parametrize("kind", [KMeans, BisectingKMeans, KMedoids])
def test_centres_that_are_set_by_hand_predict(kind):
    estimator = kind(3)
    estimator.cluster_centers_ = X[:3].copy()
    distances = np.linalg.norm(X[:, None] - X[:3], axis=2)
    assert np.array_equal(estimator.predict(X), distances.argmin(axis=1))
    assert estimator.transform(pd.DataFrame(X)) == pytest.approx(distances)
    estimator.cluster_centers_[:] = X[2::-1]
    assert np.array_equal(estimator.predict(X), 2 - distances.argmin(axis=1))


@pytest.mark.parametrize(
    "rows",
    [
        X,
        X.tolist(),
        (X * 9).astype(np.int8),
        sp.csr_array(X),
        pd.DataFrame(X),
        pd.DataFrame(X).astype({1: int}),
    ],
    ids=type,
)
def test_the_warning_filters_are_never_swapped(monkeypatch, rows):
    """Threads that swap them and put them back in another order leave them changed for good."""
    KMeans(3).fit(rows).predict(rows)  # compiles
    with monkeypatch.context() as patch:
        patch.setattr(warnings, "catch_warnings", None)
        assert len(KMeans(3, init=X[:3]).fit(rows).predict(rows)) == len(X)


def test_too_few_clusters_give_one_warning():
    with pytest.warns(ConvergenceWarning) as caught:
        KMeans(3).fit(np.ones((5, 2)))
    assert len(caught) == 1


def test_rounding_that_merges_rows_is_refused():
    with pytest.raises(ValueError, match="rounding to float64"):
        KMeans(3).fit(2**60 + np.array([[0], [50], [100]]))


def test_ragged_vectors_are_named():
    with pytest.raises(ValueError, match="row 1 has 1 values, but row 0 has 2"):
        KMeans(1).fit(pd.Series([[1.0, 2.0], [3.0]]))


def test_narrow_sparse_rows_compute_as_float32():
    assert KMeans(2).fit(sp.coo_array((X * 9).astype(np.int8))).cluster_centers_.dtype == np.float32


def test_thread_limits_are_obeyed(monkeypatch):
    made, original = [], Shard.__init__
    monkeypatch.setattr(Shard, "__init__", lambda *given: (original(*given), made.append(given[0]))[0])
    rows = np.random.default_rng(0).normal(size=(20_000, 3))
    with threadpool_limits(1):
        estimator = KMeans(3, max_iter=2).fit(rows)
        estimator.predict(rows), estimator.transform(rows), estimator.score(rows)
    assert {shard.threads for shard in made} == {1}


def test_a_column_of_vectors_is_rows():
    estimator = KMeans(3, init="auto").fit(pd.DataFrame({"embedding": list(X)}))
    assert estimator.n_features_in_ == 3
    assert np.array_equal(estimator.predict(pd.Series(list(X))), estimator.labels_)


@pytest.mark.parametrize("far", [999_999, 9_999])
def test_one_far_row_does_not_end_a_default_fit(far):
    rows = np.append(np.random.default_rng(0).lognormal(size=(5000, 2)), [[far, 1]], axis=0)
    default, converged = (KMeans(12, random_state=0, **more).fit(rows) for more in ({}, {"tol": 0}))
    assert default.inertia_ < 1.01 * converged.inertia_
    assert np.array_equal(default.labels_, default.predict(rows))


WITHOUT_POSIX = """
import os, signal, sys
import grpc, numpy as np, sklearn.cluster
del os.getuid, os.register_at_fork, os.sysconf, signal.SIGHUP
sys.modules["fcntl"] = None
from clio_client import KMeansClient
from clio_ml.estimators import KMeans
X = np.random.default_rng(0).normal(size=(60, 3))
fitted = KMeans(3, server=sys.argv[1]).fit(X)
assert np.array_equal(fitted.predict(X), fitted.labels_)
assert np.allclose(fitted.transform(X), np.linalg.norm(X[:, None] - fitted.cluster_centers_, axis=2))
assert np.isclose(fitted.score(X, sample_weight=2), -2 * fitted.inertia_)
assert KMeansClient().status().modules
"""


def test_a_server_does_the_work_where_there_is_no_posix(server):
    subprocess.run(
        [sys.executable, "-c", WITHOUT_POSIX, server.address], env=os.environ | server.env, check=True
    )
