"""Clustering for a person at a desk: in this process by default, on a server on request.

Importing this package costs nothing: each name is imported when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from clio_client import BisectingParams as BisectingParams
    from clio_client import BisectingResult as BisectingResult
    from clio_client import ClioError as ClioError
    from clio_client import ClioWarning as ClioWarning
    from clio_client import Dataset as Dataset
    from clio_client import KMeansParams as KMeansParams
    from clio_client import KMeansResult as KMeansResult
    from clio_client import KMedoidsParams as KMedoidsParams
    from clio_client import KMedoidsResult as KMedoidsResult
    from clio_client import Model as Model
    from clio_client import Prediction as Prediction
    from clio_ml._exchange import ClusterExchange as ClusterExchange
    from clio_ml._fit import fit as fit
    from clio_ml._fit import fit_kmeans as fit_kmeans
    from clio_ml._fit import fit_kmeans_reference as fit_kmeans_reference
    from clio_ml._fit import predict as predict
    from clio_ml._runtime import client as client
    from clio_ml._runtime import dataset as dataset
    from clio_ml._runtime import finalize as finalize
    from clio_ml._runtime import init as init
    from clio_ml._siblings import fit_bisecting_kmeans as fit_bisecting_kmeans
    from clio_ml._siblings import fit_kmedoids as fit_kmedoids
    from clio_ml.graph import fit_graph as fit_graph
    from clio_ml.tables.fit import fit_table as fit_table
    from clio_ml.tables.predict import predict_table as predict_table
    from clio_ml.tables.sweep import choose_k as choose_k

# How many columns of a row are not features.
COLUMNS = {"kmeans": 0}

_EXPORTS = {
    "clio_client": "ClioError ClioWarning Dataset KMeansParams KMeansResult Model Prediction",
    "clio_ml._exchange": "ClusterExchange",
    "clio_ml._fit": "fit fit_kmeans fit_kmeans_reference predict",
    "clio_client.contract.bisecting": "BisectingParams BisectingResult",
    "clio_client.contract.kmedoids": "KMedoidsParams KMedoidsResult",
    "clio_ml._siblings": "fit_bisecting_kmeans fit_kmedoids",
    "clio_ml._runtime": "client dataset finalize init",
    "clio_ml.tables.fit": "fit_table",
    "clio_ml.tables.predict": "predict_table",
    "clio_ml.tables.sweep": "choose_k",
    "clio_ml.graph": "fit_graph",
}
_HOMES = {name: home for home, names in _EXPORTS.items() for name in names.split()}

__all__ = ["COLUMNS", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'clio_ml' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
