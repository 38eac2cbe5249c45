"""Soft clustering, with its options as keywords."""

from typing import Any, cast

from clio_client.contract.soft import FuzzyParams, FuzzyResult, GaussianMixtureParams, GaussianMixtureResult
from clio_ml._fit import fit_with


def fit_gaussian_mixture(
    X: Any, k: int | None = None, covariance: str = "full", **options: Any
) -> GaussianMixtureResult:
    """Fit k Gaussians: by default 8, or as many as `init_centroids`.

    `options` are `GaussianMixtureParams`' fields and `fit`'s keywords.
    """
    options["covariance"] = covariance
    return cast(GaussianMixtureResult, fit_with(X, GaussianMixtureParams, k, options))


def fit_fuzzy_cmeans(X: Any, k: int | None = None, m: float = 2.0, **options: Any) -> FuzzyResult:
    """Give every row a share in k clusters: by default 8, or as many as `init_centroids`.

    `options` are `FuzzyParams`' fields and `fit`'s keywords.
    """
    return cast(FuzzyResult, fit_with(X, FuzzyParams, k, options | {"m": m}))
