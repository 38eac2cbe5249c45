"""The Gaussian mixture as a scikit-learn estimator."""

import warnings
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture as TheirMixture
from sklearn.utils.validation import check_is_fitted, check_random_state

from clio_client.contract.blocks import Array, compute_dtype
from clio_client.contract.checks import check_finite
from clio_client.contract.numeric import as_array
from clio_client.contract.params import MAX_SEED
from clio_client.contract.soft import (
    COLLAPSED,
    COVARIANCES,
    MATRICES,
    GaussianMixtureParams,
    GaussianMixtureResult,
)
from clio_client.errors import DataError, ParamsError
from clio_ml.estimators._placed import Placed

STARTS = {"kmeans": None, "k-means++": "kmeans++", "random": "random", "random_from_data": "random"}
MEMBERSHIPS_AT_ONCE = 1 << 22  # in a prediction that does not return them

# Programs look for these words of scikit-learn's.
NOT_CONVERGED = (
    "Best performing initialization did not converge. Try different init parameters, or increase max_iter, "
    "tol, or check for degenerate data."
)
ILL_DEFINED = (
    "Fitting the mixture model failed because some components have ill-defined empirical covariance (for "
    "instance caused by singleton or collapsed samples). Try to decrease the number of components, increase "
    "reg_covar, or scale the input data."
)


