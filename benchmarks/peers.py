"""The other libraries' Lloyd: all rows, the same start and iterations, every core.

The second interpreter imports this file too, so it has no `lazy import`.
"""

import importlib
import importlib.metadata
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import threadpoolctl

from benchmarks.harness import Run, name_missing
from benchmarks.second_python import elsewhere

ELKAN_BOUNDS = 1 << 28  # Elkan keeps rows x k bounds; past this it is never the fastest, and may not fit
FAISS_PRUNED_DIMS = 32  # faiss' SuperKMeans refuses narrower rows
# Each peer's distribution and module.
HERE = {"scikit-learn": "sklearn.cluster", "faiss-cpu": "faiss"}
ELSEWHERE = {"scikit-learn-intelex": "sklearnex.cluster", "superkmeans": "superkmeans"}


def lloyd_peers(rows: Any, start: Any, iters: int) -> dict[str, Run]:
    """Every installed peer that computes in the rows' type."""
    (n, dims), k = rows.shape, len(start)
    peers: dict[str, Run | None] = {
        "scikit-learn": partial(_estimator, "sklearn", "lloyd", rows, start, iters),
        "sklearnex": elsewhere(_estimator, "sklearnex", "lloyd", rows, start, iters),
    }
    if k > 1 and n * k <= ELKAN_BOUNDS:
        peers["scikit-learn Elkan"] = partial(_estimator, "sklearn", "elkan", rows, start, iters)
    if rows.dtype == np.float32:
        peers["faiss"] = partial(_faiss, rows, start, iters)
        peers["SuperKMeans"] = elsewhere(_superkmeans, rows, k, iters)
        if dims >= FAISS_PRUNED_DIMS:
            peers["faiss SuperKMeans"] = partial(_faiss_superkmeans, rows, k, iters)
    return {name: run for name, run in peers.items() if run}


def print_peers() -> None:
    """Their versions, the kernels that each BLAS chose, and any peer that is missing."""
    print(_described(HERE))
    if describe := elsewhere(_described, ELSEWHERE):
        print(describe())
    else:
        name_missing("sklearnex", "SuperKMeans")


def _described(peers: dict[str, str]) -> str:
    for module in peers.values():
        importlib.import_module(module)
    versions = (f"{name} {importlib.metadata.version(name)}" for name in peers)
    libraries = (
        f"{Path(blas['filepath']).parent.name} has {blas.get('architecture', blas['internal_api'])}"
        for blas in threadpoolctl.threadpool_info()
        if blas["user_api"] == "blas"
    )
    return f"{', '.join(versions)}; BLAS kernels: {', '.join(sorted(libraries))}"


def _estimator(package: str, algorithm: str, rows: Any, start: Any, iters: int) -> None:
    kind = importlib.import_module(f"{package}.cluster").KMeans
    with warnings.catch_warnings(action="ignore"):  # of clusters left empty
        kind(len(start), init=start, n_init=1, max_iter=iters, tol=0, algorithm=algorithm).fit(rows)


def _every_row(rows: Any) -> dict[str, int]:
    return {"max_points_per_centroid": len(rows), "min_points_per_centroid": 1}


def _faiss(rows: Any, start: Any, iters: int) -> None:
    import faiss

    faiss.Kmeans(rows.shape[1], len(start), niter=iters, **_every_row(rows)).train(rows, init_centroids=start)


# The last two take no start, and draw their own.


def _faiss_superkmeans(rows: Any, k: int, iters: int) -> None:
    import faiss

    faiss.SuperKmeans(rows.shape[1], k, niter=iters, **_every_row(rows)).train(rows)


def _superkmeans(rows: Any, k: int, iters: int) -> None:
    from superkmeans import SuperKMeans

    options = {"sampling_fraction": 1.0, "max_points_per_cluster": len(rows), "early_termination": False}
    SuperKMeans(k, rows.shape[1], hierarchical=False, iters=iters, **options).train(rows)
