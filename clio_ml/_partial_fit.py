"""Keeping a model current as batches arrive."""

from typing import Any

from clio_client import KMeansResult, Model, ModelInfo
from clio_client.contract.partial_fit import PartialFitParams
from clio_ml._fit import FIT_KEYWORDS, fit
from clio_ml._runtime import client


def partial_fit(
    model: KMeansResult | Model | ModelInfo | str | None,
    X: Any,
    weights: Any = None,
    decay: float = 1.0,
    **options: Any,
) -> KMeansResult:
    """The model after these rows too, with the same cluster numbers. `model` itself is not changed.

    None begins a new model, and needs `k`. A name updates a saved model in place. `decay` multiplies the
    weight of all earlier rows. `options` are `PartialFitParams`' fields, `labels` and `progress`.
    """
    how = {name: options.pop(name) for name in FIT_KEYWORDS if name in options}
    params = PartialFitParams.of(model, decay=decay, **options)
    return (client().fit if params.name else fit)(params.features_of(X), params, weights=weights, **how)
