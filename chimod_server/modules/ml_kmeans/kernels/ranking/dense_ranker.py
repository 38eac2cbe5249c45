"""The `Ranker` for dense rows under a norm. Every filter gives the same bits, so the choice is about time."""

from dataclasses import dataclass

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.devices.cpu.memory import aligned
from chimod_server.devices.cpu.team import ALONE, team_for
from chimod_server.devices.cpu.thread_pool import CORES
from chimod_server.devices.cpu.vector import HAS_BYTE_PRODUCTS, VECTOR_BYTES
from chimod_server.modules.ml_kmeans.kernels.dense.filters import NOT_QUANTIZED, Filter
from chimod_server.modules.ml_kmeans.kernels.dense.plan import INT8_DIMS, QUANTIZED_RANGE
from chimod_server.modules.ml_kmeans.kernels.dense.quantize import quantized_words
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import Direct, Int8, Int16, Quantizer
from chimod_server.modules.ml_kmeans.kernels.dense.records import PANEL, SCALES, Centroids, Targets
from chimod_server.modules.ml_kmeans.kernels.ranking.dense import rank_block
from chimod_server.modules.ml_kmeans.kernels.ranking.ranker import NO_ANSWERS
from chimod_server.modules.ml_kmeans.kernels.ranking.records import Limits, Scratch
from chimod_server.modules.ml_kmeans.kernels.ranking.scoring import HEIGHT
from chimod_server.numerics.norms import Euclidean, Norm
from chimod_server.passes.resources import FixedBudget
from chimod_server.passes.validation import magnitudes_of
from clio_client.contract.blocks import Array, Csr

# What a row costs one core, in seconds: for itself and for each of its columns or bytes.
NANOSECOND = 1e-9 if VECTOR_BYTES >= 64 else 3e-9  # cores with narrower vectors are older too
ROW_SECONDS = 6 * NANOSECOND
SCORE_SECONDS, SCORE_BYTE_SECONDS = 0.04 * NANOSECOND, 0.0024 * NANOSECOND  # for each centroid
ENCODE_SECONDS, ENCODE_COLUMN_SECONDS = 20 * NANOSECOND, 0.08 * NANOSECOND
PLACE_SECONDS, PLACE_COLUMN_SECONDS = 6 * NANOSECOND, 0.08 * NANOSECOND  # for each of the `top`
CANDIDATE_SECONDS, CANDIDATE_COLUMN_SECONDS = 10 * NANOSECOND, 0.05 * NANOSECOND  # for each that is not

LEAST_CODED = 9  # centroids that can repay encoding a row
INT8_CENTROIDS_A_PLACE = 96  # with fewer, its candidates cost more than its scores save
INT8_LEAST_DIMS = 32
PATIENCE = 1e-3  # seconds that a filter may lose before the next finer one takes over
RETRY_SHARE = 1 / 32  # of the time that may go to trying it again

CODED_VALUE_BYTES, SLOT_BYTES = 5, 96  # two filters and the words behind one; all else for a centroid
TILE_ROWS, TILE_BYTES = 64, 1 << 19
MOST_SCRATCH_BYTES = 256 << 20  # for all threads
THREAD_GAP = 1024  # items left unused, or one core would prefetch what the next one writes


@dataclass(slots=True)
class _Choice:
    """A filter, and how it has done."""

    quantizer: Quantizer
    score_seconds: float  # a row
    least_centroids: int = 0  # for each of the `top`
    saving: float = 0.0  # seconds a row, over the next finer filter
    loss: float = -PATIENCE  # it is passed over while this is positive
    targets: Targets | None = None


class DenseRanker:
    def __init__(self, norm: Norm, centroids: Array, roots: bool = False) -> None:
        """With `roots`, it writes the distances' square roots, while they are in cache."""
        self._norm, self._centroids, self._roots = norm, frozen(centroids), roots
        self._k, dims = centroids.shape
        self._choices = _choices(norm, centroids)
        self._place_seconds: float = PLACE_SECONDS + dims * PLACE_COLUMN_SECONDS
        self._candidate_seconds = CANDIDATE_SECONDS + dims * CANDIDATE_COLUMN_SECONDS
        self._threads = _most_threads(*centroids.shape)
        self._spare: list[Scratch] = []  # one at most

    @property
    def nbytes(self) -> int:
        built = (choice.targets.panels for choice in self._choices if choice.targets)
        filters = sum(panels.values.nbytes + panels.quantized.scales.nbytes for panels in built)
        return filters + self._threads * _scratch_bytes(*self._centroids.shape)

    def is_ready(self, top: int) -> bool:
        return self._choice(top).targets is not None

    def build(self, top: int) -> None:
        self._build(self._choice(top))

    def seconds(self, rows: int, row_size: float, top: int) -> float:
        return rows * (self._choice(top).score_seconds + top * self._place_seconds)

    def rank(self, values: Array | Csr, top: int, labels: Array, distances: Array, threads: int) -> float:
        choice, rows = self._choice(top), len(values)
        seconds = rows * (choice.score_seconds + top * self._place_seconds)
        team = team_for(seconds, min(threads, self._threads)) if rows > HEIGHT else ALONE
        targets, scratch = choice.targets or self._build(choice), self._scratch(team.size)
        candidates, farthest = rank_block(team, values, targets, scratch, top, self._roots, labels, distances)
        self._spare = [scratch]
        if choice.saving:
            lost = (candidates - rows * top) * self._candidate_seconds - rows * choice.saving
            choice.loss = max(choice.loss + lost, -PATIENCE)
        for coarser in self._choices:
            if coarser is choice:
                break
            coarser.loss = max(coarser.loss - seconds * RETRY_SHARE, -PATIENCE)
        return float(farthest)

    def _choice(self, top: int) -> _Choice:
        for choice in self._choices:
            if choice.loss <= 0 and self._k >= top * choice.least_centroids:
                break
        return choice

    def _build(self, choice: _Choice) -> Targets:
        targets = _targets(self._norm, choice.quantizer, self._centroids)
        # No rows, only to compile the kernel, for read-only ones, before `is_ready` says so.
        rank_block(ALONE, self._centroids[:0], targets, self._scratch(1), 1, self._roots, *NO_ANSWERS)
        choice.targets = targets
        return targets

    def _scratch(self, threads: int) -> Scratch:
        try:
            scratch = self._spare.pop()
            if len(scratch.tally) >= threads:
                return scratch
        except IndexError:  # another call has it
            pass
        k, dims = self._centroids.shape
        return Scratch(*(aligned((threads, *shape), kind) for shape, kind in _scratch_forms(k, dims)))


