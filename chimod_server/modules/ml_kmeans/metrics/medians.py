"""Each cluster's exact median in every column, wherever the rows are. docs/metrics.md defines it."""

from contextlib import closing
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.assigner import ClusterSums
from chimod_server.modules.ml_kmeans.kernels.choice import Distance
from chimod_server.modules.ml_kmeans.kernels.median.histograms import (
    Cells,
    Histograms,
    add_occupancy,
    count,
    narrow,
)
from chimod_server.modules.ml_kmeans.kernels.median.selector import Selector, selector_bytes
from chimod_server.modules.ml_kmeans.kernels.tasks import assigned
from chimod_server.modules.ml_kmeans.metrics.views import Change, ChangedRows
from chimod_server.numerics.csr_view import csr_view, row_size, weights_of
from chimod_server.numerics.limbs import Limbs, limbs_for
from chimod_server.passes.parallel import ThreadMemory
from chimod_server.passes.rows import Rows
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

HISTOGRAM_BYTES = 1 << 20, 32 << 20  # of one pass's result: more for more cells, to save passes
BINS = 12, 512
ROW_SECONDS = 2e-8
COUNTING_SECONDS, OCCUPANCY_SECONDS = 3e-9, 1e-9  # for each value
EVEN_ROUNDS = 5  # after which bins divide bit patterns, so that no spread of magnitudes can take long


def median_bytes(info: RowsInfo, k: int) -> int:
    """The least that medians need: one pass's histograms, and what is known of each cell."""
    cells, limbs = _most_cells(info, k), len(_weight_limbs(info).magic)
    return _histogram_bytes(cells) + cells * (96 + 16 * limbs)


def medians(rows: Rows, metric: Distance, sums: ClusterSums, old: Array) -> Steps[Array]:
    """New centroids. A cluster that has not changed, or that weighs nothing, keeps its old one."""
    clusters = np.flatnonzero(sums.changed & (sums.counts > 0))
    new, dims = old.copy(), old.shape[1]
    if not len(clusters):
        return new
    if rows.info.nonzeros is not None:
        occupancy = yield from rows.run(_Occupancy(metric, old, clusters))
        mass = occupancy[:, -1:]
        new[clusters[mass[:, 0] > 0]] = 0
        # Anywhere else, zeros hold the greater part of the weight.
        unknown = occupancy[:, :-1] >= np.where(mass > 0, 0.499 * mass, np.inf)
    elif (selected := (yield from rows.run(_Select(metric, old, clusters)))) is not None:
        unknown = np.isnan(selected)
        new[clusters] = np.where(unknown, old[clusters], selected)
    else:
        unknown = np.ones((len(clusters), dims), np.bool_)
    if unknown.any():
        places, columns = np.nonzero(unknown)
        yield from _count_out(rows, metric, old, clusters[places], columns.astype(np.int32), new)
    return new


