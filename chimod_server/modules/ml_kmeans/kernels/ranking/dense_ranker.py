"""The `Ranker` for dense rows under a norm."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import typeof

from chimod_server.devices.cpu.jit import frozen
from chimod_server.devices.cpu.memory import aligned
from chimod_server.devices.cpu.team import ALONE, SHORTEST_SHARE, team_for
from chimod_server.devices.cpu.thread_pool import CORES
from chimod_server.modules.ml_kmeans.kernels.dense.filters import NOT_QUANTIZED, Filter
from chimod_server.modules.ml_kmeans.kernels.dense.quantize import quantized_words
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import Direct, Int16, Quantizer
from chimod_server.modules.ml_kmeans.kernels.dense.records import PANEL, SCALES, Centroids, Targets
from chimod_server.modules.ml_kmeans.kernels.ranking.dense import rank_block
from chimod_server.modules.ml_kmeans.kernels.ranking.dense_plan import (
    LEAST_QUANTIZED,
    MOST_UNFILTERED,
    MOST_UNFILTERED_BYTES,
    PATIENCE,
    QUANTIZE_COLUMN_SECONDS,
    Way,
    can_quantize,
    candidate_seconds,
    slots_for,
    ways_for,
)
from chimod_server.modules.ml_kmeans.kernels.ranking.ranker import NO_ANSWERS
from chimod_server.modules.ml_kmeans.kernels.ranking.records import NO_COPY, Distinct, Scratch
from chimod_server.modules.ml_kmeans.kernels.ranking.scoring import HEIGHT
from chimod_server.modules.ml_kmeans.kernels.ranking.unfiltered import measure_block
from chimod_server.numerics.norms import Norm
from chimod_server.passes.resources import FixedBudget
from chimod_server.passes.widen import is_laid_out
from clio_client.contract.blocks import Array, Csr

FEW_SECONDS = 2 * SHORTEST_SHARE  # of work, which is too little for a second core
RETRY_SHARE = 1 / 32  # of the time that may go to trying a filter again once it has lost
QUANTIZED_VALUE_BYTES, SLOT_BYTES = 5, 96  # two filters and the words behind one; all else for a centroid
TILE_ROWS, TILE_BYTES = 64, 1 << 19
MOST_SCRATCH_BYTES = 256 << 20  # for all threads
THREAD_GAP = 256  # items left unused, or one core would prefetch what the next one writes


type _Kernel = Callable[..., tuple[float, float]]
# Compiled, by all that decides their arguments' types. Finding those takes longer than a small call does.
_kernels: dict[object, _Kernel] = {}


class _Built(NamedTuple):
    kernel: _Kernel
    targets: Targets


class DenseRanker:
    def __init__(self, norm: Norm, centroids: Array, roots: bool = False) -> None:
        """With `roots`, it writes the distances' square roots, while they are in cache."""
        self._norm, self._centroids, self._roots = norm, frozen(centroids), roots
        self._distinct, self._quantizable = _distinct_of(centroids), can_quantize(norm, centroids)
        self._shape = len(self._distinct.firsts), centroids.shape[1]
        self._ways: dict[int, list[Way]] = {}  # by the bits of `top`, so that few are kept
        self._built: dict[type, _Built] = {}  # by the type of a way's quantizer
        self._candidate_seconds = candidate_seconds(centroids.shape[1])
        self._surplus_seconds = 0.0  # what a row's spare candidates cost in the last call
        self._scratch_forms = _scratch_forms(len(centroids), *self._shape)
        self._threads = _most_threads(self._scratch_forms)
        self._spare: deque[Scratch] = deque(maxlen=1)
        self._few: dict[int, tuple[int, _Built]] = {}  # by `top`: the most rows, and the last call's way

    @property
    def nbytes(self) -> int:
        built = [each.targets.panels for each in list(self._built.values())]
        filters = sum(panels.values.nbytes + panels.quantized.scales.nbytes for panels in built)
        return filters + self._threads * _bytes_of(self._scratch_forms)

    def is_ready(self, top: int) -> bool:
        return type(self._way(top).quantizer) in self._built

    def build(self, top: int) -> None:
        self._build(self._way(top).quantizer)

    def seconds(self, rows: int, row_size: float, top: int) -> float:
        return rows * (self._way(top).row_seconds + self._surplus_seconds)

    def rank(self, values: Array | Csr, top: int, labels: Array, distances: Array, threads: int) -> float:
        way, rows = self._way(top), len(values)
        team = team_for(rows * way.row_seconds, min(threads, self._threads)) if rows > HEIGHT else ALONE
        kernel, targets = built = self._built.get(type(way.quantizer)) or self._build(way.quantizer)
        scratch = self._scratch(team.size)
        surplus, farthest = kernel(
            team, values, targets, self._distinct, scratch, top, self._roots, labels, distances
        )
        self._spare.append(scratch)
        if rows:
            self._judge(way, top, rows, surplus * self._candidate_seconds)
        if (most := int(FEW_SECONDS / way.row_seconds)) or top in self._few:
            self._few[top] = most, built
        return float(farthest)

    def rank_few(self, values: Any, top: int, limit: float) -> tuple[Array, Array] | None:
        """Labels and distances within `limit`, for rows that take less time than planning a call would.

        It repeats what `rank` last did. None: they are too many, or need a closer look.
        """
        if top not in self._few:
            return None
        (most, (kernel, targets)), (rows, dims) = self._few[top], values.shape
        if rows > most or dims != self._shape[1] or not is_laid_out(values):
            return None
        try:
            scratch = self._spare.pop()
        except IndexError:  # another call has it
            return None
        labels, distances = np.empty(rows * top, np.int32), np.empty(rows * top)
        surplus, farthest = kernel(
            ALONE, values, targets, self._distinct, scratch, top, self._roots, labels, distances
        )
        self._spare.append(scratch)
        has_lost = surplus * self._candidate_seconds > FEW_SECONDS  # which `rank` must hear of
        return None if has_lost or not farthest < limit else (labels, distances)

    def _way(self, top: int) -> Way:
        if (ways := self._ways.get(bits := (top - 1).bit_length())) is None:
            ways = ways_for(*self._shape, self._centroids.itemsize, self._quantizable, top=1 << bits)
            self._ways[bits] = ways
        for way in ways:
            if way.loss <= 0:
                break
        return way

    def _judge(self, used: Way, top: int, rows: int, surplus_seconds: float) -> None:
        """Weigh what a filter has saved against its spare candidates, and let those that lost recover."""
        self._surplus_seconds = surplus_seconds / rows
        if used.saving:
            used.loss = max(used.loss + surplus_seconds - rows * used.saving, -PATIENCE)
        for coarser in self._ways[(top - 1).bit_length()]:
            if coarser is used:
                break
            coarser.loss = max(coarser.loss - rows * used.row_seconds * RETRY_SHARE, -PATIENCE)

    def _build(self, quantizer: Quantizer | None) -> _Built:
        targets = _targets(self._norm, quantizer, self._centroids, self._distinct)
        if (form := (type(self._norm), type(quantizer), self._centroids.dtype)) not in _kernels:
            kernel: Any = measure_block if quantizer is None else rank_block
            sample = ALONE, self._centroids, targets, self._distinct, self._scratch(1), 1, False, *NO_ANSWERS
            _kernels[form] = kernel.compile(tuple(map(typeof, sample)))
        return self._built.setdefault(type(quantizer), _Built(_kernels[form], targets))

    def _scratch(self, threads: int) -> Scratch:
        try:
            scratch = self._spare.pop()
            if len(scratch.totals) >= threads:
                return scratch
        except IndexError:  # another call has it
            pass
        return Scratch._make(aligned((threads, *shape), kind) for shape, kind in self._scratch_forms)


