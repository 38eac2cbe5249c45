"""Scores for clusters that are given."""

from typing import Any, cast

from clio_client.contract.silhouette import SilhouetteParams, SilhouetteResult
from clio_ml._fit import FIT_KEYWORDS, fit


def score_clusters(
    X: Any, labels: Any, metric: str = "euclidean", sample: int | None = None, **options: Any
) -> SilhouetteResult:
    """The silhouette, Calinski-Harabasz and Davies-Bouldin scores of these labels.

    With `sample`, the silhouette is the mean of so many rows' exact scores. `options` are `seed`, `threads`,
    `weights`, `progress` and `cluster`.
    """
    how = {name: options.pop(name) for name in FIT_KEYWORDS if name in options}
    return cast(SilhouetteResult, fit(X, SilhouetteParams(labels, metric, sample, **options), **how))


def silhouette(
    X: Any, labels: Any, metric: str = "euclidean", sample: int | None = None, **options: Any
) -> float:
    """The mean silhouette, from -1 to 1. The arguments are those of `score_clusters`."""
    return score_clusters(X, labels, metric, sample, **options).silhouette
