"""The `Ranker` for sparse rows and for the divergences."""

import threading

import numpy as np

from chimod_server.devices.cpu.team import ALONE, Team, team_for
from chimod_server.devices.cpu.thread_pool import CORES
from chimod_server.modules.ml_kmeans.kernels.ranking.ranker import NO_ANSWERS, row_size_of
from chimod_server.modules.ml_kmeans.kernels.ranking.sparse import Lists, rank_block
from chimod_server.modules.ml_kmeans.kernels.sparse.assigner import (
    new_centroids,
    new_scratch,
    new_table,
    table_bytes,
)
from chimod_server.modules.ml_kmeans.kernels.sparse.divergences import Divergence, Norm
from chimod_server.modules.ml_kmeans.kernels.sparse.fill import STRIP, describe, fill
from chimod_server.modules.ml_kmeans.kernels.sparse.records import LANES, NONZEROS, SHORT, Table
from chimod_server.numerics.csr_view import csr_view
from clio_client.contract.blocks import Array, Csr

# What a row costs one core, in seconds.
CENTROID_SECONDS, SCORE_VALUE_SECONDS = 3e-9, 6e-11  # for each centroid, and each value of the row with it
PLACE_SECONDS, PLACE_VALUE_SECONDS = 1e-7, 3e-9  # likewise for each of the `top`
THREAD_CENTROID_BYTES = 56  # of `Scratch` and `Lists`


class SparseRanker:
    def __init__(self, divergence: Divergence, centroids: Array) -> None:
        self._divergence, self._centroids = divergence, new_centroids(centroids)
        self._table: Table | None = None
        self._short = False
        self._building = threading.Lock()

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self._centroids[1:], *(self._table or ())))

    def is_ready(self, top: int) -> bool:
        return self._table is not None

    def seconds(self, rows: int, row_size: float, top: int) -> float:
        scoring = len(self._centroids.exact) * (CENTROID_SECONDS + row_size * SCORE_VALUE_SECONDS)
        return rows * (scoring + top * (PLACE_SECONDS + row_size * PLACE_VALUE_SECONDS))

    def rank(self, values: Array | Csr, top: int, labels: Array, distances: Array, threads: int) -> float:
        table = self._table or self._build(values)
        team = team_for(self.seconds(len(values), row_size_of(values), top), threads)
        self._run(team, values, table, top, labels, distances)
        return float(distances.max(initial=0))

    def _build(self, values: Array | Csr) -> Table:
        """The table is float64, so that one serves rows of any magnitude."""
        with self._building:
            if self._table is None:
                divergence, centroids = self._divergence, self._centroids
                k, dims = centroids.exact.shape
                describe(divergence, centroids.exact, centroids, np.empty(k), 0, k)
                table = new_table(k, dims, np.float64)
                table.offsets[:k] = centroids.offsets
                fill(divergence, centroids.exact, table, 0, -(-dims // STRIP))
                self._short = isinstance(divergence, Norm) and bool(
                    centroids.facts[:, NONZEROS].max() <= SHORT
                )
                # No rows, only to compile the kernel before `is_ready` says so.
                self._run(ALONE, values[:0], table, 1, *NO_ANSWERS)
                self._table = table
            return self._table

    def _run(
        self, team: Team, values: Array | Csr, table: Table, top: int, labels: Array, distances: Array
    ) -> None:
        shape = team.size, 2, len(self._centroids.exact)
        scratches = (each[None].repeat(team.size, axis=0) for each in new_scratch(table.offsets))
        lists = Lists(*scratches, np.empty(shape, np.int32), np.empty(shape))
        operands = csr_view(values), self._centroids, table, self._short, lists
        rank_block(team, self._divergence, *operands, top, labels, distances)


def sparse_ranker_bytes(k: int, dims: int) -> int:
    return table_bytes(k, dims) + CORES * (k + LANES) * THREAD_CENTROID_BYTES
