"""The `Ranker` for sparse rows and for the divergences."""

from typing import NamedTuple

import numpy as np

from chimod_server.devices.cpu.lanes import LANES
from chimod_server.devices.cpu.team import ALONE, Team, team_for
from chimod_server.devices.cpu.thread_pool import CORES
from chimod_server.modules.ml_kmeans.kernels.ranking.ranker import Ranker, row_size_of
from chimod_server.modules.ml_kmeans.kernels.ranking.sparse import Lists, rank_block
from chimod_server.modules.ml_kmeans.kernels.sparse.assigner import (
    new_centroids,
    new_scratch,
    new_table,
    table_bytes,
)
from chimod_server.modules.ml_kmeans.kernels.sparse.divergences import Divergence, Norm
from chimod_server.modules.ml_kmeans.kernels.sparse.fill import STRIP, describe, fill
from chimod_server.modules.ml_kmeans.kernels.sparse.records import NONZEROS, SHORT, Centroids, Table
from chimod_server.numerics.csr_view import csr_view
from clio_client.contract.blocks import Array, Csr

# What a row costs one core, in seconds.
CENTROID_SECONDS, SCORE_VALUE_SECONDS = 3e-9, 6e-11  # for each centroid, and each value of the row with it
PLACE_SECONDS, PLACE_VALUE_SECONDS = 1e-7, 3e-9  # likewise for each of the `top`
THREAD_CENTROID_BYTES = 56  # of `Scratch` and `Lists`


class _Built(NamedTuple):
    centroids: Centroids
    table: Table  # float64, so that one serves rows of any magnitude
    short: bool  # the dense formula orders near-ties


class SparseRanker(Ranker):
    def __init__(self, divergence: Divergence, centroids: Array) -> None:
        self._divergence, self._centroids = divergence, centroids
        self._built: _Built | None = None

    @property
    def nbytes(self) -> int:
        return sparse_ranker_bytes(*self._centroids.shape) if self._built else 0

    def ready_seconds(self, values: Array | Csr, top: int) -> float:
        return self.seconds(1, row_size_of(values), top) if self._built else np.inf

    def build(self, top: int) -> None:
        divergence, centroids = self._divergence, new_centroids(self._centroids)
        k, dims = self._centroids.shape
        describe(divergence, centroids.exact, centroids, np.empty(k), 0, k)
        table = new_table(k, dims, np.float64)
        table.offsets[:k] = centroids.offsets
        fill(divergence, centroids.exact, table, 0, -(-dims // STRIP))
        short = isinstance(divergence, Norm) and bool(centroids.summary[:, NONZEROS].max() <= SHORT)
        built = _Built(centroids, table, short)
        # No rows, only to compile the kernel before `ready_seconds` says that it is ready.
        self._run(ALONE, self._centroids[:0], built, top, np.empty(0, np.int32), np.empty(0))
        self._built = built

    def seconds(self, rows: int, row_size: float, top: int) -> float:
        scoring = len(self._centroids) * (CENTROID_SECONDS + row_size * SCORE_VALUE_SECONDS)
        return rows * (scoring + top * (PLACE_SECONDS + row_size * PLACE_VALUE_SECONDS))

    def rank(self, values: Array | Csr, top: int, labels: Array, distances: Array, threads: int) -> float:
        if self._built is None:
            self.build(top)
        assert self._built is not None
        team = team_for(self.seconds(len(values), row_size_of(values), top), threads)
        self._run(team, values, self._built, top, labels, distances)
        return float(distances.max(initial=0))

    def _run(
        self, team: Team, values: Array | Csr, built: _Built, top: int, labels: Array, distances: Array
    ) -> None:
        shape = team.size, 2, len(self._centroids)
        scratches = (each[None].repeat(team.size, axis=0) for each in new_scratch(built.table.offsets))
        lists = Lists._make([*scratches, np.empty(shape, np.int32), np.empty(shape)])
        rank_block(team, self._divergence, csr_view(values), *built, lists, top, labels, distances)


def sparse_ranker_bytes(k: int, dims: int) -> int:
    return table_bytes(k, dims) + CORES * (k + LANES) * THREAD_CENTROID_BYTES
