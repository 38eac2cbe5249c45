"""What every estimator shares: scikit-learn's conventions, and its wording of errors and warnings."""

import numbers
import os
import warnings
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, check_random_state

from clio_client import KMeansResult, Model, Prediction
from clio_client.contract.blocks import Array, compute_dtype
from clio_client.contract.checks import check_weight_values
from clio_client.contract.inputs import check_weights, in_place
from clio_client.contract.numeric import as_array
from clio_client.contract.options import Params
from clio_client.contract.params import MAX_SEED
from clio_client.errors import ParamsError
from clio_ml.estimators._placed import FLOATS, Placed, thread_limits
lazy from chimod_server.modules.ml_kmeans import all_distances  # a server's client need not load kernels

HAS_KERNELS = hasattr(os, "register_at_fork")  # they need POSIX; elsewhere a server does all the work
THEIR_NAMES = {"k": "n_clusters", "iters": "max_iter", "seed": "random_state"}


class Clusterer(Placed, ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator, ABC):  # type: ignore[misc]
    """A subclass has these attributes as parameters, and says how to get a result."""

    n_clusters: int
    random_state: Any
    _module: ClassVar[str] = "ml_kmeans"  # predicts from centres that were set by hand

    @abstractmethod
    def _result(self, X: Any, weights: Any) -> KMeansResult:
        """Make params with `_params`, and pass them to `_run`."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster the rows of X, which is never changed. `y` is ignored."""
        X = self._rows(X, reset=True)
        result = self._result(X, _weights(sample_weight, X))
        assert result.labels is not None
        self._kind = result.metric, result.module
        self.cluster_centers_: Array = _writable(result.centers)
        self.labels_: Array = _writable(result.labels)
        self.inertia_, self.n_iter_ = result.objective, result.iterations
        if result.warnings and (found := len(np.unique(self.labels_))) < self.n_clusters:
            warnings.warn(
                f"Number of distinct clusters ({found}) found smaller than n_clusters ({self.n_clusters}). "
                "Possibly due to duplicate points in X.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Fit, and return `labels_`."""
        return self.fit(X, sample_weight=sample_weight).labels_

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Fit, and return each row's distance to every centre."""
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def predict(self, X: Any) -> Array:
        """The number of each row's nearest centre."""
        return self._prediction(X).labels

    def transform(self, X: Any) -> Array:
        """Each row's distance to every centre, as (rows, n_clusters)."""
        model, rows = self._model(), self._rows(X)
        if self.server is None or HAS_KERNELS:
            with thread_limits():
                return all_distances(model, in_place(rows)[0])
        ranked = self._predicted(model, rows, top=len(model.centers))
        distances = np.take_along_axis(ranked.distances, ranked.labels.argsort(axis=1), axis=1)
        return distances.astype(np.promote_types(compute_dtype(rows.dtype), model.centers.dtype))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the objective of these rows."""
        costs = self._costs(self._prediction(X).distances)
        if sample_weight is not None:
            weights = check_weights(_weights(sample_weight, costs), len(costs))
            check_weight_values(weights)
            costs = costs * weights
        return -float(costs.sum())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = [dtype.name for dtype in FLOATS]
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def _costs(self, distances: Array) -> Array:
        """What the objective adds for these reported distances."""
        return distances * distances if self._model().metric == "euclidean" else distances

    def _params[P: Params](self, kind: type[P], X: Any, **options: Any) -> P:
        """`k` is filled in, and `seed` unless it is given. Errors use the estimator's names for options."""
        seed = options.pop("seed", self.random_state)
        if type(seed) is not int and not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(MAX_SEED, dtype=np.int64)
        try:
            params = kind(**options, **{"k": self.n_clusters, "seed": seed})
        except ParamsError as error:
            name, _, rest = str(error).partition(" ")
            raise ParamsError(f"{THEIR_NAMES.get(name, name)} {rest}") from None
        if X.shape[0] < self.n_clusters:
            raise ParamsError(f"n_samples={X.shape[0]} should be >= n_clusters={self.n_clusters}.")
        return params

    def _model(self) -> Model:
        if not hasattr(self, "cluster_centers_"):
            check_is_fitted(self, "cluster_centers_")
        metric, module = getattr(self, "_kind", None) or (self._metric(), self._module)
        return self._kept_model(self._centers(), metric, module)

    def _centers(self) -> Array:
        return as_array(self.cluster_centers_, what="cluster_centers_")

    def _metric(self) -> str:
        return getattr(self, "metric", "euclidean")

    def _prediction(self, X: Any) -> Prediction:
        return self._predicted(self._model(), self._rows(X))


def _writable(array: Array) -> Array:
    return array if array.flags.writeable else array.copy()


def _weights(sample_weight: Any, X: Any) -> Any:
    is_number = sample_weight is not None and isinstance(sample_weight, numbers.Real)
    return np.full(X.shape[0], sample_weight) if is_number else sample_weight
