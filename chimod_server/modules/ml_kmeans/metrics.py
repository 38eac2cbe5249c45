"""The metrics, by name. Each says how rows are assigned and where a cluster's centroid goes.

docs/metrics.md gives their formulas.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from chimod_server.modules.ml_kmeans import domains
from chimod_server.modules.ml_kmeans.kernels.assigner import Assigner, Totals
from chimod_server.modules.ml_kmeans.kernels.cpu import norms
from chimod_server.modules.ml_kmeans.kernels.cpu.assigner import CpuAssigner
from chimod_server.modules.ml_kmeans.kernels.cuda import cuda_assigner
from chimod_server.modules.ml_kmeans.kernels.limbs import rounded
from chimod_server.modules.ml_kmeans.kernels.means import means
from chimod_server.modules.ml_kmeans.kernels.ruler import DenseRuler, Ruler
from chimod_server.modules.ml_kmeans.kernels.unit.scale import to_unit
from chimod_server.modules.ml_kmeans.views import Change, View
from chimod_server.passes.rows import Rows, RowsInfo
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array
from clio_client.errors import DataError


class Prepared(NamedTuple):
    """The rows and the given centroids as a metric works with them."""

    rows: Rows
    centroids: Array | None

    def restore(self, centroids: Array) -> Array:
        """Centroids of `rows`, as the caller expects them."""
        return centroids


@dataclass(frozen=True)
class Metric:
    center: str = "mean"

    squared: ClassVar[bool] = False  # the distance is the squared Euclidean one between prepared rows
    unit: ClassVar[bool] = False
    norm: ClassVar[norms.Norm]
    domain: ClassVar[domains.Domain | None] = None

    def admit(self, info: RowsInfo, k: int) -> int:
        """Refuse what cannot work; otherwise return the bytes needed beyond those of Euclidean means."""
        return 0

    def model_memory(self, centroids: Array) -> int:
        return 0

    def prepare(self, rows: Rows, given: Array | None, what: str, repeated: bool = True) -> Steps[Prepared]:
        """Check the rows and the `given` centroids, which errors call `what`."""
        if domain := type(self).domain:
            if given is not None and (fault := domain(given, 0)):
                raise DataError(f"{what} has {fault}")
            if fault := (yield from rows.run(domains.FirstFault(domain))):
                raise DataError(f"the data has {fault}")
        if self.unit:
            rows = View(rows, Change(unit=True), repeated)
        return Prepared(rows, None if given is None else self.valid(given, given))

    def assigner(self, shard: Shard, first: Array, repeated: bool) -> Assigner:
        """Unless `repeated`, it will only be asked to measure, and only once."""
        return self.dense_assigner(shard, first, repeated)

    def dense_assigner(self, shard: Shard, first: Array, repeated: bool) -> Assigner:
        return CpuAssigner(shard, first, self.norm, repeated and self.center == "mean", repeated)

    def ruler(self, centroids: Array, info: RowsInfo) -> Ruler:
        return DenseRuler(self.norm, centroids)

    def update(self, rows: Rows, totals: Totals, centroids: Array) -> Steps[Array]:
        """New centroids for the clusters that `centroids` has just been given."""
        yield from ()
        return self.valid(means(totals, centroids, rows.info), centroids)

    def valid(self, points: Array, fallback: Array) -> Array:
        """The centroid for each point, in the type of `fallback`, which fills in where there is none."""
        return np.require(points, fallback.dtype, ("C", "A"))

    def objective(self, units: int) -> float:
        return rounded(units)

    def reported(self, distances: Array) -> Array:
        """Distances as users see them, from those that the objective adds. May work in place."""
        return distances


class Euclidean(Metric):
    squared = True
    norm = norms.Euclidean()

    def dense_assigner(self, shard: Shard, first: Array, repeated: bool) -> Assigner:
        return cuda_assigner(shard, first, repeated) or super().dense_assigner(shard, first, repeated)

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
        to_unit(points, out.reshape(-1))
        if domains.not_zero(out, 0):
            lost = ~out.any(axis=1)
            out[lost] = fallback[lost]
        return out

    def objective(self, units: int) -> float:
        return rounded(units) / 2

    def reported(self, distances: Array) -> Array:
        distances *= 0.5
        return distances


METRICS: dict[str, Metric] = {"euclidean": Euclidean(), "cosine": Cosine()}


def metric_for(name: str, center: str | None = None) -> Metric:
    """The metric of this name, with its own kind of centre unless another is given."""
    return METRICS[name] if center is None else type(METRICS[name])(center)
