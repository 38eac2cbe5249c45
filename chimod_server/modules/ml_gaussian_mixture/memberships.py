"""A mixture's memberships: each component's share of a row's density."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from chimod_server.devices.cpu.vector import F64, I32, Buffer, Code, Value, Variable
from chimod_server.devices.cpu.vector_kernel import vector_kernel
from chimod_server.modules.ml_gaussian_mixture.linear import product
from chimod_server.modules.ml_gaussian_mixture.mahalanobis import (
    as_panels,
    diagonal_distances,
    full_distances,
    tied_distances,
)
from chimod_server.modules.soft.batch import LONG_STRIP, Batch
from chimod_server.modules.soft.distances import euclidean_distances
from chimod_server.modules.soft.moments import origin_near
from chimod_server.modules.soft.passes import FARTHEST
from chimod_server.numerics.elementary import LEAST_EXPONENT, exp, log, logs
from clio_client.contract.blocks import Array
from clio_client.contract.soft import MATRICES

HALF_LOG_TWO_PI = 0.9189385332046728
# In a fit, a membership below exp(this) times the row's largest, or 2**-63, counts as zero. Most are, and
# the moments skip them.
NEGLIGIBLE = -44.0
# A tied mixture whitens each row once, about one origin, unless a mean is so many deviations from that origin
# that the rounding would show.
FAR_FROM_ORIGIN = 2.0**26

DISTANCES: dict[str, Callable[..., None]] = {
    "full": full_distances,
    "tied": tied_distances,
    "diagonal": diagonal_distances,
    "euclidean": euclidean_distances,
}


@dataclass(frozen=True)
class Densities:
    """A row's weighted log-density under a component is `offset - scale * distance / 2`."""

    kernel: str  # in DISTANCES; a name can be pickled
    arguments: tuple[Array, ...]  # that it takes
    scales: Array  # (k,)
    offsets: Array  # (k,)
    least_log: float  # of a membership over the row's largest; below it, the membership is 0

    @property
    def k(self) -> int:
        return len(self.offsets)

    @property
    def products(self) -> int:
        return sum(array.size for array in self.arguments)

    def fill(self, rows: Array, batch: Batch) -> None:
        DISTANCES[self.kernel](rows, *self.arguments, batch.strips, batch.table)
        per_row = batch.table, batch.labels, batch.nearest, batch.costs
        _softmax(len(rows), self.scales, self.offsets, self.least_log, *per_row)


def densities(
    covariance: str, weights: Array, means: Array, factors: Array, least_log: float = LEAST_EXPONENT
) -> Densities:
    """`factors` are the Cholesky factors of the precisions, in the shape of the covariances."""
    k, dims = means.shape
    scales = factors * factors if covariance == "spherical" else np.ones(k)
    if covariance == "spherical":
        log_roots = dims * logs(factors)  # of the precisions' determinants
    else:
        log_roots = logs(factors.diagonal(0, -2, -1) if covariance in MATRICES else factors).sum(axis=-1)
    offsets = logs(weights) + (log_roots - dims * HALF_LOG_TWO_PI)
    return Densities(*_distances(covariance, means, factors), scales, offsets, least_log)


def _distances(covariance: str, means: Array, factors: Array) -> tuple[str, tuple[Array, ...]]:
    if covariance == "spherical":
        return "euclidean", (means,)
    if covariance == "diag":
        return "diagonal", (means, factors * factors)
    if covariance == "full":
        return "full", (means, as_panels(factors))
    origin, panels = origin_near(means), as_panels(factors[None])
    if (np.abs(means - origin) > FAR_FROM_ORIGIN / np.abs(factors).max(axis=1)).any():
        return "full", (means, panels)
    return "tied", (origin, panels, product(means - origin, factors))


def nearest_center(centers: Array) -> Densities:
    """Each row belongs wholly to its nearest centre, or equally to several that tie."""
    return Densities("euclidean", (centers,), np.ones(len(centers)), np.zeros(len(centers)), least_log=0.0)


@vector_kernel
def _softmax(
    code: Code,
    count: Value,
    scales: Buffer,
    offsets: Buffer,
    least_log: Value,
    table: Buffer,
    labels: Buffer,
    nearest: Buffer,
    costs: Buffer,
) -> None:
    """Densities are taken relative to the row's largest, so it does not matter if all would underflow."""
    k = table.shape[0]
    with code.loop(0, count, LONG_STRIP) as at:
        best = Variable(code.constant(F64, -math.inf, LONG_STRIP))
        label, its_distance, total = (Variable(code.constant(F64, 0, LONG_STRIP)) for _ in range(3))
        with code.loop(0, k) as component:
            scaled = table[component].load(at, LONG_STRIP) * scales.load(component)
            distance = scaled.min(FARTHEST)  # NaN too
            score = distance.call("fma", -0.5, offsets.load(component))
            table[component].store(at, score)
            better = best.value < score
            label.value = better.where(component.to(F64), label.value)
            its_distance.value = better.where(distance, its_distance.value)
            best.value = score.max(best.value)
        labels.store(at, label.value.to(I32))
        nearest.store(at, its_distance.value)
        with code.loop(0, k) as component:
            gap = table[component].load(at, LONG_STRIP) - best.value
            ratio = (gap < least_log).where(gap.like(0), exp(gap))
            table[component].store(at, ratio)
            total.value += ratio
        costs.store(at, (best.value + log(total.value)) * -1)
        share = total.value.like(1) / total.value
        with code.loop(0, k) as component:
            table[component].store(at, table[component].load(at, LONG_STRIP) * share)