def dense_ranker_bytes(k: int, dims: int, itemsize: int) -> int:
    """The most that a `DenseRanker` can take: its filters and scratch space."""
    values, forms = slots_for(k) * dims, _scratch_forms(k, k, dims)
    filters = values * (itemsize + (QUANTIZED_VALUE_BYTES if k >= LEAST_QUANTIZED else 0))
    unfiltered = min(values * 8, MOST_UNFILTERED_BYTES)
    return filters + unfiltered + slots_for(k) * SLOT_BYTES + _most_threads(forms) * _bytes_of(forms)


def _distinct_of(centroids: Array) -> Distinct:
    is_first, nexts = np.ones(len(centroids), np.bool_), np.full(len(centroids), NO_COPY, np.int32)
    checksums = centroids.view(np.uint32).sum(axis=1, dtype=np.uint32)
    ordered = np.sort(checksums)
    if (repeated := ordered[1:][ordered[1:] == ordered[:-1]]).size:
        latest: dict[bytes, int] = {}
        for index in np.flatnonzero(np.isin(checksums, repeated)).tolist():
            if (values := centroids[index].tobytes()) in latest:
                nexts[latest[values]], is_first[index] = index, False
            latest[values] = index
    return Distinct(np.flatnonzero(is_first).astype(np.int32), nexts)


