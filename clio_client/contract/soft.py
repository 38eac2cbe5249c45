"""The options and the results of `ml_gaussian_mixture` and `ml_fuzzy_cmeans`."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from clio_client.contract.blocks import Array
from clio_client.contract.options import Params, option
from clio_client.contract.params import MAX_SEED, STARTS, KMeansParams, numeric_array
from clio_client.contract.results import KMeansResult
from clio_client.errors import ParamsError

COVARIANCES = ("full", "diag", "spherical", "tied")  # a model holds the position of its own
MATRICES = ("full", "tied")  # the covariances that are matrices; the others are variances
MOST_ITERS = 1000  # of a fit that is not given `iters`
COLLAPSED = "has collapsed"  # in the error for a covariance that is not positive definite
KEPT_HISTORY = 10_000  # iterations
START_TOL = 1e-4  # of the k-means fit that is the default start
LARGEST_M = 1e9  # past it, powers of memberships have too few correct digits
WEIGHTS_SLACK = 1e-5  # how far from 1 given weights may add up to
SYMMETRY_SLACK = 1e-5  # how far two correlations that should be equal may differ


@dataclass(frozen=True, eq=False)
class SoftParams(Params):
    k: int = option(8, int, "number of clusters", low=1, kw_only=False)
    iters: int | None = option(
        None, int, f"most iterations to run; by default {MOST_ITERS}, with a tolerance"
    )
    threads: int = option(256, int, "most threads to use; never changes a result", low=1)
    init_centroids: Array | None = option(None, np.ndarray, "k centres to start from, or fewer")
    init: str | None = option(
        None, str, "a start of k-means to take as it is; by default a whole k-means fit", choices=STARTS
    )
    seed: int | None = option(
        None, int, "seed of all random choices; by default 0, or drawn if init is given", high=MAX_SEED
    )
    n_init: int = option(1, int, "starts to try; the best objective is kept", low=1)
    tol: float | None = option(
        None, float, "stop when an iteration changes the fit by less than this", high=math.inf
    )

    def __post_init__(self) -> None:
        start = KMeansParams(self.k, init_centroids=self.init_centroids, init=self.init)
        vars(self).update(init_centroids=start.init_centroids, init=start.init)
        super().__post_init__()

    @property
    def start(self) -> KMeansParams:
        """The k-means fit that gives the first centres."""
        if self.init is None and self.init_centroids is None:
            return KMeansParams(self.k, init="auto", tol=START_TOL)
        return KMeansParams(self.k, iters=0, init_centroids=self.init_centroids, init=self.init)

    @property
    def has_all_centers(self) -> bool:
        """Whether `init_centroids` leave none to be drawn."""
        return self.init_centroids is not None and len(self.init_centroids) == self.k


@dataclass(frozen=True, eq=False)
class GaussianMixtureParams(SoftParams):
    """The options of a Gaussian mixture: those of `SoftParams`, and these."""

    module: ClassVar[str] = "ml_gaussian_mixture"

    covariance: str = option("full", str, "the form of the covariances", choices=COVARIANCES)
    reg_covar: float | None = option(
        None, float, "added to every variance; by default 1e-6, or less in a narrow column", high=1e290
    )
    init_weights: Array | None = option(None, np.ndarray, "k shares that add up to 1, to start from")
    init_covariances: Array | None = option(None, np.ndarray, "covariances to start from")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.init_weights is not None:
            object.__setattr__(self, "init_weights", _shares(self.init_weights, self.k))
        if self.init_covariances is not None:
            object.__setattr__(self, "init_covariances", _covariances(self.init_covariances, self.covariance))


@dataclass(frozen=True, eq=False)
class FuzzyParams(SoftParams):
    """The options of fuzzy c-means: those of `SoftParams`, and this."""

    module: ClassVar[str] = "ml_fuzzy_cmeans"

    m: float = option(2.0, float, "fuzziness, above 1; near 1 the clusters are hard", low=1, high=LARGEST_M)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.m == 1:
            raise ParamsError("m must be above 1; at 1 the method is k-means")


def covariances_shape(covariance: str, k: int, dims: int) -> tuple[int, ...]:
    return {"full": (k, dims, dims), "diag": (k, dims), "spherical": (k,), "tied": (dims, dims)}[covariance]


def _finite(name: str, value: Any) -> Array:
    array = numeric_array(name, value, "fiu", "numbers")
    if not np.isfinite(array).all():
        raise ParamsError(f"{name} must hold finite numbers")
    return array


def _shares(value: Any, k: int) -> Array:
    shares = _finite("init_weights", value)
    if shares.shape != (k,):
        raise ParamsError(f"init_weights has shape {shares.shape}, but k={k} needs ({k},)")
    if shares.min() < 0 or shares.max() > 1 or abs(shares.sum() - 1) > WEIGHTS_SLACK:
        raise ParamsError("init_weights must add up to 1, and none may be negative")
    return shares


def _covariances(value: Any, covariance: str) -> Array:
    """Their shape is checked against the rows, and whether they are positive definite by the fit."""
    array = _finite("init_covariances", value)
    if covariance in MATRICES and array.ndim > 1 and array.shape[-1] == array.shape[-2]:
        deviations = np.sqrt(np.abs(array.diagonal(0, -2, -1)))
        allowed = SYMMETRY_SLACK * deviations[..., None] * deviations[..., None, :]
        if (np.abs(array - array.mT) > allowed).any():
            raise ParamsError("init_covariances must be symmetric")
    return array


@dataclass(frozen=True, eq=False, kw_only=True)
class GaussianMixtureResult(KMeansResult):
    """`centers` are the means, `objective` is minus the log-likelihood, and `distances` are Mahalanobis'."""

    module: str = GaussianMixtureParams.module
    bic: float
    aic: float
    lower_bounds: Array  # the mean log-density of the rows as each of the last iterations began

    @property
    def log_likelihood(self) -> float:
        return -self.objective

    @property
    def covariance(self) -> str:
        return COVARIANCES[int(self.arrays["covariance"])]

    @property
    def weights(self) -> Array:
        """(k,): each component's share of the mixture."""
        return self.arrays["weights"]

    @property
    def covariances(self) -> Array:
        """In the shape that `covariances_shape` gives."""
        return self.arrays["covariances"]


@dataclass(frozen=True, eq=False, kw_only=True)
class FuzzyResult(KMeansResult):
    """`objective` adds up squared distances, each times its membership to the power `m`."""

    module: str = FuzzyParams.module

    @property
    def m(self) -> float:
        return float(self.arrays["m"])
