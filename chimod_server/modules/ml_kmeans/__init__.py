"""Exact k-means. Sibling modules use only what is exported here."""

from chimod_server.modules.ml_kmeans import limits
from chimod_server.modules.ml_kmeans.lloyd import Progress, Rules, lloyd
from chimod_server.modules.ml_kmeans.metrics import Metric, metric_for
from chimod_server.modules.ml_kmeans.module import KMeansModule
from chimod_server.modules.ml_kmeans.reference import reference
from chimod_server.modules.ml_kmeans.seeding.starts import first_centroids
from chimod_server.modules.ml_kmeans.transform import all_distances
from chimod_server.modules.ml_kmeans.variance import Variance

MODULE = KMeansModule

__all__ = [
    "MODULE",
    "KMeansModule",
    "Metric",
    "Progress",
    "Rules",
    "Variance",
    "all_distances",
    "first_centroids",
    "limits",
    "lloyd",
    "metric_for",
    "reference",
]
