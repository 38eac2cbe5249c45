"""K-means on a sample, or on batches as they come, as a scikit-learn estimator."""

import copy
import math
from functools import cached_property
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_random_state

from chimod_server.devices.cpu.thread_pool import thread_limit
from clio_client import KMeansParams, KMeansResult, Model
from clio_client.contract.blocks import Array, Block, Csr, compute_dtype
from clio_client.contract.checks import check_weight_values
from clio_client.contract.inputs import as_block, check_weights
from clio_client.contract.options import Option
from clio_ml.estimators._base import Clusterer, _weights
from clio_ml.estimators._kmeans import KMeans, _warn
from clio_ml.estimators._placed import thread_limits
lazy from chimod_server.modules.ml_kmeans import metric_for  # a server's client need not load kernels
lazy from chimod_server.modules.ml_partial_fit import Stream
lazy from chimod_server.passes.steps import finish

AUTO_RUNS = 3  # from a start that is cheap and often poor
SAMPLE_BATCHES, SAMPLE_ROWS_A_CLUSTER = 8, 64  # the sample has at least so many of each
SETTLED = 1e-3  # as `tol`: where iterations on the sample stop paying
COUNT = Option(int, "", low=1)


def _copied(values: Array | Csr, spare: Array | Csr | None) -> Array | Csr:
    """Into `spare`, if that has their form: new memory costs more than the copy does."""
    if isinstance(values, Csr) or isinstance(spare, Csr | None):
        return copy.deepcopy(values)
    if (spare.shape, spare.dtype) != (values.shape, values.dtype):
        return values.copy()
    spare[:] = values
    return spare


