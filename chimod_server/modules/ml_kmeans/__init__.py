"""Exact k-means. Sibling modules use only what is exported here."""

from chimod_server.modules.ml_kmeans import limits
from chimod_server.modules.ml_kmeans.columns import narrowed
from chimod_server.modules.ml_kmeans.domains import FirstFault, first_below
from chimod_server.modules.ml_kmeans.kernels.cpu.distances import add_to_tally
from chimod_server.modules.ml_kmeans.kernels.cpu.sums import add_row
from chimod_server.modules.ml_kmeans.kernels.limbs import (
    LOWEST_BIT,
    TALLY_BITS,
    TALLY_DIGITS,
    limbs_for,
    rounded,
    tally_units,
)
from chimod_server.modules.ml_kmeans.kernels.means import quotients
from chimod_server.modules.ml_kmeans.kernels.runs import weights_of
from chimod_server.modules.ml_kmeans.kernels.seeder import measuring_type
from chimod_server.modules.ml_kmeans.kernels.seeding.chance import derived, uniform
from chimod_server.modules.ml_kmeans.kernels.spread import WorkerRoom, spread
from chimod_server.modules.ml_kmeans.lloyd import REASONS, Progress, Rules, lloyd
from chimod_server.modules.ml_kmeans.metrics import Metric, metric_for
from chimod_server.modules.ml_kmeans.module import KMeansModule
from chimod_server.modules.ml_kmeans.reference import checked_reference, reference
from chimod_server.modules.ml_kmeans.relay import also_saving
from chimod_server.modules.ml_kmeans.saving import as_arrays, restored
from chimod_server.modules.ml_kmeans.seeding.passes import Sample
from chimod_server.modules.ml_kmeans.seeding.starts import first_centroids
from chimod_server.modules.ml_kmeans.tasks import Assign, Evaluate, Forget, assigned, both_devices
from chimod_server.modules.ml_kmeans.transform import all_distances, nearest_labels
from chimod_server.modules.ml_kmeans.variance import Variance

MODULE = KMeansModule

__all__ = [
    "LOWEST_BIT",
    "MODULE",
    "REASONS",
    "TALLY_BITS",
    "TALLY_DIGITS",
    "Assign",
    "Evaluate",
    "FirstFault",
    "Forget",
    "KMeansModule",
    "Metric",
    "Progress",
    "Rules",
    "Sample",
    "Variance",
    "WorkerRoom",
    "add_row",
    "add_to_tally",
    "all_distances",
    "also_saving",
    "as_arrays",
    "assigned",
    "both_devices",
    "checked_reference",
    "derived",
    "first_below",
    "first_centroids",
    "limbs_for",
    "limits",
    "lloyd",
    "measuring_type",
    "metric_for",
    "narrowed",
    "nearest_labels",
    "quotients",
    "reference",
    "restored",
    "rounded",
    "spread",
    "tally_units",
    "uniform",
    "weights_of",
]
