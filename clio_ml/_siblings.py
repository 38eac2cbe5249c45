"""Bisecting k-means and k-medoids, with their options as keywords."""

from typing import Any, cast

from clio_client import BisectingParams, BisectingResult, KMedoidsParams, KMedoidsResult
from clio_ml._fit import fit


def _fit(X: Any, kind: type[BisectingParams | KMedoidsParams], k: int, options: dict[str, Any]) -> object:
    how = {
        name: options.pop(name) for name in ("weights", "labels", "progress", "cluster") if name in options
    }
    return fit(X, kind(k, **options), **how)


def fit_bisecting_kmeans(X: Any, k: int = 8, **options: Any) -> BisectingResult:
    """Split clusters until there are k. `options` are `BisectingParams`' fields and `fit`'s keywords."""
    return cast(BisectingResult, _fit(X, BisectingParams, k, options))


def fit_kmedoids(X: Any, k: int = 8, **options: Any) -> KMedoidsResult:
    """Choose k of the rows as centres. `options` are `KMedoidsParams`' fields and `fit`'s keywords."""
    return cast(KMedoidsResult, _fit(X, KMedoidsParams, k, options))
