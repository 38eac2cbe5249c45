"""The `Assigner` and the `ExactDistances` for sparse rows and for divergences."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.devices.cpu.lanes import LANES, WIDE_LANES
from chimod_server.devices.cpu.memory import aligned
from chimod_server.modules.ml_kmeans.kernels.assigner import NO_FUSION, ClusterSums, Evaluation, FusedLimits
from chimod_server.modules.ml_kmeans.kernels.evaluation import Evaluator
from chimod_server.modules.ml_kmeans.kernels.sparse.assign import assign_block, capped_distances
from chimod_server.modules.ml_kmeans.kernels.sparse.divergences import Divergence, Norm
from chimod_server.modules.ml_kmeans.kernels.sparse.exact import distances
from chimod_server.modules.ml_kmeans.kernels.sparse.fill import STRIP, describe, fill
from chimod_server.modules.ml_kmeans.kernels.sparse.records import (
    DIGIT_BITS,
    DIGITS,
    NONZEROS,
    SHORT,
    SIDE,
    Centroids,
    Scratch,
    Table,
)
from chimod_server.modules.ml_kmeans.kernels.sparse.sums import SharedSums
from chimod_server.numerics.csr_view import csr_view, row_size, weights_of
from chimod_server.numerics.limbs import LOWEST_BIT
from chimod_server.passes.parallel import parallel_ranges
from chimod_server.passes.row_state import RowState
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

FLOAT32_RANGE = 2.0**-30, 2.0**45  # outside it, a float32 filter would overflow or say nothing
SHARED_PASS = 3e-4  # seconds; a shorter one is over before a second thread is of use
# What things cost one core: a row in a pass, an entry of the table that it reads, an exact term, taking in a
# value of a new centroid, and beginning on a centroid or on an exact distance.
ROW_SECONDS, ENTRY_SECONDS, TERM_SECONDS = 1.5e-8, 3e-11, 1e-9
CENTROID_VALUE_SECONDS, CALL_SECONDS = 4e-10, 2e-8
UNITS = np.ldexp(1.0, LOWEST_BIT + DIGIT_BITS * np.arange(DIGITS))
MAGIC = UNITS * (1.5 * 2.0**52)


def table_bytes(k: int, dims: int) -> int:
    return (dims + SIDE) * _width(k) * 8 + k * (4 * min(dims, SHORT) + 8 * DIGITS + 128)


class SparseAssigner:
    def __init__(self, shard: Shard, first: Array, divergence: Divergence, summing: bool) -> None:
        self._shard, self._divergence = shard, divergence
        info, budget, k = shard.info, shard.resources.budget, len(first)
        self._centroids = new_centroids(first)
        self._table: Table | None = None
        self._precise = False  # float32 has left too many rows ambiguous
        self._labels = RowState(budget, (info.rows,), np.int32)
        self._margins = RowState(budget, (info.rows,), np.float64)
        self._row_seconds = ROW_SECONDS + (row_size(info) + 4) * (k + 12) * ENTRY_SECONDS
        self._threads = shard.threads if info.rows * self._row_seconds > SHARED_PASS else 1
        self._sums = SharedSums(shard.whole, k, summing, self._threads)

    def assign(self, centroids: Array, fusion: FusedLimits = NO_FUSION) -> Steps[ClusterSums]:
        return self._pass(centroids)

    def evaluate(self, centroids: Array, labels: bool) -> Steps[Evaluation]:
        def own(block: Block, found: Array, out: Array) -> None:
            _own(self._divergence, self._centroids, block, found, out)

        measuring = Evaluator(self._shard.info.rows, labels, own)
        return measuring.result((yield from self._pass(centroids, measuring.add)).counts)

    def labels(self, start: int, stop: int) -> Array:
        with self._labels.window(start, stop, write=False) as labels:
            return labels.copy()

    def close(self) -> None:
        self._labels.close()
        self._margins.close()

    def _pass(
        self, new: Array, then: Callable[[Block, int, Array], None] | None = None
    ) -> Steps[ClusterSums]:
        fresh, divergence, sums = self._table is None, self._divergence, self._sums
        table, drifts = yield from self._move_to(frozen(new))
        centroids, closings = self._centroids, drifts + max(drifts[:-1].tolist())
        short = isinstance(divergence, Norm) and (
            new.shape[1] <= SHORT or max(centroids.summary[:, NONZEROS].tolist()) <= SHORT
        )
        sums.changed.fill(fresh)
        work = [(0, 0, 0)]

        def visit(block: Block, start: int, thread: int) -> None:
            csr, stop, moves = csr_view(block.values), start + len(block), np.empty((3, len(block)), np.int32)
            with self._labels.window(start, stop) as labels, self._margins.window(start, stop) as margins:
                if fresh:
                    labels.fill(-1)
                state = closings, labels, margins, new_scratch(table.offsets), moves
                work.append(counts := assign_block(divergence, csr, centroids, table, short, *state))
                sums.move(csr, weights_of(block), moves, counts[0], thread)
                if then:
                    then(block, start, labels)

        yield from self._shard.scan(visit, self._row_seconds * (2 if fresh or then else 1), self._threads)
        moved, scored, ambiguous = map(sum, zip(*work, strict=True))
        # Ties are common among starts taken from rows. Later, ambiguity means a column that is far from zero.
        self._precise |= not fresh and 4 * ambiguous > self._shard.info.rows + 4000
        return sums.totals(moved, scored * len(new), ambiguous)

    def _move_to(self, new: Array) -> Steps[tuple[Table, Array]]:
        """Bring the centroids and the table up to date. Return it, and the drifts followed by infinity."""
        (k, dims), old, divergence = new.shape, self._centroids.exact, self._divergence
        centroids = self._centroids = Centroids(new, *self._centroids[1:])
        drifts = np.empty(k + 1)
        drifts[k] = np.inf
        yield from parallel_ranges(
            self._shard,
            partial(describe, divergence, old, centroids, drifts),
            k,
            CALL_SECONDS + dims * CENTROID_VALUE_SECONDS,
        )
        kind = np.float64 if self._precise else filter_type(divergence, centroids, self._shard.whole)
        if self._table is None or self._table.entries.dtype != kind:
            self._table = None  # never two at once
            self._table = new_table(k, dims, kind)
        elif not any(drifts[:k].tolist()):
            return self._table, drifts
        self._table.offsets[:k] = centroids.offsets
        work = partial(fill, divergence, new, self._table)
        yield from parallel_ranges(
            self._shard, work, -(-dims // STRIP), STRIP * (k + SIDE) * CENTROID_VALUE_SECONDS
        )
        return self._table, drifts


class SparseDistances:
    def __init__(self, divergence: Divergence, centroids: Array, info: RowsInfo) -> None:
        self._divergence, self._info = divergence, info
        self._centroids = described = new_centroids(centroids)
        describe(divergence, described.exact, described, np.empty(len(centroids)), 0, len(centroids))
        self.row_seconds = CALL_SECONDS + row_size(info) * TERM_SECONDS

    def own(self, block: Block, labels: Array) -> Array:
        return _own(self._divergence, self._centroids, block, labels, np.empty(len(block)))

    def capped(self, block: Block, caps: Array) -> Array:
        table, out = self._table, np.empty((len(self._centroids.exact), len(block)))
        caps, csr = frozen(np.ascontiguousarray(caps, np.float64)), csr_view(block.values)
        capped_distances(self._divergence, csr, self._centroids, table, caps, new_scratch(table.offsets), out)
        return out

    @cached_property
    def _table(self) -> Table:
        k, dims = self._centroids.exact.shape
        table = new_table(k, dims, filter_type(self._divergence, self._centroids, self._info))
        table.offsets[:k] = self._centroids.offsets
        fill(self._divergence, self._centroids.exact, table, 0, -(-dims // STRIP))
        return table


def _own(divergence: Divergence, centroids: Centroids, block: Block, labels: Array, out: Array) -> Array:
    distances(divergence, csr_view(block.values), centroids, frozen(labels), new_scratch(out[:0]), out)
    return out


def filter_type(divergence: Divergence, centroids: Centroids, info: RowsInfo) -> type:
    least, most = FLOAT32_RANGE
    fits = least < info.values.largest < most and max(centroids.offsets.tolist()) < most * most
    return np.float32 if fits and isinstance(divergence, Norm) else np.float64


def _width(k: int) -> int:
    step = SIDE if k <= LANES // 2 else LANES
    return -(-k // step) * step


def new_centroids(exact: Array) -> Centroids:
    k, dims = exact.shape
    supports = np.empty((k, min(dims, SHORT)), np.int32)
    digits, summary = np.empty((k, DIGITS), np.int64), np.empty((k, 3), np.int64)
    return Centroids(
        frozen(np.ascontiguousarray(exact)), digits, summary, supports, np.empty(k), UNITS, MAGIC
    )


def new_table(k: int, dims: int, kind: type) -> Table:
    offsets: Array = np.full(_width(k), np.finfo(kind).max / 4, kind)
    return Table(aligned((dims + SIDE, _width(k)), kind), offsets)


def new_scratch(offsets: Array) -> Scratch:
    return Scratch(
        np.empty_like(offsets),
        np.empty(len(offsets)),
        np.empty(3),
        np.zeros((DIGITS, WIDE_LANES), np.int64),
        np.empty(DIGITS, np.int64),
    )
