"""Fitting and predicting, on an array where it lies or through the runtime."""

from dataclasses import replace
from typing import Any

from clio_client import Dataset, KMeansParams, KMeansResult, Model, ModelInfo, Prediction
from clio_client.contract.inputs import in_place, whole_block
from clio_client.contract.options import Params
from clio_client.contract.results import issue_warnings
from clio_client.progress import Listener, listener
from clio_ml._exchange import ClusterExchange, fit_on, predict_on
from clio_ml._runtime import Current, client, current

FIT_KEYWORDS = ("weights", "labels", "progress", "cluster")


def _is_plain(data: Any, now: Current | None) -> bool:
    return not isinstance(data, Dataset | str) and (now is None or now.runtime is not None)


def fit(
    data: Any,
    params: Params,
    *,
    weights: Any = None,
    labels: bool = False,
    progress: bool | Listener = False,
    cluster: ClusterExchange | None = None,
) -> KMeansResult:
    """Fit with any module's params. An array needs no runtime, and is neither copied nor changed."""
    if cluster is not None:
        return fit_on(cluster, data, params, weights, bool(labels), progress)
    if not _is_plain(data, now := current()):
        return client().fit(data, params, weights=weights, labels=labels, progress=progress)
    from chimod_server.engine import plain

    rows, runtime = whole_block(data, weights), now.runtime if now else None
    with listener(progress) as on_event:
        result = plain.fit(rows.values, rows.weights, params.for_array(), bool(labels), on_event, runtime)
    if rows.columns:
        result = replace(result, columns=rows.columns)
    issue_warnings(result)
    return result


def fit_with(X: Any, kind: type[Params], k: int, options: dict[str, Any]) -> KMeansResult:
    """For a module's `fit_` function, whose keywords are the fields of its params and those of `fit`."""
    how = {name: options.pop(name) for name in FIT_KEYWORDS if name in options}
    return fit(X, kind(**options, **{"k": k}), **how)


def fit_kmeans(
    X: Any,
    init_centroids: Any = None,
    *,
    weights: Any = None,
    labels: bool = False,
    progress: bool | Listener = False,
    cluster: ClusterExchange | None = None,
    **options: Any,
) -> KMeansResult:
    """K-means on an array, a data frame, a sparse matrix or a dataset.

    `options` are the fields of `KMeansParams`. An array with no start given starts from its first k rows.
    """
    params = KMeansParams(init_centroids=init_centroids, **options)
    return fit(X, params, weights=weights, labels=labels, progress=progress, cluster=cluster)


def fit_kmeans_reference(X: Any, init_centroids: Any, iters: int = 10) -> KMeansResult:
    """The definition of the answer in plain NumPy: slow, and bit for bit what `fit_kmeans` returns."""
    from chimod_server.modules.ml_kmeans import checked_reference

    return checked_reference(in_place(X)[0], init_centroids, iters)


def predict(
    model: KMeansResult | Model | ModelInfo | str, X: Any, *, cluster: ClusterExchange | None = None
) -> Prediction:
    """Each row's nearest centroid, and its distance from it."""
    if cluster is not None:
        return predict_on(cluster, model, X)
    now = current()
    if not (isinstance(model, KMeansResult | Model) and _is_plain(X, now)):
        return client().predict(model, X)
    from chimod_server.engine import plain

    model = model if isinstance(model, Model) else model.model
    return plain.predict(model, whole_block(X, columns=model.columns).values, now.runtime if now else None)
