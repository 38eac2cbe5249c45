"""The `Assigner` for a fit so small that setting up a filter takes longer than all its exact distances."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import kernel, typed_by
from chimod_server.devices.cpu.lanes import WIDE_LANES
from chimod_server.devices.cpu.references import by_reference
from chimod_server.devices.cpu.team import ALONE
from chimod_server.devices.cpu.vector import F64, I32, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.assigner import NO_FUSION, ClusterSums, Evaluation, FusedLimits
from chimod_server.modules.ml_kmeans.kernels.dense.fused import (
    FusedState,
    fused_result,
    new_fused_state,
    next_means,
)
from chimod_server.modules.ml_kmeans.kernels.dense.sums import count_in
from chimod_server.numerics.limbs import limbs_for
from chimod_server.numerics.norms import Norm
from chimod_server.numerics.row_sums import PADDING, move_row
from chimod_server.numerics.superaccumulator import cost_of
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

MOST_TERMS = 1 << 15  # rows x centroids x columns
PASS_SECONDS = 2e-5  # the most that so many take


def is_small(shard: Shard, k: int) -> bool:
    info = shard.info
    return info.rows * k * info.dims <= MOST_TERMS and info.weights is None and shard.alone and shard.at_hand


@by_reference
class _State(NamedTuple):
    norm: Any
    rows: Array
    columns: Array  # (dims, rows) float64
    centroids: Array
    labels: Array  # int32; -1 at first
    distances: Array
    counts: Array
    changed: Array
    sums: Array
    magic: Array


class SmallAssigner:
    def __init__(self, shard: Shard, first: Array, norm: Norm) -> None:
        (k, dims), count, magic = first.shape, shard.info.rows, limbs_for(shard.whole)[0].magic
        with shard.source.pin(0, count) as block:
            rows = block.array.copy()
        self._state = _State(
            norm,
            rows,
            columns=rows.T.astype(np.float64, order="C"),
            centroids=np.empty(first.shape, first.dtype),
            labels=np.full(count, -1, np.int32),
            distances=np.empty(count),
            counts=np.zeros(k, np.int64),
            changed=np.ones(k, np.bool_),
            sums=np.zeros((k, len(magic), -(-dims // PADDING) * PADDING), np.int64),
            magic=magic,
        )
        self._shard, self._fresh = shard, True

    def assign(self, centroids: Array, fusion: FusedLimits = NO_FUSION) -> Steps[ClusterSums]:
        state = self._state
        state.centroids[:] = centroids
        state.changed.fill(self._fresh)
        if fusion.iterations > (most := int(self._shard.block_seconds / PASS_SECONDS)):
            fusion = fusion._replace(iterations=most)
        fused = new_fused_state(ALONE, centroids, fusion)
        moved, self._fresh = _iterate(state, fused), False
        yield None
        result = fused_result(fused, state.centroids)
        return ClusterSums(state.counts, state.sums, None, state.changed, moved, "cpu", fused=result)

    def evaluate(self, centroids: Array, labels: bool) -> Steps[Evaluation]:
        state = self._state
        if self._fresh or centroids.tobytes() != state.centroids.tobytes():
            yield from self.assign(centroids)
        found, distances = (state.labels.copy(), state.distances.copy()) if labels else (None, None)
        return Evaluation(
            cost_of(Block(state.rows), state.distances), state.counts.copy(), found, distances, "cpu"
        )

    def labels(self, start: int, stop: int) -> Array:
        return self._state.labels[start:stop].copy()

    def close(self) -> None:
        pass


@typed_by(lambda state, _: (type(state.norm), state.rows.itemsize))
@kernel
def _iterate(state: _State, fused: FusedState) -> int:
    """Returns the rows that moved in the last pass."""
    for done in range(len(fused.moves)):
        moved: int = _assign(state)
        if not (moved and next_means(fused, done, state.centroids, state, state.magic)):
            return moved
        fused.moves[done] = moved
        for cluster in range(len(state.centroids)):
            for column in range(state.centroids.shape[1]):
                state.centroids[cluster, column] = fused.means[cluster, column]
    return int(_assign(state))


@vector_code(types.int64, separate=True)
def _assign(code: Code, state: Any) -> Value:
    """One pass by the contract's own formula, with a row in each lane. Returns the rows that moved."""
    (k, dims), count = state.centroids.shape, state.rows.shape[0]
    nearest, moved = code.room(I32, 1, WIDE_LANES)[0], Variable(code.index(0))
    for first, live in code.padded_strips(count, WIDE_LANES):
        least, label = (
            Variable(code.constant(F64, math.inf, WIDE_LANES)),
            Variable(code.constant(I32, 0, WIDE_LANES)),
        )
        with code.loop(0, k) as cluster:
            total = Variable(code.constant(F64, 0, WIDE_LANES))
            with code.loop(0, dims) as column:
                values = state.columns[column].load(first, WIDE_LANES, live)
                total.value += state.norm.term(values - state.centroids[cluster].load(column).to(F64))
            label.value = (total.value < least.value).where(cluster.to(I32), label.value)
            least.value = total.value.min(least.value)
        state.distances.store(first, least.value, live)
        nearest.store(0, label.value)
        with code.loop(first, (first + WIDE_LANES).min(count)) as row:
            new, old = nearest.load(row - first), state.labels.load(row)
            with code.when(~new.equals(old)):
                moved.value += 1
                state.labels.store(row, new)
                count_in(state, new, 1)
                with code.when(~(old < 0)):
                    count_in(state, old, -1)
                values = state.rows[row]
                move_row(values, code.constant(F64, 1), state.magic, state.sums, new, old, values)
    return moved.value
