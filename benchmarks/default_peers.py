"""The other libraries at their own defaults. Each labels every row, and returns its centroids.

The second interpreter imports this file too, so it has no `lazy import`.
"""

import importlib
import warnings
from typing import Any


def estimator(package: str, name: str, rows: Any, k: int, seed: int) -> Any:
    kind = getattr(importlib.import_module(f"{package}.cluster"), name)
    with warnings.catch_warnings(action="ignore"):  # of clusters left empty
        return kind(k, random_state=seed).fit(rows).cluster_centers_


def with_faiss(name: str, rows: Any, k: int, seed: int) -> Any:
    import faiss

    # The minimum only decides whether faiss prints a warning.
    trainer = getattr(faiss, name)(rows.shape[1], k, seed=seed, min_points_per_centroid=1)
    trainer.train(rows)
    index = faiss.IndexFlatL2(rows.shape[1])
    index.add(trainer.centroids)
    index.search(rows, 1)
    return trainer.centroids


def with_superkmeans(hierarchical: bool, rows: Any, k: int, seed: int) -> Any:
    from superkmeans import SuperKMeans

    trainer = SuperKMeans(k, rows.shape[1], hierarchical=hierarchical, seed=seed)
    centroids = trainer.train(rows)
    trainer.assign_training_points(rows, centroids)  # its quickest way
    return centroids
