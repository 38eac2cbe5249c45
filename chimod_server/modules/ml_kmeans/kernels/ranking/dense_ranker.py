"""The `Ranker` for dense rows under a norm. It chooses a method, and gives way to the next if that loses."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numba import typeof

from chimod_server.devices.cpu.jit import frozen
from chimod_server.devices.cpu.memory import aligned
from chimod_server.devices.cpu.team import ALONE, SHORTEST_SHARE, team_for
from chimod_server.devices.cpu.thread_pool import CORES
from chimod_server.modules.ml_kmeans.kernels.ranking.dense_plan import (
    MOST_BOXED_DIMS,
    MOST_PANEL_BYTES,
    Way,
    possible_ways,
    ways_for,
)
from chimod_server.modules.ml_kmeans.kernels.ranking.filtered import LEAST_QUANTIZED
from chimod_server.modules.ml_kmeans.kernels.ranking.products import PRODUCTS
from chimod_server.modules.ml_kmeans.kernels.ranking.ranker import LABEL, Ranker, shaped
from chimod_server.modules.ml_kmeans.kernels.ranking.records import HEIGHT, NO_COPY, Method, Ranked, slots_for
from chimod_server.numerics.norms import Euclidean, Norm
from chimod_server.passes.widen import LAID_OUT
from clio_client.contract.blocks import Array, Csr
from clio_client.contract.results import Prediction

PATIENCE = 1e-3  # seconds that a way may lose before the next takes over
RETRY_SHARE = 1 / 32  # of the time that may go to trying a way again once it has lost
QUANTIZED_VALUE_BYTES, SLOT_BYTES = 5, 96  # two filters and the words behind one; all else for a centroid
TREE_COPIES = 6  # of the centroids, while a tree is built
MOST_SCRATCH_BYTES = 256 << 20  # of one method, for all threads
MOST_SHARED_VALUES = 1 << 13  # in centroids whose scratch space, about 100 KB a thread, outlives them

type _Kernel = Callable[..., tuple[float, float]]
# Compiled, by all that decides their arguments' types. Finding those takes longer than a small call does.
_kernels: dict[object, _Kernel] = {}


class _ScratchPool:
    """Scratch space of one form. A call takes it away while it runs, and one that finds none makes more."""

    def __init__(self, method: Method, k: int, slots: int, dims: int, kind: np.dtype[Any]) -> None:
        self._record, self._forms = method.scratch, method.forms(k, slots, dims, kind)
        each = sum(math.prod(shape) * np.dtype(item).itemsize for shape, item in self._forms.values())
        self.threads = max(1, min(CORES, MOST_SCRATCH_BYTES // each))
        self.nbytes = self.threads * each
        self.spare: deque[Any] = deque(maxlen=1)

    def new(self, threads: int) -> Any:
        forms = self._forms.items()
        return self._record(**{name: aligned((threads, *shape), item) for name, (shape, item) in forms})


# A stream makes a ranker for each batch, and new scratch space would cost as much as a small batch does.
_shared_pool = lru_cache(4)(_ScratchPool)


@dataclass(slots=True)
class _Built:
    kernel: _Kernel
    ranked: Ranked
    pool: _ScratchPool


class DenseRanker(Ranker):
    def __init__(self, norm: Norm, centroids: Array, rows: float = math.inf, roots: bool = False) -> None:
        """`rows` are about all that it will rank. With `roots`, it writes the distances' square roots."""
        firsts, nexts = _distinct_of(centroids)
        self._ranked = Ranked(norm, frozen(centroids), firsts, nexts, np.array(int(roots)), None)
        self._shape = len(firsts), centroids.shape[1], centroids.itemsize, isinstance(norm, Euclidean)
        self._rows = rows
        self._built: dict[Method, _Built] = {}
        self._pools: dict[object, _ScratchPool] = {}  # by kernel, as the filters can share one
        self._losses: dict[Way, float] = {}  # seconds by which each has been slower than the next
        # By `bits`: the base-2 logarithm of `top`, rounded up, so that few are kept.
        self._plans: dict[int, tuple[Way, ...]] = {}
        self._current: dict[int, tuple[Way, _Built]] = {}
        self._surplus_seconds = 0.0  # what a row cost in the last call, beyond its way's estimate

    @property
    def nbytes(self) -> int:
        layouts = sum(self._bytes_of(built.ranked.layout) for built in list(self._built.values()))
        return layouts + sum(pool.nbytes for pool in list(self._pools.values()))

    def build(self, top: int) -> None:
        self._switch_to_best((top - 1).bit_length())

    def seconds(self, rows: int, row_size: float, top: int) -> float:
        return rows * (self._way((top - 1).bit_length()).row_seconds + self._surplus_seconds)

    def ready_seconds(self, values: Array | Csr, top: int) -> float:
        current = self._current.get((top - 1).bit_length())
        return current[0].row_seconds + self._surplus_seconds if current else math.inf

    def rank(self, values: Array | Csr, top: int, labels: Array, distances: Array, threads: int) -> float:
        bits = (top - 1).bit_length()
        way, built = self._current.get(bits) or self._switch_to_best(bits)
        rows, pool, team = len(values), built.pool, ALONE
        if rows > HEIGHT and rows * way.row_seconds > SHORTEST_SHARE:
            team = team_for(rows * way.row_seconds, min(threads, pool.threads))
        try:
            scratch = pool.spare.pop()
        except IndexError:
            scratch = None
        if scratch is None or (team is not ALONE and len(scratch.totals) < team.size):
            scratch = pool.new(team.size)
        surplus, farthest = built.kernel(team, built.ranked, scratch, values, labels, distances)
        pool.spare.append(scratch)
        if surplus or self._surplus_seconds or self._losses:
            self._judge(way, bits, rows, surplus)
        return farthest

    def rank_few(self, values: Any, top: int | None, limit: float) -> Prediction | None:
        """`rank` and its callers' checks as one function, which saves a tenth of the time of one row.

        None leaves the rows to `rank`: they are many or not laid out, a distance is not below `limit`, or
        something must first be built.
        """
        places, bits = (top, (top - 1).bit_length()) if top else (1, 0)
        if (current := self._current.get(bits)) is None:
            return None
        (way, built), (rows, dims) = current, values.shape
        if rows * way.row_seconds > SHORTEST_SHARE or self._losses:
            return None
        if dims != self._shape[1] or values.flags.num & LAID_OUT != LAID_OUT:
            return None
        try:
            scratch = built.pool.spare.pop()
        except IndexError:
            return None
        labels, distances = np.empty(rows * places, LABEL), np.empty(rows * places)
        surplus, farthest = built.kernel(ALONE, built.ranked, scratch, values, labels, distances)
        built.pool.spare.append(scratch)
        if surplus:
            self._judge(way, bits, rows, surplus)
        if not farthest < limit:
            return None
        return shaped(labels, distances, top) if top else Prediction(labels, distances)

    def _ways(self, bits: int) -> tuple[Way, ...]:
        if bits not in self._plans:
            self._plans.setdefault(bits, ways_for(*self._shape, 1 << bits, self._rows))
        return self._plans[bits]

    def _way(self, bits: int) -> Way:
        return next(way for way in self._ways(bits) if self._losses.get(way, 0) < PATIENCE)

    def _judge(self, used: Way, bits: int, rows: int, surplus: float) -> None:
        """Set the time of a call's surplus against what its way saves. Ways given up earn another try."""
        extra = (surplus / rows - used.expected) * used.surplus_seconds
        self._surplus_seconds = extra if extra > 0 else 0.0
        if not self._losses and extra <= used.saving:
            return
        for way in self._ways(bits):
            gain = way.saving - extra if way is used else used.row_seconds * RETRY_SHARE
            if (loss := self._losses.pop(way, 0) - rows * gain) > 0:
                self._losses[way] = loss
            if way is used:
                break
        if self._way(bits) is not used:
            self._current.pop(bits, None)

    def _switch_to_best(self, bits: int) -> tuple[Way, _Built]:
        way = self._way(bits)
        while not (built := self._built.get(way.method) or self._build(way.method)):
            self._losses[way] = math.inf
            way = self._way(bits)
        self._current[bits] = way, built
        return way, built

    def _build(self, method: Method) -> _Built | None:
        if (layout := method.layout(self._ranked)) is None:
            return None
        ranked, exact = self._ranked._replace(layout=layout), self._ranked.exact
        make_pool = _shared_pool if method is PRODUCTS and exact.size <= MOST_SHARED_VALUES else _ScratchPool
        pool = make_pool(method, len(exact), slots_for(len(ranked.firsts)), exact.shape[1], exact.dtype)
        if (form := (method, type(ranked.norm), exact.dtype)) not in _kernels:
            sample = ALONE, ranked, pool.new(1), exact, np.empty(0, LABEL), np.empty(0)
            _kernels[form] = method.kernel.compile(tuple(map(typeof, sample)))
        built = _Built(_kernels[form], ranked, self._pools.setdefault(method.kernel, pool))
        return self._built.setdefault(method, built)

    def _bytes_of(self, part: Any) -> int:
        if isinstance(part, tuple):
            return sum(map(self._bytes_of, part))
        return 0 if part is self._ranked.exact else int(part.nbytes)


