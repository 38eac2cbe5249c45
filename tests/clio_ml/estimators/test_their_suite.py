"""The installed scikit-learn's own tests, with our classes and functions in place of theirs."""

import os
import re
import subprocess
import sys

from tests.serving import ROOT

SWAP = """
import sys, pytest, sklearn.cluster, sklearn.mixture
from clio_ml import estimators
sklearn.mixture.GaussianMixture = estimators.GaussianMixture
import sklearn.mixture.tests.test_gaussian_mixture  # it keeps their KMeans, as a reference
for name in "KMeans", "MiniBatchKMeans", "k_means", "kmeans_plusplus":
    setattr(sklearn.cluster, name, getattr(estimators, name))
sys.exit(pytest.main(sys.argv[1:]))
"""
SUITES = (
    "sklearn.cluster.tests.test_k_means",
    "sklearn.mixture.tests.test_gaussian_mixture",
    "sklearn.mixture.tests.test_mixture",
)
# We have no array API. The rest reach into scikit-learn's private attributes, functions and loops.
NOT_OURS = (
    "array_api",
    "does_not_estimate_gaussian_parameters",
    "test_sample_weight_init",
    "test_sample_weight_zero",
    "test_kmeans_tol_scaled_by_mean_feature_variance",
    "test_kmeans_blas_limited_in_openmp_loop",
)
OURS = " and ".join(f"not {name}" for name in NOT_OURS)


def test_scikit_learns_own_tests_pass(tmp_path):
    flags = "-q", "-p", "no:cacheprovider", "-c", os.devnull, "-k", OURS
    ran = subprocess.run(
        [sys.executable, "-c", SWAP, *flags, "--pyargs", *SUITES],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout[-4000:]
    assert int(re.search(r"(\d+) passed", ran.stdout)[1]) > 300