def dense_ranker_bytes(k: int, dims: int, itemsize: int) -> int:
    """The most that a `DenseRanker` can take: its filters and scratch space."""
    value_bytes = itemsize + (CODED_VALUE_BYTES if k >= LEAST_CODED else 0)
    return _slots(k) * (dims * value_bytes + SLOT_BYTES) + _most_threads(k, dims) * _scratch_bytes(k, dims)


def _choices(norm: Norm, centroids: Array) -> list[_Choice]:
    """From the coarsest filter to `Direct`. One that is no quicker than the next is left out."""
    dims, slots = len(centroids[0]), _slots(len(centroids))

    def scoring(column_bytes: int) -> float:
        return ROW_SECONDS + slots * (SCORE_SECONDS + dims * column_bytes * SCORE_BYTE_SECONDS)

    choices = [_Choice(Direct(), scoring(centroids.itemsize))]
    codable = isinstance(norm, Euclidean) and len(centroids) >= LEAST_CODED
    if codable and QUANTIZED_RANGE[0] < magnitudes_of(centroids).largest < QUANTIZED_RANGE[1]:
        coding = ENCODE_SECONDS + dims * ENCODE_COLUMN_SECONDS + slots * SCORE_SECONDS / 2
        coarser = [_Choice(Int16(), scoring(2) + coding)]
        if HAS_BYTE_PRODUCTS and INT8_LEAST_DIMS <= dims <= INT8_DIMS:
            coarser.append(_Choice(Int8(), scoring(1) + coding, INT8_CENTROIDS_A_PLACE))
        for choice in coarser:
            choice.saving = choices[0].score_seconds - choice.score_seconds
            if choice.saving > 0:
                choices.insert(0, choice)
    return choices


def _targets(norm: Norm, quantizer: Quantizer, centroids: Array) -> Targets:
    """In their own order, and with no copy of another hidden: it has a place of its own among the nearest."""
    k, slots = len(centroids), _slots(len(centroids))
    ids, padding = np.arange(slots, dtype=np.int32), np.arange(slots) >= k
    ids[k:] = -1
    unused = dict.fromkeys(Centroids._fields, np.empty(0))  # they serve centroids that move
    slotted = Centroids(**unused)._replace(
        exact=centroids, ids=ids, hidden=padding, stale=~padding, width=np.array(PANEL)
    )
    made = Filter(quantizer, slotted, 0, 0, FixedBudget(0))
    made.follow(team_for(centroids.size * ENCODE_COLUMN_SECONDS, CORES), every=True)
    quantized = made.centroids.quantized._replace(words=NOT_QUANTIZED.words)  # the panels have them too
    return Targets(norm, quantizer, slotted, made.centroids._replace(quantized=quantized))


def _slots(k: int) -> int:
    return -(-k // PANEL) * PANEL


def _scratch_forms(k: int, dims: int) -> list[tuple[tuple[int, ...], type]]:
    """Wide rows need a tall tile, to share the cost of reading each panel; narrow ones, a tile in cache."""
    slots, words = _slots(k) + PANEL, quantized_words(Int16(), dims) if k >= LEAST_CODED else 1
    rows = max(TILE_BYTES // (4 * (slots + words)), min(dims // 4, TILE_BYTES // words))
    rows = min(max(rows // PANEL * PANEL, PANEL), TILE_ROWS)
    return [
        ((2, rows, slots | PANEL), np.int32),  # an odd number of cache lines, or the rows would crowd one set
        ((rows, words), np.int32),
        ((SCALES + len(Limits._fields) + THREAD_GAP // rows, rows), np.float32),
        ((2, slots + THREAD_GAP), np.int32),
        ((slots + THREAD_GAP,), np.float64),
        ((THREAD_GAP,), np.float64),
    ]


def _scratch_bytes(k: int, dims: int) -> int:
    return sum(int(np.prod(shape)) * np.dtype(kind).itemsize for shape, kind in _scratch_forms(k, dims))


def _most_threads(k: int, dims: int) -> int:
    return max(1, min(CORES, MOST_SCRATCH_BYTES // _scratch_bytes(k, dims)))
