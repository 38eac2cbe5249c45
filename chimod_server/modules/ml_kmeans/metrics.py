"""The metrics, by name. Each says how rows are assigned and where a cluster's centroid goes."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.assigner import Assigner, Totals
from chimod_server.modules.ml_kmeans.kernels.cpu import norms
from chimod_server.modules.ml_kmeans.kernels.cpu.assigner import CpuAssigner
from chimod_server.modules.ml_kmeans.kernels.cuda import cuda_assigner
from chimod_server.modules.ml_kmeans.kernels.means import means
from chimod_server.passes.rows import Rows
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array


class Metric(Protocol):
    def assigner(self, shard: Shard, first: Array, repeated: bool) -> Assigner:
        """Unless `repeated`, it will only be asked to measure, and only once."""

    def update(self, rows: Rows, totals: Totals, centroids: Array) -> Steps[Array]:
        """New centroids for the clusters that `centroids` has just been given."""

    def reported(self, distances: Array) -> Array:
        """Distances as users see them, from those that the objective adds. May work in place."""


class Euclidean:
    def assigner(self, shard: Shard, first: Array, repeated: bool) -> Assigner:
        on_card = cuda_assigner(shard, first, repeated)
        return on_card or CpuAssigner(shard, first, norms.Euclidean(), summing=repeated, repeated=repeated)

    def update(self, rows: Rows, totals: Totals, centroids: Array) -> Steps[Array]:
        yield from ()
        return means(totals, centroids, rows.info)

    def reported(self, distances: Array) -> Array:
        np.sqrt(distances, out=distances)
        return distances


METRICS: dict[str, Metric] = {"euclidean": Euclidean()}
