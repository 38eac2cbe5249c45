"""Drop-in replacements for scikit-learn's clustering estimators."""

from clio_ml.estimators._bisecting import BisectingKMeans
from clio_ml.estimators._functions import k_means, kmeans_plusplus
from clio_ml.estimators._kmeans import KMeans
from clio_ml.estimators._kmedoids import KMedoids
from clio_ml.estimators._minibatch import MiniBatchKMeans
from clio_ml.estimators._mixture import GaussianMixture

__all__ = [
    "BisectingKMeans",
    "GaussianMixture",
    "KMeans",
    "KMedoids",
    "MiniBatchKMeans",
    "k_means",
    "kmeans_plusplus",
]
