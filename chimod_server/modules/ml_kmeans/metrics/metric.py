"""The metrics, by name. Each says how rows are assigned and where a cluster's centroid goes.

docs/metrics.md gives their formulas.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.assigner import Assigner, ClusterSums
from chimod_server.modules.ml_kmeans.kernels.cuda import cuda_assigner
from chimod_server.modules.ml_kmeans.kernels.dense.assigner import DenseAssigner
from chimod_server.modules.ml_kmeans.kernels.distances import (
    ApproximateDistances,
    DenseDistances,
    ExactDistances,
)
from chimod_server.modules.ml_kmeans.kernels.means import means
from chimod_server.modules.ml_kmeans.kernels.seeder import measuring_type
from chimod_server.modules.ml_kmeans.kernels.seeding.panels import Squares
from chimod_server.modules.ml_kmeans.kernels.sparse import divergences
from chimod_server.modules.ml_kmeans.kernels.sparse.assigner import (
    SparseAssigner,
    SparseDistances,
    table_bytes,
)
from chimod_server.modules.ml_kmeans.kernels.sparse.records import LARGEST_VALUE
from chimod_server.modules.ml_kmeans.metrics import domains
from chimod_server.modules.ml_kmeans.metrics.columns import columns_to_keep, narrowed
from chimod_server.modules.ml_kmeans.metrics.medians import median_bytes, medians
from chimod_server.modules.ml_kmeans.metrics.views import Change, View
from chimod_server.numerics import norms
from chimod_server.numerics.normalize import normalize
from chimod_server.numerics.superaccumulator import rounded
from chimod_server.passes.rows import Rows
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from chimod_server.passes.validation import magnitudes_of
from clio_client.contract.blocks import Array
from clio_client.errors import DataError, LimitError

SMALLEST_VALUE = 1e-140  # for the divergences: well clear of their floor


class Prepared(NamedTuple):
    """The rows and the given centroids as a metric works with them."""

    rows: Rows
    centroids: Array | None
    columns: Array | None  # the caller's columns that these have; None if all
    dims: int  # the caller's

    def restore(self, centroids: Array) -> Array:
        """Centroids of `rows`, as the caller expects them."""
        if self.columns is None:
            return centroids
        whole = np.zeros((len(centroids), self.dims), centroids.dtype)
        whole[:, self.columns] = centroids
        return whole


@dataclass(frozen=True)
class Metric:
    center: str = "mean"

    divergence: ClassVar[divergences.Divergence]
    norm: ClassVar[norms.Norm | None] = None  # the same distance for the dense kernels, if they have it
    squared: ClassVar[bool] = False  # the distance is the squared Euclidean one between prepared rows
    unit: ClassVar[bool] = False
    domain: ClassVar[domains.Domain | None] = None

    def admit(self, info: RowsInfo, k: int, given: Array | None) -> int:
        """The bytes that a fit needs beyond those of dense Euclidean means."""
        used = narrowed(info, given)
        need = median_bytes(used, k) if self.center == "median" else 0
        if self.dense_norm(info) is None:
            need += table_bytes(k, used.dims)
        if info.nonzeros is not None:
            need += info.dims * (k * info.dtype.itemsize + 16)  # `restore`, and the maps between columns
        return need

    def model_memory(self, centroids: Array) -> int:
        """The same for predicting, which may meet sparse rows."""
        return table_bytes(*centroids.shape)

    def prepare(self, rows: Rows, given: Array | None, what: str, repeated: bool = True) -> Steps[Prepared]:
        """Check the rows and the `given` centroids, which errors call `what`."""
        if given is not None and given.shape[1] < rows.info.dims:
            given = np.pad(given, ((0, 0), (0, rows.info.dims - given.shape[1])))
        dims = rows.info.dims if given is None else given.shape[1]
        if domain := type(self).domain:
            if fault := (yield from rows.run(domains.FirstFault(domain, dims))):
                raise DataError(f"the data has {fault}")
            if given is not None and (fault := domain(given, 0)):
                raise DataError(f"{what} has {fault}")
        self._check_range(rows.info, given)
        columns = yield from columns_to_keep(rows, given)
        if self.unit or columns is not None:
            rows = View(rows, Change(self.unit, columns), repeated)
        if given is not None:
            given = given if columns is None else given.take(columns, axis=1)
            given = self.valid(given, given)
        return Prepared(rows, given, columns, dims)

    def assigner(self, shard: Shard, first: Array, repeated: bool) -> Assigner:
        """Unless `repeated`, it makes one pass, and keeps no sums."""
        norm, summing = self.dense_norm(shard.info), repeated and self.center == "mean"
        if norm is None:
            return SparseAssigner(shard, first, self.divergence, summing)
        on_card = cuda_assigner(shard, first, repeated) if self.squared else None
        return on_card or DenseAssigner(shard, first, norm, summing, repeated)

    def exact_distances(self, centroids: Array, info: RowsInfo) -> ExactDistances:
        norm = self.dense_norm(info)
        return (
            SparseDistances(self.divergence, centroids, info)
            if norm is None
            else DenseDistances(norm, centroids)
        )

    def is_plain(self, info: RowsInfo) -> bool:
        """Dense rows and squared Euclidean distances, for which seeding has kernels of its own."""
        return self.squared and info.nonzeros is None

    def approximate_distances(self, centroids: Array, info: RowsInfo) -> ApproximateDistances:
        """Faster than a exact for plain rows, but then only as precise as their type."""
        if self.is_plain(info):
            return Squares(centroids, measuring_type(info))
        return self.exact_distances(centroids, info)

    def update(self, rows: Rows, totals: ClusterSums, centroids: Array) -> Steps[Array]:
        """New centroids for the clusters that `centroids` has just been given."""
        if self.center == "median":
            return self.valid((yield from medians(rows, self, totals, centroids)), centroids)
        return self.valid(means(totals, centroids, rows.info), centroids)

    def takes_plain_means(self, info: RowsInfo) -> bool:
        """Whether `update` does no more than a `FusedLimits` lets a device do."""
        return self.center == "mean" and self.norm is not None and info.weights is None

    def valid(self, points: Array, fallback: Array) -> Array:
        """The centroid for each point, in the type of `fallback`, which fills in where there is none."""
        return np.require(points, fallback.dtype, ("C", "A"))

    def objective(self, units: int) -> float:
        return rounded(units)

    def reported(self, distances: Array) -> Array:
        """Distances as users see them, from those that the objective adds. May work in place."""
        return distances

    def dense_norm(self, info: RowsInfo) -> norms.Norm | None:
        return self.norm if info.nonzeros is None else None

    def _check_range(self, info: RowsInfo, given: Array | None) -> None:
        if self.dense_norm(info) is None and not self.unit:
            largest = (info.values if given is None else info.values | magnitudes_of(given)).largest
            if largest > LARGEST_VALUE:
                raise LimitError(f"values up to {largest:.3g} would overflow float64; scale the data down")


class Euclidean(Metric):
    divergence = divergences.Squares()
    norm = norms.Euclidean()
    squared = True

    def reported(self, distances: Array) -> Array:
        np.sqrt(distances, out=distances)
        return distances


class Cosine(Euclidean):
    """Between unit vectors, 1 - cosine is half the squared distance."""

    unit = True
    domain = domains.not_zero

    def valid(self, points: Array, fallback: Array) -> Array:
        points = super().valid(points, fallback)
        out = np.empty_like(points)
        normalize(points, out.reshape(-1))
        if domains.not_zero(out, 0):
            lost = ~out.any(axis=1)
            out[lost] = fallback[lost]
        return out

    def objective(self, units: int) -> float:
        return rounded(units) / 2

    def reported(self, distances: Array) -> Array:
        distances *= 0.5
        return distances


class Cityblock(Metric):
    divergence = divergences.Gaps()
    norm = norms.Cityblock()


class KullbackLeibler(Metric):
    divergence = divergences.KullbackLeibler()
    domain = domains.not_negative

    def valid(self, points: Array, fallback: Array) -> Array:
        return _within(0.0, super().valid(points, fallback), fallback)

    def _check_range(self, info: RowsInfo, given: Array | None) -> None:
        super()._check_range(info, given)
        if 0 < info.values.largest < SMALLEST_VALUE:
            raise LimitError(
                f"values of at most {info.values.largest:.3g} are too small for kl; scale the data up"
            )


class ItakuraSaito(Metric):
    divergence = divergences.ItakuraSaito()
    domain = domains.positive

    def valid(self, points: Array, fallback: Array) -> Array:
        least = float(np.finfo(fallback.dtype).smallest_subnormal)
        return _within(least, super().valid(points, fallback), fallback)

    def _check_range(self, info: RowsInfo, given: Array | None) -> None:
        super()._check_range(info, given)
        magnitudes = info.values if given is None else info.values | magnitudes_of(given)
        weight = 1.0 if info.weights is None else max(info.weights.largest, 1.0)
        total = magnitudes.largest / magnitudes.smallest * info.dims * info.rows * weight
        if magnitudes.smallest < SMALLEST_VALUE or total > 1e300:
            raise LimitError(
                f"values from {magnitudes.smallest:.3g} to {magnitudes.largest:.3g} "
                "take itakura_saito beyond float64"
            )


def _within(least: float, points: Array, fallback: Array) -> Array:
    return points if points.min() >= least else np.where(points >= least, points, fallback)


METRICS: dict[str, Metric] = {
    "euclidean": Euclidean(),
    "cosine": Cosine(),
    "cityblock": Cityblock("median"),
    "kl": KullbackLeibler(),
    "itakura_saito": ItakuraSaito(),
}


def metric_for(name: str, center: str | None = None) -> Metric:
    """The metric of this name, with its own kind of centre unless another is given."""
    return METRICS[name] if center is None else type(METRICS[name])(center)