def _targets(norm: Norm, quantizer: Quantizer | None, centroids: Array, distinct: Distinct) -> Targets:
    """The distinct centroids, in their own order."""
    count = len(distinct.firsts)
    ids, hidden = np.full(slots_for(count), -1, np.int32), np.arange(slots_for(len(centroids))) >= count
    ids[:count] = distinct.firsts
    unused = dict.fromkeys(Centroids._fields, np.empty(0))  # they serve centroids that move
    slotted = Centroids(**unused)._replace(
        exact=centroids, ids=ids, hidden=hidden, stale=~hidden, width=np.array(PANEL)
    )
    made = Filter(Direct() if quantizer is None else quantizer, slotted, 0, 0, FixedBudget(0))
    made.follow(team_for(centroids.size * QUANTIZE_COLUMN_SECONDS, CORES), every=True)
    panels = made.centroids
    if quantizer is None:
        wide = aligned(panels.values.shape, np.float64)
        wide[:] = panels.values
        panels = panels._replace(values=wide)
    quantized = panels.quantized._replace(words=NOT_QUANTIZED.words)  # the panels have them too
    return Targets(norm, made.quantizer, slotted, panels._replace(quantized=quantized))


type _Forms = list[tuple[tuple[int, ...], Any]]  # the shape and type of each array of a `Scratch`


def _scratch_forms(k: int, distinct: int, dims: int) -> _Forms:
    """Wide rows need a tall tile, to share the cost of reading each panel; narrow ones, a tile in cache."""
    slots = slots_for(distinct) | PANEL  # an odd number of cache lines, or the rows would crowd one set
    words = quantized_words(Int16(), dims) if k >= LEAST_QUANTIZED else 1
    rows = max(TILE_BYTES // (4 * (slots + words)), min(dims // 4, TILE_BYTES // words))
    rows = min(max(rows // HEIGHT * HEIGHT, HEIGHT), TILE_ROWS)
    each_row, each_candidate = (rows + THREAD_GAP,), (slots_for(k) + THREAD_GAP,)
    forms = {
        "scores": ((rows, slots), np.int32),
        "minima": ((rows, slots), np.int32),
        "words": ((rows, words), np.int32),
        "scales": ((SCALES, *each_row), np.float32),
        **dict.fromkeys(("likely", "cutoff"), (each_row, np.int32)),
        **dict.fromkeys(("squared_error", "linear_error", "stretch"), (each_row, np.float32)),
        **dict.fromkeys(("candidates", "keys"), (each_candidate, np.int32)),
        "distances": (each_candidate, np.float64),
        "table": ((2 * HEIGHT, MOST_UNFILTERED), np.float64),  # half of it is the gap
        "totals": ((THREAD_GAP,), np.float64),
    }
    return [forms[name] for name in Scratch._fields]


def _bytes_of(forms: _Forms) -> int:
    return sum(math.prod(shape) * np.dtype(kind).itemsize for shape, kind in forms)


def _most_threads(forms: _Forms) -> int:
    return max(1, min(CORES, MOST_SCRATCH_BYTES // _bytes_of(forms)))
