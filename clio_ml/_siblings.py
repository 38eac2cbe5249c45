"""Bisecting k-means and k-medoids, with their options as keywords."""

from typing import Any, cast

from clio_client import BisectingParams, BisectingResult, KMedoidsParams, KMedoidsResult
from clio_ml._fit import fit_with


def fit_bisecting_kmeans(X: Any, k: int = 8, **options: Any) -> BisectingResult:
    """Split clusters until there are k. `options` are `BisectingParams`' fields and `fit`'s keywords."""
    return cast(BisectingResult, fit_with(X, BisectingParams, k, options))


def fit_kmedoids(X: Any, k: int = 8, **options: Any) -> KMedoidsResult:
    """Choose k of the rows as centres. `options` are `KMedoidsParams`' fields and `fit`'s keywords."""
    return cast(KMedoidsResult, fit_with(X, KMedoidsParams, k, options))
