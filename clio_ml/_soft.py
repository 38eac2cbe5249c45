"""Soft clustering, with its options as keywords."""

from typing import Any, cast

from clio_client.contract.soft import FuzzyParams, FuzzyResult, GaussianMixtureParams, GaussianMixtureResult
from clio_ml._fit import fit_with


def fit_gaussian_mixture(X: Any, k: int = 8, **options: Any) -> GaussianMixtureResult:
    """Fit k Gaussians. `options` are `GaussianMixtureParams`' fields and `fit`'s keywords."""
    return cast(GaussianMixtureResult, fit_with(X, GaussianMixtureParams, k, options))


def fit_fuzzy_cmeans(X: Any, k: int = 8, **options: Any) -> FuzzyResult:
    """Give every row a share in k clusters. `options` are `FuzzyParams`' fields and `fit`'s keywords."""
    return cast(FuzzyResult, fit_with(X, FuzzyParams, k, options))
