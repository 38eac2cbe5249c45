"""Clustering for a person at a desk: in this process by default, on a server on request.

Importing this package costs nothing: each name is imported when it is first used.
"""

import chimod_server.devices.cpu.forks  # noqa: F401  # so that a fork waits for the imports below
lazy from clio_client import (
    BalancedParams,
    BisectingParams,
    BisectingResult,
    ClioError,
    ClioWarning,
    Dataset,
    FuzzyParams,
    FuzzyResult,
    GaussianMixtureParams,
    GaussianMixtureResult,
    KMeansParams,
    KMeansResult,
    KMedoidsParams,
    KMedoidsResult,
    Model,
    PartialFitParams,
    Prediction,
    SilhouetteParams,
    SilhouetteResult,
)
lazy from clio_ml._balanced import fit_balanced_kmeans
lazy from clio_ml._exchange import ClusterExchange
lazy from clio_ml._fit import fit, fit_kmeans, fit_kmeans_reference, predict
lazy from clio_ml._partial_fit import partial_fit
lazy from clio_ml._runtime import client, dataset, finalize, init
lazy from clio_ml._scores import score_clusters, silhouette
lazy from clio_ml._siblings import fit_bisecting_kmeans, fit_kmedoids
lazy from clio_ml._soft import fit_fuzzy_cmeans, fit_gaussian_mixture
lazy from clio_ml.graph import fit_graph
lazy from clio_ml.tables.fit import fit_table
lazy from clio_ml.tables.predict import predict_table
lazy from clio_ml.tables.scores import score_table
lazy from clio_ml.tables.sweep import choose_k
lazy from clio_ml.tables.update import update_table

# How many columns of a row are not features.
COLUMNS = {"kmeans": 0}

__all__ = [
    "COLUMNS",
    "BalancedParams",
    "BisectingParams",
    "BisectingResult",
    "ClioError",
    "ClioWarning",
    "ClusterExchange",
    "Dataset",
    "FuzzyParams",
    "FuzzyResult",
    "GaussianMixtureParams",
    "GaussianMixtureResult",
    "KMeansParams",
    "KMeansResult",
    "KMedoidsParams",
    "KMedoidsResult",
    "Model",
    "PartialFitParams",
    "Prediction",
    "SilhouetteParams",
    "SilhouetteResult",
    "choose_k",
    "client",
    "dataset",
    "finalize",
    "fit",
    "fit_balanced_kmeans",
    "fit_bisecting_kmeans",
    "fit_fuzzy_cmeans",
    "fit_gaussian_mixture",
    "fit_graph",
    "fit_kmeans",
    "fit_kmeans_reference",
    "fit_kmedoids",
    "fit_table",
    "init",
    "partial_fit",
    "predict",
    "predict_table",
    "score_clusters",
    "score_table",
    "silhouette",
    "update_table",
]