@lru_cache(64)
def dense_ranker_bytes(k: int, dims: int, itemsize: int) -> int:
    """The most that a `DenseRanker` can take: its layouts and scratch space."""
    slots, kind = slots_for(k), np.dtype(f"f{itemsize}")
    value_bytes = itemsize * (1 + TREE_COPIES * (dims <= MOST_BOXED_DIMS))
    value_bytes += QUANTIZED_VALUE_BYTES * (k >= LEAST_QUANTIZED)
    plain = 2 * min(slots * dims * itemsize, MOST_PANEL_BYTES)
    methods = {
        way.method.kernel: way.method
        for count in (1, k)
        for way in possible_ways(count, dims, itemsize, True, 1)
    }
    pools = sum(_ScratchPool(method, k, slots, dims, kind).nbytes for method in methods.values())
    return slots * (dims * value_bytes + SLOT_BYTES) + plain + pools


def _distinct_of(centroids: Array) -> tuple[Array, Array]:
    """`Ranked.firsts` and `Ranked.nexts`."""
    firsts, nexts = np.arange(len(centroids), dtype=np.int32), np.full(len(centroids), NO_COPY, np.int32)
    if len(set(centroids[:, 0].tolist())) == len(centroids):
        return firsts, nexts
    checksums = centroids.view(np.uint32).sum(axis=1, dtype=np.uint32)
    ordered = np.sort(checksums)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    latest: dict[bytes, int] = {}
    for index in np.flatnonzero(np.isin(checksums, repeated)).tolist():
        if (values := centroids[index].tobytes()) in latest:
            nexts[latest[values]] = index
        latest[values] = index
    return np.delete(firsts, nexts[nexts != NO_COPY]), nexts
