"""The metrics, by name. docs/metrics.md gives their formulas."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.distances import (
    ApproximateDistances,
    DenseDistances,
    ExactDistances,
)
from chimod_server.modules.ml_kmeans.kernels.seeder import measuring_type
from chimod_server.modules.ml_kmeans.kernels.seeding.panels import Squares
from chimod_server.modules.ml_kmeans.kernels.sparse import divergences
from chimod_server.modules.ml_kmeans.kernels.sparse.assigner import SparseDistances
from chimod_server.modules.ml_kmeans.metrics import domains
from chimod_server.numerics import norms
from chimod_server.numerics.superaccumulator import rounded
from chimod_server.passes.source import RowsInfo
from clio_client.contract.blocks import Array

LN_2 = 0.6931471805599453


def _unchanged(values: Array) -> Array:
    return values


def _logarithms(values: Array) -> Array:
    """To three digits, by arithmetic alone: the last bits of `np.log` vary with the CPU."""
    fractions, exponents = np.frexp(values.astype(np.float64))
    z = (fractions - 1) / (fractions + 1)
    logarithms: Array = 2 * z * (1 + z * z * (1 / 3 + z * z / 5)) + exponents * LN_2
    return logarithms


def _roots(distances: Array) -> Array:
    np.sqrt(distances, out=distances)
    return distances


def _halves(distances: Array) -> Array:
    distances *= 0.5
    return distances


def _half_rounded(units: int) -> float:
    return rounded(units) / 2


@dataclass(frozen=True, eq=False)
class Metric:
    name: str
    divergence: divergences.Divergence
    norm: norms.Norm | None = None  # the same distance for the dense kernels, if they have it
    center: str = "mean"
    unit: bool = False  # rows and centroids count at unit length
    domain: domains.Domain | None = None
    check_magnitudes: domains.MagnitudeCheck | None = None
    valid: domains.Projection = domains.any_points
    # Distances as users see them, from those that the objective adds. May work in place.
    reported: Callable[[Array], Array] = _unchanged
    # Values between which Euclidean distances go about as the metric's own do, for the starts that search.
    embedded: Callable[[Array], Array] = _unchanged
    objective: Callable[[int], float] = rounded  # from the exact sum of the distances

    def __reduce__(self) -> tuple[Callable[[str, str], Metric], tuple[str, str]]:
        """A process has one instance of each metric, even on a worker, so they compare by identity."""
        return metric_for, (self.name, self.center)

    @property
    def squared(self) -> bool:
        """Whether the distance is the squared Euclidean one between prepared rows."""
        return isinstance(self.norm, norms.Euclidean)

    def is_plain(self, info: RowsInfo) -> bool:
        """Dense rows and squared Euclidean distances, for which seeding has kernels of its own."""
        return self.squared and info.nonzeros is None

    def exact_distances(self, centroids: Array, info: RowsInfo) -> ExactDistances:
        if self.norm is None or info.nonzeros is not None:
            return SparseDistances(self.divergence, centroids, info)
        return DenseDistances(self.norm, centroids)

    def approximate_distances(self, centroids: Array, info: RowsInfo) -> ApproximateDistances:
        """Faster than the exact ones for plain rows, but then only as precise as their type."""
        if self.is_plain(info):
            return Squares(centroids, measuring_type(info))
        return self.exact_distances(centroids, info)


METRICS = {
    metric.name: metric
    for metric in (
        Metric("euclidean", divergences.Squares(), norms.Euclidean(), reported=_roots),
        # Between unit vectors, 1 - cosine is half the squared distance.
        Metric(
            "cosine",
            divergences.Squares(),
            norms.Euclidean(),
            unit=True,
            domain=domains.not_zero,
            valid=domains.unit_points,
            reported=_halves,
            objective=_half_rounded,
        ),
        Metric("cityblock", divergences.Gaps(), norms.Cityblock(), center="median"),
        Metric(
            "kl",
            divergences.KullbackLeibler(),
            domain=domains.not_negative,
            check_magnitudes=domains.check_for_kl,
            valid=domains.not_negative_points,
            embedded=np.sqrt,
        ),
        Metric(
            "itakura_saito",
            divergences.ItakuraSaito(),
            domain=domains.positive,
            check_magnitudes=domains.check_for_itakura_saito,
            valid=domains.positive_points,
            embedded=_logarithms,
        ),
    )
}
_BY_CENTER = {
    (name, center): metric if center == metric.center else replace(metric, center=center)
    for name, metric in METRICS.items()
    for center in ("mean", "median")
}


def metric_for(name: str, center: str | None = None) -> Metric:
    """The metric of this name, with its own kind of centre unless another is given."""
    return METRICS[name] if center is None else _BY_CENTER[name, center]
