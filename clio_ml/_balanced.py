"""K-means whose clusters have bounded sizes."""

from typing import Any

from clio_client import KMeansResult
from clio_client.contract.balanced import BalancedParams
from clio_ml._fit import fit_with


def fit_balanced_kmeans(
    X: Any, k: int | None = None, min_size: int | None = None, max_size: int | None = None, **options: Any
) -> KMeansResult:
    """With neither bound, the sizes are equal. `options` are `BalancedParams`' fields and `fit`'s keywords.

    The labels meet the sizes, so ask for them with `labels=True`: `predict` gives only the nearest centre.
    """
    return fit_with(X, BalancedParams, k, options | {"min_size": min_size, "max_size": max_size})
