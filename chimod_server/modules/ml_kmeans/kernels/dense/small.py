"""The `Assigner` for a fit so small that setting up bounds and filters would take longer than they save."""

import numpy as np

from chimod_server.devices.cpu.jit import frozen, kernel, typed_by
from chimod_server.devices.cpu.memory import reused
from chimod_server.devices.cpu.team import ALONE, Team, parallel_for
from chimod_server.modules.ml_kmeans.kernels.assigner import NO_FUSION, ClusterSums, Evaluation, FusedLimits
from chimod_server.modules.ml_kmeans.kernels.dense.fused import (
    FusedState,
    fused_result,
    new_fused_state,
    next_means,
)
from chimod_server.modules.ml_kmeans.kernels.dense.small_pass import (
    PANEL_BYTES,
    SIDE,
    SmallState,
    fill_panel,
    find_winners,
    move_to_winners,
    stretch_for,
)
from chimod_server.numerics.csr_view import UNWEIGHTED
from chimod_server.numerics.distances import exact_distances
from chimod_server.numerics.limbs import limbs_for
from chimod_server.numerics.norms import Norm
from chimod_server.numerics.row_sums import PADDING
from chimod_server.numerics.superaccumulator import ACCUMULATOR_DIGITS, accumulate, accumulated_units
from chimod_server.passes.resources import Resources
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array

MOST_TERMS = 6_000_000  # in a pass, as `terms_of` counts them
MOST_BYTES = 1 << 20  # of rows: two copies of them must fit the scratch space that every fit is granted
TERM_SECONDS = 3e-11
SHARED_TERMS = 1 << 19  # in a pass, for each thread that it is worth
CHUNKS_A_THREAD = 8
SCORE_COLUMNS = 8  # what keeping a score costs, in columns; set high, as bounds suit narrow rows better
ROW_TERMS = 64  # what a row costs beside its scores


def terms_of(rows: int, dims: int, itemsize: int, k: int) -> int:
    """What a pass costs, in float32 terms."""
    return rows * (_padded(k, SIDE) * (dims + SCORE_COLUMNS) * itemsize // 4 + ROW_TERMS)


def is_small_shape(rows: int, dims: int, itemsize: int, k: int) -> bool:
    return terms_of(rows, dims, itemsize, k) <= MOST_TERMS and rows * dims * itemsize <= MOST_BYTES


def is_small(shard: Shard, k: int) -> bool:
    info = shard.info
    plain = info.weights is None and shard.alone
    return plain and is_small_shape(info.rows, info.dims, info.dtype.itemsize, k) and shard.at_hand


def small_team(rows: Array, k: int, resources: Resources) -> Team:
    terms = terms_of(len(rows), rows.shape[1], rows.itemsize, k)
    return resources.team(terms * TERM_SECONDS, terms // SHARED_TERMS) if terms > SHARED_TERMS else ALONE


def _padded(count: int, step: int) -> int:
    return -(-count // step) * step


def new_small_state(norm: Norm, rows: Array, first: Array, magic: Array, team: Team) -> SmallState:
    """`magic` is that of the sums' limbs."""
    (count, dims), k, dtype = rows.shape, len(first), rows.dtype
    lanes = PANEL_BYTES // dtype.itemsize
    labels = np.empty(count, np.int32)
    labels.fill(-1)  # quicker than `np.full`
    return SmallState(
        norm,
        frozen(rows),
        panels=reused((-(-count // lanes), _padded(dims, SIDE), lanes), dtype, spare=0),
        centroids=first.astype(dtype, order="C"),
        scores=np.empty((team.size, _padded(k, SIDE) + SIDE, lanes), dtype),  # with a gap between threads
        stretch=np.array(stretch_for(dims, dtype)),
        winners=np.empty(_padded(count, lanes), np.int32),
        labels=labels,
        counts=np.zeros(k, np.int64),
        counts_before=np.empty(k, np.int64),
        changed=np.zeros(k, np.bool_),
        sums=np.zeros((k, len(magic), _padded(dims, PADDING)), np.int64),
        magic=magic,
    )


def _form_of(state: SmallState, *_: object) -> tuple[type, int]:
    return type(state.norm), state.rows.itemsize


@kernel
def _find_all_winners(team: Team, state: SmallState) -> None:
    panels, fresh = len(state.panels), state.labels[0] < 0
    step = -(-panels // (team.size * CHUNKS_A_THREAD))
    for first in parallel_for(team, panels, step):
        for panel in range(first, min(first + step, panels)):
            if fresh:
                fill_panel(state, panel)
            find_winners(state, panel, state.scores[team.thread])


@typed_by(_form_of)
@kernel
def iterate_small(state: SmallState, team: Team, fused: FusedState) -> tuple[int, int]:
    """Returns the iterations that were finished, and the rows that moved in the pass after them."""
    done = 0
    while True:
        _find_all_winners(team, state)
        moved = move_to_winners(state)
        if (
            done == len(fused.moves)
            or not moved
            or not next_means(fused, done, state.centroids, state, state.magic)
        ):
            return done, moved
        fused.moves[done], done = moved, done + 1
        for cluster in range(len(state.centroids)):
            state.counts_before[cluster] = state.counts[cluster]
            for column in range(state.centroids.shape[1]):
                state.centroids[cluster, column] = fused.means[cluster, column]


@typed_by(_form_of)
@kernel
def _measure(state: SmallState, distances: Array, no_weights: Array, accumulator: Array) -> None:
    exact_distances(state.norm, state.rows, state.centroids, state.labels, distances)
    accumulate(distances, no_weights, accumulator)


def evaluated(state: SmallState) -> Evaluation:
    """Of the last pass. The counts and the labels are the state's own."""
    distances, accumulator = np.empty(len(state.rows)), np.zeros(ACCUMULATOR_DIGITS, np.int64)
    _measure(state, distances, UNWEIGHTED, accumulator)
    return Evaluation(accumulated_units(accumulator), state.counts, state.labels, distances, "cpu")


class SmallAssigner:
    def __init__(self, shard: Shard, first: Array, norm: Norm) -> None:
        with shard.source.pin(0, shard.info.rows) as block:
            rows = block.array.copy()
        self._team = small_team(rows, len(first), shard.resources)
        self._state = new_small_state(norm, rows, first, limbs_for(shard.whole)[0].magic, self._team)
        self._pass_seconds = terms_of(len(rows), shard.info.dims, rows.itemsize, len(first)) * TERM_SECONDS
        self._shard, self._fresh = shard, True

    def assign(self, centroids: Array, fusion: FusedLimits = NO_FUSION) -> Steps[ClusterSums]:
        state = self._state
        state.centroids[:] = centroids
        state.changed.fill(self._fresh)
        if fusion.iterations > (most := int(self._shard.block_seconds / self._pass_seconds)):
            fusion = fusion._replace(iterations=most)
        fused = new_fused_state(ALONE, centroids, fusion)
        _, moved = iterate_small(state, self._team, fused)
        self._fresh = False
        yield None
        result = fused_result(fused, state.centroids)
        return ClusterSums(state.counts, state.sums, None, state.changed, moved, "cpu", fused=result)

    def evaluate(self, centroids: Array, labels: bool) -> Steps[Evaluation]:
        state = self._state
        if self._fresh or centroids.tobytes() != state.centroids.tobytes():
            yield from self.assign(centroids)
        found = evaluated(state)._replace(counts=state.counts.copy(), labels=state.labels.copy())
        return found if labels else found._replace(labels=None, distances=None)

    def labels(self, start: int, stop: int) -> Array:
        return self._state.labels[start:stop].copy()

    def close(self) -> None:
        pass
