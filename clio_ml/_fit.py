"""Fitting and predicting, on an array where it lies or through the runtime."""

import numbers
from contextlib import nullcontext
from typing import Any

import numpy as np

from clio_client import Dataset, KMeansParams, KMeansResult, Model, ModelInfo, Prediction
from clio_client.client import as_model, is_matrix
from clio_client.contract.blocks import Array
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
_NO_LISTENER = nullcontext()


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
    with listener(progress) if progress else _NO_LISTENER as on_event:
        result = plain.fit(data, weights, params.for_array(), bool(labels), on_event, runtime)
    issue_warnings(result)
    return result


def fit_with(X: Any, kind: type[Params], k: Any, options: dict[str, Any]) -> KMeansResult:
    """For a module's `fit_` function, whose keywords are the fields of its params and those of `fit`.

    Centroids may stand in the place of `k`. None means as many as `init_centroids`, or the default.
    """
    how = {name: options.pop(name) for name in FIT_KEYWORDS if name in options}
    if is_matrix(k) and "init_centroids" in kind.options().keys() - options.keys():
        options["init_centroids"], k = k, None
    if is_matrix(start := options.get("init_centroids")):
        if not isinstance(start, list | tuple | np.ndarray):
            options["init_centroids"] = start = _centroids_for(X, start)
        k = len(start) if k is None else k
    return fit(X, kind(**options, **({} if k is None else {"k": k})), **how)


def _centroids_for(X: Any, centroids: Any) -> Array:
    """Those in a data frame are matched to the rows' columns by name."""
    return whole_block(centroids, columns=names_of(X) if is_table(X) else None).array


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
    k = options.pop("k", None)
    # What follows this case would add a sixth to the time of a small fit.
    if type(init_centroids) is np.ndarray and init_centroids.ndim == 2:
        k = len(init_centroids) if k is None else k
        params = KMeansParams(k, init_centroids=init_centroids, **options)
        return fit(X, params, weights=weights, labels=labels, progress=progress, cluster=cluster)
    if isinstance(init_centroids, Params | KMeansResult | Model | str):
        raise ParamsError(
            f"the second argument is k or init_centroids, not a {type(init_centroids).__name__}: "
            "params go to fit(), a start's name to init=, and a model's start is its centers"
        )
    if isinstance(init_centroids, numbers.Real):
        if k is not None:
            raise ParamsError(f"k is given twice: as the second argument, {init_centroids}, and as k={k}")
        k, init_centroids = init_centroids, None
    how = {"weights": weights, "labels": labels, "progress": progress, "cluster": cluster}
    return fit_with(X, KMeansParams, k, options | how | {"init_centroids": init_centroids})


def fit_kmeans_reference(X: Any, init_centroids: Any, iters: int = 10) -> KMeansResult:
    """The definition of the answer in plain NumPy: slow, and bit for bit what `fit_kmeans` returns."""
    return checked_reference(in_place(X)[0], init_centroids, iters)


def predict(
    model: Any, X: Any, *, top: int | None = None, cluster: ClusterExchange | None = None
) -> Prediction:
    """Each row's nearest centroid and its distance from it; with `top`, its so many nearest, in order.

    `model` is a `Model`, a result, a saved model's name, or just the k x dims centres.
    """
    if type(model) is Model and type(X) is np.ndarray and cluster is None and current() is None:
        return plain.predict(model, X, None, top)  # what follows would add a tenth to a call of one row
    if type(model) is not Model and not isinstance(model, ModelInfo | str):
        model = as_model(model, X)
    if cluster is not None:
        return predict_on(cluster, model, X, top)
    now = current()
    if isinstance(model, Model) and _is_plain(X, now):
        return plain.predict(model, X, now.runtime if now else None, top)
    return client().predict(model, X, top=top)
