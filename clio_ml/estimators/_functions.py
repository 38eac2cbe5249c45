"""The functions of `sklearn.cluster` that belong to k-means."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_array

from clio_client import KMeansParams
from clio_client.contract.blocks import Array
from clio_client.errors import ParamsError
from clio_ml.estimators._base import _weights
from clio_ml.estimators._kmeans import KMeans


def k_means(
    X: Any, n_clusters: int, *, sample_weight: Any = None, return_n_iter: bool = False, **options: Any
) -> tuple[Any, ...]:
    """The centres, labels and inertia, and with `return_n_iter` the iterations. `options` are `KMeans`'."""
    fitted = KMeans(n_clusters, **options).fit(X, sample_weight=sample_weight)
    found = fitted.cluster_centers_, fitted.labels_, fitted.inertia_
    return (*found, fitted.n_iter_) if return_n_iter else found


def kmeans_plusplus(
    X: Any,
    n_clusters: int,
    *,
    sample_weight: Any = None,
    x_squared_norms: Any = None,
    random_state: Any = None,
    n_local_trials: int | None = None,
) -> tuple[Array, Array]:
    """Centres drawn by greedy k-means++, and their positions in X.

    `x_squared_norms` and `n_local_trials` are accepted, but without effect.
    """
    estimator = KMeans(n_clusters, random_state=random_state)
    if hasattr(X, "tocsr"):
        X = check_array(X, accept_sparse="csr", accept_large_sparse=False, ensure_all_finite=False)
    X = estimator._rows(X, reset=True)
    if x_squared_norms is not None and len(x_squared_norms) != X.shape[0]:
        raise ParamsError(
            f"The length of x_squared_norms {len(x_squared_norms)} should be equal to "
            f"the length of n_samples {X.shape[0]}."
        )
    weights = _weights(sample_weight, X)
    start = estimator._run(X, estimator._params(KMeansParams, X, init="kmeans++", iters=0), weights)
    assert start.labels is not None
    # A centre is a row, at no distance from it. Of equal rows, one that has weight is named.
    is_center = start.distances == 0
    if weights is not None:
        is_center &= np.asarray(weights) > 0
    rows = np.flatnonzero(is_center)
    labels, firsts = np.unique(start.labels[rows], return_index=True)
    positions = np.full(n_clusters, rows[firsts[0]])  # if distinct rows run out, the first is repeated
    positions[labels] = rows[firsts]
    return np.require(start.centers, requirements="W"), positions
