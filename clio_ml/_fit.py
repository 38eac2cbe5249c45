"""Fitting and predicting, on an array where it lies or through the runtime."""

import numbers
from typing import Any

from clio_client import Dataset, KMeansParams, KMeansResult, Model, ModelInfo, Prediction
from clio_client.contract.columnar import is_table, names_of
from clio_client.contract.inputs import in_place, whole_block
from clio_client.contract.options import Params
from clio_client.contract.results import issue_warnings
from clio_client.errors import ParamsError
from clio_client.progress import Listener, listener
from clio_ml._exchange import ClusterExchange, fit_on, predict_on
from clio_ml._runtime import Current, client, current
lazy from chimod_server.engine import plain
lazy from chimod_server.modules.ml_kmeans import checked_reference

FIT_KEYWORDS = ("weights", "labels", "progress", "cluster")
_STORED = Dataset | str


def _is_plain(data: Any, now: Current | None) -> bool:
    return not isinstance(data, _STORED) and (now is None or now.runtime is not None)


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
    if not isinstance(params, Params):
        raise ParamsError(f"params must be KMeansParams or another module's, not {type(params).__name__}")
    if cluster is not None:
        return fit_on(cluster, data, params, weights, bool(labels), progress)
    if not _is_plain(data, now := current()):
        return client().fit(data, params, weights=weights, labels=labels, progress=progress)
    runtime = now.runtime if now else None
    with listener(progress) as on_event:
        result = plain.fit(data, weights, params.for_array(), bool(labels), on_event, runtime)
    issue_warnings(result)
    return result


def fit_with(X: Any, kind: type[Params], k: int, options: dict[str, Any]) -> KMeansResult:
    """For a module's `fit_` function, whose keywords are the fields of its params and those of `fit`."""
    how = {name: options.pop(name) for name in FIT_KEYWORDS if name in options}
    if "init_centroids" in options:
        options["init_centroids"] = _in_columns_of(X, options["init_centroids"])
    return fit(X, kind(**options, **{"k": k}), **how)


def _in_columns_of(X: Any, centroids: Any) -> Any:
    """Centroids in a data frame are matched to the rows' columns by name."""
    if is_table(centroids) and is_table(X):
        return whole_block(centroids, columns=names_of(X)).values
    return centroids


def _is_matrix(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and hasattr(value[0], "__len__")
    return len(getattr(value, "shape", ())) == 2 and not hasattr(value, "tocsr")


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

    `options` are the fields of `KMeansParams`. `k` may stand in the place of `init_centroids`, and may be
    left out beside them.
    """
    if isinstance(init_centroids, numbers.Integral) and "k" not in options:
        options["k"] = init_centroids
    elif init_centroids is not None:
        options["init_centroids"] = start = _in_columns_of(X, init_centroids)
        if "k" not in options and _is_matrix(start):
            options["k"] = len(start)
    params = KMeansParams(**options)
    return fit(X, params, weights=weights, labels=labels, progress=progress, cluster=cluster)


def fit_kmeans_reference(X: Any, init_centroids: Any, iters: int = 10) -> KMeansResult:
    """The definition of the answer in plain NumPy: slow, and bit for bit what `fit_kmeans` returns."""
    return checked_reference(in_place(X)[0], init_centroids, iters)


def predict(
    model: Any, X: Any, *, top: int | None = None, cluster: ClusterExchange | None = None
) -> Prediction:
    """Each row's nearest centroid and its distance from it; with `top`, its so many nearest, in order.

    `model` is a `Model`, a result, a saved model's name, or just the k x dims centres.
    """
    if type(model) is not Model:
        model = _as_model(model, X)
    if cluster is not None:
        return predict_on(cluster, model, X, top)
    now = current()
    if isinstance(model, Model) and _is_plain(X, now):
        return plain.predict(model, X, now.runtime if now else None, top)
    return client().predict(model, X, top=top)


def _as_model(model: Any, X: Any) -> Model | ModelInfo | str:
    if isinstance(model, KMeansResult):
        return model.model
    if isinstance(model, Model | ModelInfo | str):
        return model
    if isinstance(X, KMeansResult | Model | ModelInfo):
        raise ParamsError("the model comes first: predict(model, X)")
    if isinstance(own := getattr(model, "model", None), Model):  # a table's result
        return own
    if not _is_matrix(model):
        raise ParamsError(f"expected a result, a Model or k x dims centres, not {type(model).__name__}")
    centers = whole_block(model)
    return Model(centers.array, columns=centers.columns)