class MiniBatchKMeans(Clusterer):
    """The parameters, attributes and methods of `sklearn.cluster.MiniBatchKMeans`.

    `fit` runs k-means on one sample, and then one iteration over all the rows. `partial_fit` is that of
    `clio_ml`, and always runs in this process.

    Parameters
    ----------
    n_clusters, init, n_init, max_iter, verbose, random_state, server
        As for `KMeans`, but that `n_init="auto"` is 3 where that is 10.
    batch_size, init_size : int
        The sample has at least 8 batches, `init_size` rows, and 64 rows for each cluster.
    compute_labels : bool
        Whether to set `labels_` and, after `partial_fit`, `inertia_`.
    tol : float
        If positive, iterations stop by this rule, as for `KMeans`.
    max_no_improvement : int or None
        Unless None, iterations stop once they gain little. With None and no `tol`, `fit` makes `max_iter`
        iterations over all the rows.
    reassignment_ratio : float
        Accepted, but without effect: a centre moves elsewhere exactly when that lowers the inertia.

    Attributes
    ----------
    cluster_centers_, labels_, inertia_, n_features_in_, feature_names_in_
    n_steps_, n_iter_ : the rows that were visited, in batches and in passes over X
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        max_iter: int = 100,
        batch_size: int = 1024,
        verbose: int = 0,
        compute_labels: bool = True,
        random_state: Any = None,
        tol: float = 0.0,
        max_no_improvement: int | None = 10,
        init_size: int | None = None,
        n_init: int | str = "auto",
        reassignment_ratio: float = 0.01,
        server: str | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.verbose = verbose
        self.compute_labels = compute_labels
        self.random_state = random_state
        self.tol = tol
        self.max_no_improvement = max_no_improvement
        self.init_size = init_size
        self.n_init = n_init
        self.reassignment_ratio = reassignment_ratio
        self.server = server

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster the rows of X, which is never changed. `y` is ignored."""
        super().fit(X, sample_weight=sample_weight)
        self.n_iter_ = math.ceil(self.n_steps_ * self._batch_size / len(self.labels_))
        if not self.compute_labels:
            del self.labels_
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Fit, and return each row's label."""
        self.fit(X, sample_weight=sample_weight)
        return self.labels_ if self.compute_labels else self.predict(X)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add a batch. The first may have fewer rows than `n_clusters`."""
        is_first = not hasattr(self, "cluster_centers_")
        X = self._rows(X, reset=is_first)
        block = as_block(X, _weights(sample_weight, X), 0)
        with thread_limits():
            stream = self._first_stream(X, block) if is_first else self._next_stream(block)
            threads = thread_limit.get()
            finish(stream.update(stream.batch_of(block, threads), 1.0, threads))
        self._stream, self.cluster_centers_ = stream, stream.centers()
        self.n_steps_: int = getattr(self, "n_steps_", 0) + 1
        last = vars(self).get("_batch")
        self._forget("labels_", "inertia_", "_measured", "_batch")
        if self.compute_labels:
            self._batch = Block(_copied(block.values, last and last.values), copy.copy(block.weights))
        return self

    # Labelling a batch again would double the cost of `partial_fit`, so it waits until someone asks.

    @cached_property
    def labels_(self) -> Array:  # type: ignore[override]
        return self._measured[1]

    @cached_property
    def inertia_(self) -> float:  # type: ignore[override]
        return self._measured[0]

    @cached_property
    def _measured(self) -> tuple[float, Array, Array]:
        if "_batch" not in vars(self):
            raise AttributeError(
                "labels_ and inertia_ come from fit or partial_fit, with compute_labels=True"
            )
        stream = self._stream
        with thread_limits():
            batch = stream.batch_of(self.__dict__.pop("_batch"), thread_limit.get())
            return finish(batch.evaluate(stream.means, thread_limit.get(), keep=True))

    def __getstate__(self) -> Any:
        """A pickle holds none of the rows."""
        if "_batch" in vars(self):
            self.inertia_, self.labels_ = self._measured[:2]
        return super().__getstate__()

    def _result(self, X: Any, weights: Any) -> KMeansResult:
        rows = X.shape[0]
        self._params(KMeansParams, X)
        self._size_up(rows)
        size = max(
            SAMPLE_BATCHES * self._batch_size, SAMPLE_ROWS_A_CLUSTER * self.n_clusters, self._init_size
        )
        stops = bool(self.tol) or self.max_no_improvement is not None
        if stops and 2 * size <= rows:
            start = self._k_means(X[self._drawn(rows, weights, size)], None)
            last = self._params(KMeansParams, X, init_centroids=start.centers, iters=1, on_empty="farthest")
            result, visited = self._run(X, last, weights), start.iterations * size + rows
        else:
            start = result = self._k_means(X, weights)
            visited = rows * (result.iterations if stops else self.max_iter)
        if self.verbose and stops and start.stop_reason != "iters":
            print(f"Converged ({'small centers change' if self.tol else 'lack of improvement in inertia'}).")
        self.n_steps_ = visited // self._batch_size
        self._forget("_measured", "_batch", "_stream")
        counts = result.counts
        self._sizes = counts, result.arrays.get("masses", counts)
        return result

    def _forget(self, *names: str) -> None:
        for name in names:
            self.__dict__.pop(name, None)

    def _size_up(self, rows: int) -> None:
        self._batch_size: int = min(COUNT.accept("batch_size", self.batch_size), rows)
        size = 3 * self._batch_size if self.init_size is None else COUNT.accept("init_size", self.init_size)
        if self.init_size is not None and size < self.n_clusters:
            _warn(
                f"init_size={size} should be larger than n_clusters={self.n_clusters}. Using 3 * n_clusters."
            )
        self._init_size = min(3 * self.n_clusters if size < self.n_clusters else size, rows)

    def _drawn(self, rows: int, weights: Any, size: int) -> Array:
        """One row from each of `size` stretches of equal weight."""
        shares = (np.arange(size) + check_random_state(self.random_state).random_sample(size)) / size
        if weights is None:
            return np.asarray(shares * rows, np.int64).clip(max=rows - 1)
        check_weight_values(weights := check_weights(weights, rows))
        totals = weights.cumsum(dtype=np.float64)
        positions: Array = totals.searchsorted(shares * totals[-1], "right").clip(max=totals.argmax())
        return positions

    def _k_means(self, X: Any, weights: Any) -> KMeansResult:
        is_cheap = callable(self.init) or (isinstance(self.init, str) and self.init == "random")
        inner = KMeans(
            self.n_clusters,
            init=self.init,
            n_init=AUTO_RUNS if self.n_init == "auto" and is_cheap else self.n_init,
            max_iter=self.max_iter,
            tol=self.tol or (0.0 if self.max_no_improvement is None else SETTLED),
            random_state=self.random_state,
            server=self.server,
        )
        result = inner._result(X, weights)
        self._n_init = inner._n_init
        return result

    def _first_stream(self, X: Any, block: Block) -> Stream:
        k, dtype = COUNT.accept("n_clusters", self.n_clusters), block.values.dtype
        if len(block) >= k:
            centers = self._k_means(X, block.weights).centers
        elif isinstance(self.init, str) or callable(self.init):
            centers = block[:1].array.repeat(k, axis=0)  # having no weight, they soon move
        else:
            inner = KMeans(k, init=self.init)
            inner._n_init = 1
            centers = next(inner._starts(X))
        centers = Model(centers).centers.astype(dtype)
        return Stream(metric_for("euclidean"), centers, np.zeros(k), np.zeros(k), None)

    def _next_stream(self, block: Block) -> Stream:
        """The one that there is, unless the centres have been set by `fit` or by hand, or must widen."""
        stream: Stream | None = getattr(self, "_stream", None)
        centers = self._centers()
        dtype = np.promote_types(block.values.dtype, compute_dtype(centers.dtype))
        if stream and stream.means.dtype == dtype and np.array_equal(stream.means, centers):
            return stream
        centers = Model(centers).centers.astype(dtype)
        sizes = (stream.counts(), stream.masses()) if stream else getattr(self, "_sizes", None)
        if sizes is None or len(sizes[0]) != len(centers):
            sizes = np.zeros(len(centers)), np.ones(len(centers))
        return Stream(metric_for("euclidean"), centers, sizes[0], sizes[1], None)