class GaussianMixture(Placed, TheirMixture):  # type: ignore[misc]
    """`sklearn.mixture.GaussianMixture`, fitted and applied by `ml_gaussian_mixture`.

    The parameters and attributes are scikit-learn's, and so are `sample`, `bic` and `aic`. With `server`, an
    address, the work is done there. docs/soft.md lists the differences.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **TheirMixture._parameter_constraints,
        "server": [str, None],
    }

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float = 1e-3,
        reg_covar: float = 1e-6,
        max_iter: int = 100,
        n_init: int = 1,
        init_params: str = "kmeans",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        server: str | None = None,
    ) -> None:
        super().__init__(
            n_components,
            covariance_type=covariance_type,
            tol=tol,
            reg_covar=reg_covar,
            max_iter=max_iter,
            n_init=n_init,
            init_params=init_params,
            weights_init=weights_init,
            means_init=means_init,
            precisions_init=precisions_init,
            random_state=random_state,
            warm_start=warm_start,
            verbose=verbose,
            verbose_interval=verbose_interval,
        )
        self.server = server

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the mixture to the rows of X, which is never changed. `y` is ignored."""
        self._validate_params()
        is_warm = self.warm_start and hasattr(self, "converged_")
        X = self._rows(X, reset=not is_warm)
        if X.shape[0] < max(self.n_components, 2):
            raise ParamsError(
                f"Expected n_samples >= n_components and at least 2, but got n_components = "
                f"{self.n_components}, n_samples = {X.shape[0]}"
            )
        self._check_parameters(X, xp=np)
        result = self._continued(X) if is_warm else self._best_start(X)
        dtype = compute_dtype(X.dtype)
        arrays = result.weights, result.centers, result.covariances, result.arrays["precisions_cholesky"]
        self._set_parameters(tuple(array.astype(dtype) for array in arrays))
        self.converged_, self.n_iter_ = result.stop_reason == "tol", result.iterations
        self.lower_bound_, self.lower_bounds_ = _lower_bound(result), result.lower_bounds.tolist()
        if self.max_iter and not self.converged_:
            warnings.warn(NOT_CONVERGED, ConvergenceWarning, stacklevel=2)
        return self

    def fit_predict(self, X: Any, y: Any = None) -> Array:
        """Fit, and return each row's likeliest component."""
        return self.fit(X).predict(X)

    def predict(self, X: Any) -> Array:
        """Each row's likeliest component."""
        return self._per_row(X, "labels", np.intp)

    def predict_proba(self, X: Any) -> Array:
        """Each row's membership of every component, as (rows, n_components)."""
        return self._per_row(X, "memberships")

    def score_samples(self, X: Any) -> Array:
        """Each row's log-density."""
        return self._per_row(X, "log_densities")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.array_api_support = False
        return tags

    def _best_start(self, X: Any) -> GaussianMixtureResult:
        """As scikit-learn does, this compares runs by the bound with which their last iteration began."""
        params = self._params(self.weights_init, self.means_init, self._inverted(self.precisions_init))
        runs = self.n_init if self.means_init is None else 1
        seeds = check_random_state(self.random_state).randint(MAX_SEED, size=runs, dtype=np.int64)
        results = (self._one_run(X, replace(params, seed=seed), run) for run, seed in enumerate(seeds))
        return max(results, key=_lower_bound)

    def _continued(self, X: Any) -> GaussianMixtureResult:
        """The first iteration is the last if its bound is within `tol` of the last fit's."""
        params = self._params(self.weights_, self.means_, self._fitted_covariances())
        if self.max_iter and abs(self.score(X) - self.lower_bound_) < self.tol:
            return replace(self._one_run(X, replace(params, iters=1), 0), stop_reason="tol")
        return self._one_run(X, params, 0)

    def _params(self, weights: Any, means: Any, covariances: Any) -> GaussianMixtureParams:
        return GaussianMixtureParams(
            self.n_components,
            covariance=self.covariance_type,
            iters=self.max_iter,
            tol=self.tol,
            reg_covar=self.reg_covar,
            init=STARTS[self.init_params] if means is None else None,
            init_centroids=means,
            init_weights=weights,
            init_covariances=covariances,
        )

    def _inverted(self, precisions: Array | None) -> Array | None:
        if precisions is None:
            return None
        precisions = precisions.astype(np.float64)
        return np.linalg.inv(precisions) if self.covariance_type in MATRICES else 1 / precisions

    def _fitted_covariances(self) -> Array:
        """Rounded to float32, `covariances_` may not be positive definite, though its factors' product is."""
        if self.covariances_.dtype == np.float64 or self.covariance_type not in MATRICES:
            return np.asarray(self.covariances_)
        roots = np.linalg.inv(self.precisions_cholesky_.astype(np.float64))
        return np.asarray(roots.mT @ roots)

    def _one_run(self, X: Any, params: GaussianMixtureParams, number: int) -> GaussianMixtureResult:
        self._print_verbose_msg_init_beg(number)
        try:
            result = self._run(X, params, None, labels=False)
        except DataError as error:
            if COLLAPSED not in str(error):
                raise
            raise DataError(ILL_DEFINED) from error
        assert isinstance(result, GaussianMixtureResult)
        if self.verbose:
            for iteration, change in enumerate(np.diff(result.lower_bounds, prepend=-np.inf), 1):
                self._print_verbose_msg_iter_end(iteration, change)
        self._print_verbose_msg_init_end(_lower_bound(result), result.stop_reason == "tol")
        return result

    def _per_row(self, X: Any, field: str, dtype: Any = None) -> Array:
        """One field of the prediction, made a piece at a time so that unwanted memberships are not held."""
        if not hasattr(self, "means_"):
            check_is_fitted(self, "means_")
        rows = self._rows(X)
        model = self._kept_model(
            as_array(self.means_, what="means_"),
            "euclidean",
            GaussianMixtureParams.module,
            covariance=np.asarray(COVARIANCES.index(self.covariance_type)),
            weights=self.weights_,
            precisions_cholesky=self.precisions_cholesky_,
        )
        dtype = dtype or np.promote_types(compute_dtype(rows.dtype), model.centers.dtype)
        step = MEMBERSHIPS_AT_ONCE // len(model.centers)
        if field == "memberships" or rows.shape[0] <= step or not isinstance(rows, np.ndarray):
            return np.asarray(getattr(self._predicted(model, rows), field), dtype)
        check_finite("the data", rows)  # here, so that an error counts rows from the first
        pieces = (self._predicted(model, rows[at : at + step]) for at in range(0, len(rows), step))
        return np.concatenate([getattr(piece, field) for piece in pieces], dtype=dtype)


def _lower_bound(result: GaussianMixtureResult) -> float:
    return float(result.lower_bounds[-1]) if result.iterations else -np.inf
