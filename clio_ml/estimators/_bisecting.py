"""Bisecting k-means as a scikit-learn estimator."""

from typing import Any

from clio_client import BisectingParams, BisectingResult, KMeansResult
from clio_client.contract.options import Option
from clio_ml.estimators._base import Clusterer

SPLITS = {"biggest_inertia": "largest_sse", "largest_cluster": "largest"}
STRATEGY = Option(str, "", choices=tuple(SPLITS))


class BisectingKMeans(Clusterer):
    """Bisecting k-means, with the parameters of `sklearn.cluster.BisectingKMeans`.

    A row's label is that of its nearest centre, where scikit-learn's follows the tree.

    Parameters
    ----------
    n_clusters : int
    n_init : int
        Starts to try for each split.
    bisecting_strategy : {"biggest_inertia", "largest_cluster"}
    final_iters : int or None
        Most iterations over all the centres at the end. With 0, they are the means of the tree's leaves.
    verbose : int
    random_state : int, RandomState or None
    init, max_iter, tol, copy_x, algorithm
        Accepted, but without effect: a split starts from k-means++ and stops by its own rule.
    server : str or None
        The address of a server to fit and predict on.

    Attributes
    ----------
    cluster_centers_, labels_, inertia_, n_features_in_, feature_names_in_
    n_iter_ : the number of final iterations
    tree_ : the parent of each node, as in `BisectingResult`
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "random",
        n_init: int = 1,
        random_state: Any = None,
        max_iter: int = 300,
        verbose: int = 0,
        tol: float = 1e-4,
        copy_x: bool = True,
        algorithm: str = "lloyd",
        bisecting_strategy: str = "biggest_inertia",
        final_iters: int | None = None,
        server: str | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.random_state = random_state
        self.max_iter = max_iter
        self.verbose = verbose
        self.tol = tol
        self.copy_x = copy_x
        self.algorithm = algorithm
        self.bisecting_strategy = bisecting_strategy
        self.final_iters = final_iters
        self.server = server

    def _result(self, X: Any, weights: Any) -> KMeansResult:
        params = self._params(
            BisectingParams,
            X,
            split=SPLITS[STRATEGY.accept("bisecting_strategy", self.bisecting_strategy)],
            trials=BisectingParams.options()["trials"].accept("n_init", self.n_init),
            final_iters=self.final_iters,
        )
        result = self._run(X, params, weights, bool(self.verbose))
        assert isinstance(result, BisectingResult)
        self.tree_ = result.tree
        return result