def _count_out(
    rows: Rows, metric: Distance, old: Array, clusters: Array, columns: Array, new: Array
) -> Steps[None]:
    """Write the medians of these cells to `new`."""
    limbs, room = _weight_limbs(rows.info), _histogram_bytes(_most_cells(rows.info, len(old)))
    bin_bytes = _bin_bytes(limbs)
    # Any first range will do. One near the old median usually saves a pass.
    used, places = np.unique(columns, return_inverse=True)
    margins = np.ptp(old[:, used].astype(np.float64), axis=0)[places] / 8
    ranges = old[clusters, columns, None] + margins[:, None] * [-1, 1]
    balances, rounds = np.zeros((len(ranges), len(limbs.magic)), np.int64), 0
    while len(ranges):
        bins = int(np.clip(room // (bin_bytes * len(ranges)), *BINS))
        found, alive = np.full(len(ranges), np.nan), np.ones(len(ranges), np.bool_)
        for start in range(0, len(ranges), batch := room // (bin_bytes * bins)):
            some = slice(start, start + batch)
            cells = Cells(
                np.searchsorted(clusters[some], np.arange(len(old) + 1)), columns[some], ranges[some]
            )
            counted = yield from rows.run(_Count(metric, old, cells, bins, rounds))
            if not rounds:
                balances[some] = -counted.weights.sum(axis=1)
                alive[some] = balances[some].any(axis=1)
            narrow(counted, limbs.bits, balances[some], ranges[some], found[some])
            del counted
        known = ~np.isnan(found)
        new[clusters[known], columns[known]] = found[known]
        left = alive & ~known
        clusters, columns, ranges, balances = clusters[left], columns[left], ranges[left], balances[left]
        rounds += 1


def _most_cells(info: RowsInfo, k: int) -> int:
    return k * info.dims if info.nonzeros is None else min(k * info.dims, info.nonzeros)


def _histogram_bytes(cells: int) -> int:
    return int(np.clip(1024 * cells, *HISTOGRAM_BYTES))


def _bin_bytes(limbs: Limbs) -> int:
    return 16 + 8 * len(limbs.magic)


def _weight_limbs(info: RowsInfo) -> Limbs:
    return Limbs(0, 48, np.array([1.5 * 2.0**52])) if info.weights is None else limbs_for(info)[1]


def _split(block: Block, limbs: Limbs) -> Array:
    """The rows' weights as (rows, limbs)."""
    rest = np.ones(len(block)) if block.weights is None else block.weights.copy()
    out = np.empty((len(block), len(limbs.magic)), np.int64)
    for limb, magic in reversed(list(enumerate(limbs.magic))):
        shifted = rest + magic
        rest -= shifted - magic
        out[:, limb] = shifted.view(np.int64) - magic.view(np.int64)
    return out


@dataclass(frozen=True)
class _Count:
    metric: Distance
    centroids: Array
    cells: Cells
    bins: int
    round: int

    commutes: ClassVar[bool] = True

    def run(self, shard: Shard) -> Steps[Histograms]:
        assigner = yield from assigned(shard, self.metric, self.centroids)
        limbs, shape = _weight_limbs(shard.whole), (len(self.cells.columns), self.bins)
        parts: list[Histograms] = []

        def visit(block: Block, start: int, thread: int) -> None:
            labels, weights = assigner.labels(start, start + len(block)), _split(block, limbs)
            modes = self.round == 0, self.round >= EVEN_ROUNDS
            count(csr_view(block.values), labels, weights, self.cells, *modes, parts[thread])

        with closing(ThreadMemory(shard, shape[0] * shape[1] * _bin_bytes(limbs))) as room:
            for _ in range(room.threads):
                weights = np.zeros((*shape, len(limbs.magic)), np.int64)
                parts.append(Histograms(weights, np.full((*shape, 2), np.inf)))
            yield from shard.scan(visit, ROW_SECONDS + row_size(shard.info) * COUNTING_SECONDS, room.threads)
        for part in parts[1:]:
            self.merge(parts[0], part, parts[0])
        return parts[0]

    def merge(
        self, first: Histograms, second: Histograms, out: tuple[Array | None, ...] = (None, None)
    ) -> Histograms:
        return Histograms(
            np.add(first.weights, second.weights, out[0]), np.minimum(first.ends, second.ends, out=out[1])
        )


@dataclass(frozen=True)
class _Occupancy:
    """(clusters, dims + 1): about how much weight has a value in each column, and how much in all."""

    metric: Distance
    centroids: Array
    clusters: Array

    def run(self, shard: Shard) -> Steps[Array]:
        assigner = yield from assigned(shard, self.metric, self.centroids)
        out, places = np.zeros((len(self.clusters), shard.whole.dims + 1)), np.full(len(self.centroids), -1)
        places[self.clusters] = np.arange(len(self.clusters))

        def visit(block: Block, start: int, _: int) -> None:
            labels = assigner.labels(start, start + len(block))
            add_occupancy(csr_view(block.values), labels, weights_of(block), places, out)

        yield from shard.scan(visit, ROW_SECONDS + row_size(shard.info) * OCCUPANCY_SECONDS, threads=1)
        return out

    def merge(self, first: Array, second: Array) -> Array:
        total: Array = first + second
        return total


class _Kept:
    """A shard's selector, and its rows in one piece: the caller's own array, or a copy if there is room."""

    def __init__(self, shard: Shard) -> None:
        self._shard, self._copy = shard, ChangedRows(shard, Change())
        self._selector: Selector | None = None
        self._taken = 0

    def selector(self, first: Array) -> Steps[Selector | None]:
        shard, selector = self._shard, self._selector
        if selector is None or not selector.sound or selector.k != len(first):
            self._drop()
            nbytes = selector_bytes(shard.info.rows, *first.shape)
            if nbytes <= shard.resources.budget.spare:
                rows = yield from self._copy.in_one_piece()
                if rows is not None and shard.resources.budget.take(nbytes):
                    self._selector, self._taken = Selector(shard, rows, first), nbytes
        return self._selector

    def close(self) -> None:
        self._drop()
        self._copy.close()

    def _drop(self) -> None:
        if self._selector is not None:
            self._selector.close()
        self._shard.resources.budget.give(self._taken)
        self._selector, self._taken = None, 0


@dataclass(frozen=True)
class _Select:
    """The medians of these clusters, if one shard has all the rows and the memory to select from them."""

    metric: Distance
    centroids: Array
    clusters: Array

    def run(self, shard: Shard) -> Steps[Array | None]:
        if not shard.info.rows == shard.whole.rows < 2**31 - 64:
            return None
        assigner = yield from assigned(shard, self.metric, self.centroids)
        selector = yield from shard.keep("medians", lambda: _Kept(shard)).selector(self.centroids)
        return None if selector is None else (yield from selector.update(assigner))[self.clusters]

    def merge(self, first: Array | None, second: Array | None) -> Array | None:
        return second if first is None else first
