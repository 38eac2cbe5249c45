"""K-means as a scikit-learn estimator."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from sklearn.utils.validation import check_random_state

from clio_client import KMeansParams, KMeansResult
from clio_client.contract.blocks import Array
from clio_client.contract.inputs import check_weights, whole_block
from clio_client.contract.options import Option
from clio_client.contract.params import STARTS
from clio_client.contract.results import MAIN_STAGE, Event
from clio_client.errors import ParamsError, warn
from clio_client.progress import Listener
from clio_ml.estimators._base import Clusterer

ALGORITHM = Option(str, "", choices=("lloyd", "elkan"))
INIT = Option(str, "", choices=("k-means++", "k-means||", *STARTS))
N_INIT = KMeansParams.options()["n_init"]
AUTO_RUNS = 10  # from a start that is cheap and often poor
DEFAULT_TOL = 1e-4
# The variance misleads if no more than FOOLED_SHARE of it is left without the farthest FEW_ROWS of the rows.
FEW_ROWS, FOOLED_SHARE = 0.01, 0.25


class KMeans(Clusterer):
    """K-means, with the parameters, defaults and attributes of `sklearn.cluster.KMeans`.

    Parameters
    ----------
    n_clusters : int
    init : str, array of shape (n_clusters, n_features), or callable(X, n_clusters, random_state)
        "k-means++", "random", or any `init` of `KMeansParams`, such as "auto", which is the best, or "tree".
    n_init : int or "auto"
        Starts to try. "auto" is 10 for "random" or a callable, and otherwise 1.
    max_iter : int
    tol : float
        Stop when the squared shift of the centres is at most this times the mean column variance.
    verbose : int
    random_state : int, RandomState or None
    copy_x, algorithm
        Accepted, but without effect: X is never changed, and distances are always skipped by bounds.
    metric : {"euclidean", "cosine", "cityblock", "kl", "itakura_saito"}
    refine : bool
        Escape local minima by splitting and merging clusters.
    server : str or None
        The address of a server to fit and predict on.

    Attributes
    ----------
    cluster_centers_, labels_, inertia_, n_iter_, n_features_in_, feature_names_in_
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = DEFAULT_TOL,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
        metric: str = "euclidean",
        refine: bool = False,
        server: str | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.copy_x = copy_x
        self.algorithm = algorithm
        self.metric = metric
        self.refine = refine
        self.server = server

    def _result(self, X: Any, weights: Any) -> KMeansResult:
        if ALGORITHM.accept("algorithm", self.algorithm) == "elkan" and self.n_clusters == 1:
            _warn("algorithm='elkan' doesn't make sense for a single cluster. Using 'lloyd' instead.")
        init = INIT.accept("init", self.init).replace("-", "") if isinstance(self.init, str) else None
        auto = AUTO_RUNS if init == "random" or callable(self.init) else 1
        self._n_init = N_INIT.accept("n_init", auto if self.n_init == "auto" else self.n_init)
        params = partial(
            self._params,
            KMeansParams,
            X,
            iters=self.max_iter,
            tol=self.tol,
            metric=self.metric,
            refine=self.refine,
            on_empty="farthest",
        )
        if init:
            best = self._converged(X, params(init=init, n_init=self._n_init), weights)
        else:  # nothing is drawn, so any seed will do
            tries = (params(init_centroids=start, seed=0) for start in self._starts(X))
            results = (self._converged(X, each, weights) for each in tries)
            best = min(results, key=attrgetter("objective"))
        if self.verbose:
            print(f"Iteration {best.iterations}, inertia {best.objective}.")
            if best.stop_reason != "iters":
                reason = "center shift is within tolerance" if self.tol else "strict convergence"
                print(f"Converged at iteration {best.iterations}: {reason}.")
        return best

    def _converged(self, X: Any, params: KMeansParams, weights: Any) -> KMeansResult:
        """`tol` is relative to the variance. If a few far rows make up most of that, go on without it."""
        progress: bool | Listener = _report if self.verbose else False
        first = self._run(X, params, weights, progress)
        left = self.max_iter - first.iterations
        if first.stop_reason != "tol" or self.tol != DEFAULT_TOL or self.metric != "euclidean" or not left:
            return first
        share = _variance_share(first, weights)
        if share > FOOLED_SHARE:
            return first
        onward = replace(
            params,
            init=None,
            init_centroids=first.centers,
            n_init=1,
            refine=False,
            iters=left,
            tol=self.tol * share,
        )
        second = self._run(X, onward, weights, progress)
        if second.objective >= first.objective:
            return first
        return replace(second, iterations=first.iterations + second.iterations)

    def _starts(self, X: Any) -> Iterator[Any]:
        """The centres that `init` is or makes, for each run."""
        if not callable(self.init) and self._n_init != 1:
            _warn(
                "Explicit initial center position passed: performing only one init "
                f"in {type(self).__name__} instead of n_init={self._n_init}."
            )
            self._n_init = 1
        generator = check_random_state(self.random_state) if callable(self.init) else None
        names = tuple(getattr(self, "feature_names_in_", ())) or None
        for _ in range(self._n_init):
            start = self.init if generator is None else self.init(X, self.n_clusters, random_state=generator)
            if type(start) is not np.ndarray or start.ndim != 2:
                start = whole_block(start, columns=names).array
            if (shape := start.shape) != (self.n_clusters, X.shape[1]):
                what = (
                    f"clusters {self.n_clusters}"
                    if shape[0] != self.n_clusters
                    else f"features of the data {X.shape[1]}"
                )
                raise ParamsError(
                    f"The shape of the initial centers {shape} does not match the number of {what}."
                )
            yield start


def _variance_share(result: KMeansResult, weights: Any) -> float:
    """The share of the variance that is left without the farthest clusters, so long as they have few rows."""
    assert result.labels is not None
    counts, centers = result.counts, result.centers.astype(np.float64)
    few = max(1, FEW_ROWS * len(result.labels))
    if counts.min() > few or not result.objective:
        return 1.0
    masses = counts if weights is None else np.bincount(result.labels, check_weights(weights), len(counts))

    def squared_offsets(masses: Array) -> Array:
        offsets: Array = np.square(centers - masses @ centers / masses.sum()).sum(axis=1)
        return offsets

    offsets = squared_offsets(masses)
    farthest = np.argsort(-offsets)
    kept = masses.copy()
    kept[farthest[counts[farthest].cumsum() <= few]] = 0
    if not kept.any():
        return 1.0
    return float((result.objective + kept @ squared_offsets(kept)) / (result.objective + masses @ offsets))


def _warn(text: str) -> None:
    warn(text, RuntimeWarning)


def _report(event: Event) -> None:
    if event.stage == MAIN_STAGE:
        if event.iteration == 1:
            print("Initialization complete")
        print(f"Iteration {event.iteration}, {event.moved} rows moved.")
