"""The other libraries' Lloyd: all rows, the same start and iterations, every core."""

import importlib.util
import warnings

import numpy as np

from benchmarks.harness import Run
from clio_client.contract.blocks import Array

ELKAN_BOUNDS = 1 << 28  # Elkan keeps rows x k bounds; past this it is never the fastest, and may not fit


def lloyd_peers(rows: Array, start: Array, iters: int) -> dict[str, Run]:
    """Every installed peer that computes in the rows' type."""
    import faiss
    import sklearn.cluster

    (n, dims), k = rows.shape, len(start)
    warnings.filterwarnings("ignore", message="Number of distinct clusters")

    def estimator(kind: type, algorithm: str) -> Run:
        return lambda: kind(k, init=start, n_init=1, max_iter=iters, tol=0, algorithm=algorithm).fit(rows)

    def with_faiss() -> None:
        options = {"max_points_per_centroid": n, "min_points_per_centroid": 1}
        faiss.Kmeans(dims, k, niter=iters, **options).train(rows, init_centroids=start)

    def with_superkmeans() -> None:
        from superkmeans import SuperKMeans

        # It takes no start, and draws its own.
        options = {"sampling_fraction": 1.0, "max_points_per_cluster": n, "early_termination": False}
        SuperKMeans(k, dims, hierarchical=False, iters=iters, **options).train(rows)

    peers = {"scikit-learn": estimator(sklearn.cluster.KMeans, "lloyd")}
    if k > 1 and n * k <= ELKAN_BOUNDS:
        peers["scikit-learn Elkan"] = estimator(sklearn.cluster.KMeans, "elkan")
    if importlib.util.find_spec("sklearnex"):  # x86 only
        import sklearnex.cluster

        peers["sklearnex"] = estimator(sklearnex.cluster.KMeans, "lloyd")
    if rows.dtype == np.float32:
        peers["faiss"] = with_faiss
        if importlib.util.find_spec("superkmeans"):
            peers["SuperKMeans"] = with_superkmeans
    return peers
