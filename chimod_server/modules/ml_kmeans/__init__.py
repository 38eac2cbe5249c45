"""Exact k-means. Sibling modules use only what is exported here."""

from chimod_server.modules.ml_kmeans import limits
from chimod_server.modules.ml_kmeans.kernels.seeder import measuring_type
from chimod_server.modules.ml_kmeans.kernels.seeding.sides import emit_squares, squares_to_both
from chimod_server.modules.ml_kmeans.kernels.tasks import ASSIGNER, Assign, Evaluate, assigned, both_devices
from chimod_server.modules.ml_kmeans.lloyd.loop import lloyd
from chimod_server.modules.ml_kmeans.lloyd.state import REASONS, LloydOptions, LloydState
from chimod_server.modules.ml_kmeans.lloyd.statistics import model_arrays
from chimod_server.modules.ml_kmeans.lloyd.variance import Variance
from chimod_server.modules.ml_kmeans.metrics.centers import metric_bytes, updated_centroids
from chimod_server.modules.ml_kmeans.metrics.columns import narrowed
from chimod_server.modules.ml_kmeans.metrics.domains import FirstFault, first_below
from chimod_server.modules.ml_kmeans.metrics.metric import Metric, metric_for
from chimod_server.modules.ml_kmeans.module import CentroidModule, KMeansModule
from chimod_server.modules.ml_kmeans.predict import all_distances, at_unit_length, ranker_bytes, ranker_for
from chimod_server.modules.ml_kmeans.reference import checked_reference, reference
from chimod_server.modules.ml_kmeans.seeding.starts import first_centroids

MODULE = KMeansModule

__all__ = [
    "ASSIGNER",
    "MODULE",
    "REASONS",
    "Assign",
    "CentroidModule",
    "Evaluate",
    "FirstFault",
    "KMeansModule",
    "LloydOptions",
    "LloydState",
    "Metric",
    "Variance",
    "all_distances",
    "assigned",
    "at_unit_length",
    "both_devices",
    "checked_reference",
    "emit_squares",
    "first_below",
    "first_centroids",
    "limits",
    "lloyd",
    "measuring_type",
    "metric_bytes",
    "metric_for",
    "model_arrays",
    "narrowed",
    "ranker_bytes",
    "ranker_for",
    "reference",
    "squares_to_both",
    "updated_centroids",
]
