"""K-medoids as a scikit-learn estimator."""

from typing import Any

import numpy as np

from clio_client import KMeansResult, KMedoidsParams, KMedoidsResult
from clio_client.contract.blocks import Array, compute_dtype
from clio_client.contract.inputs import whole_block
from clio_client.contract.kmedoids import PRECOMPUTED, column_marks
from clio_ml.estimators._base import Clusterer


class KMedoids(Clusterer):
    """K-medoids by FasterPAM's swaps: each centre is one of the rows, and distances are not squared.

    Parameters
    ----------
    n_clusters : int
    metric : {"euclidean", "cityblock", "manhattan", "cosine", "precomputed"}
        With "precomputed", X holds each row's distances to the rows that are or were fitted.
    init : array of n_clusters row positions, or None for a random start
    n_init, sample_rows : int or None
        As in `KMedoidsParams`.
    max_iter : int
        Most sweeps over the candidates.
    random_state : int, RandomState or None
    server : str or None
        The address of a server to fit and predict on.

    Attributes
    ----------
    cluster_centers_, labels_, inertia_, n_iter_, n_features_in_, feature_names_in_
    medoid_indices_ : the positions of the medoids
    sample_rows_ : the number of rows that were searched, or None if all were
    """

    _module = KMedoidsParams.module

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        metric: str = "euclidean",
        init: Any = None,
        n_init: int | None = None,
        max_iter: int = KMedoidsParams.iters,
        sample_rows: int | None = None,
        random_state: Any = None,
        server: str | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.metric = metric
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.sample_rows = sample_rows
        self.random_state = random_state
        self.server = server

    def transform(self, X: Any) -> Array:
        """Each row's distance to every medoid, as (rows, n_clusters)."""
        if self.metric != PRECOMPUTED:
            return super().transform(X)
        self._prediction(X)  # refuses what `predict` would
        distances = whole_block(self._rows(X)).array[:, self.medoid_indices_]
        return np.maximum(distances, 0, dtype=compute_dtype(distances.dtype))

    def _result(self, X: Any, weights: Any) -> KMeansResult:
        params = self._params(
            KMedoidsParams,
            X,
            metric=self._metric(),
            init_rows=self.init,
            n_init=self.n_init,
            iters=self.max_iter,
            sample_rows=self.sample_rows,
        )
        result = self._run(X, params, weights)
        assert isinstance(result, KMedoidsResult)
        self.medoid_indices_, self.sample_rows_ = result.medoids, result.sample_rows
        return result

    def _centers(self) -> Array:
        if self.metric != PRECOMPUTED:
            return super()._centers()
        return column_marks(self.medoid_indices_, self.n_features_in_)

    def _metric(self) -> str:
        return "cityblock" if self.metric == "manhattan" else self.metric

    def _costs(self, distances: Array) -> Array:
        return distances

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        given = tags.input_tags
        given.pairwise = given.positive_only = self.metric == PRECOMPUTED
        given.sparse = not given.pairwise
        return tags
