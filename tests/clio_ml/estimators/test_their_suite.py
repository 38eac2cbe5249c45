"""The installed scikit-learn's own k-means tests, with our class in place of theirs."""

import os
import re
import subprocess
import sys

from tests.serving import ROOT

SWAP = """
import sys, pytest, sklearn.cluster
from clio_ml.estimators import KMeans
sklearn.cluster.KMeans = KMeans
sys.exit(pytest.main(sys.argv[1:]))
"""
# Another class's tests, and those that reach into scikit-learn's private attributes and loops.
NOT_OURS = (
    "minibatch",
    "test_sample_weight_init",
    "test_sample_weight_zero",
    "test_kmeans_tol_scaled_by_mean_feature_variance",
    "test_kmeans_blas_limited_in_openmp_loop",
)
OURS = " and ".join(f"not {name}" for name in NOT_OURS)


def test_scikit_learns_own_tests_pass(tmp_path):
    flags = "-q", "-p", "no:cacheprovider", "-k", OURS, "--pyargs", "sklearn.cluster.tests.test_k_means"
    ran = subprocess.run(
        [sys.executable, "-c", SWAP, "-c", os.devnull, *flags],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout[-4000:]
    assert int(re.search(r"(\d+) passed", ran.stdout)[1]) > 150
