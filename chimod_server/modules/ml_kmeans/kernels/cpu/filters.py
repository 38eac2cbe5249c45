"""The filter in use, and the step down to a finer one when the data proves too fine for it.

The bounds are true distances whichever filter made them, so the filter may change between any two blocks.
"""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.vector import aligned
from chimod_server.modules.ml_kmeans.kernels.cpu.assign import SCRATCH
from chimod_server.modules.ml_kmeans.kernels.cpu.codings import Coding, Direct, Int8
from chimod_server.modules.ml_kmeans.kernels.cpu.encode import code_words, encode, new_codes
from chimod_server.modules.ml_kmeans.kernels.cpu.layout import any_of_panel, write_panel
from chimod_server.modules.ml_kmeans.kernels.cpu.plan import CODED_RANGE, Plan
from chimod_server.modules.ml_kmeans.kernels.cpu.records import (
    FACTS,
    NORM,
    PANEL,
    REACH,
    RESIDUAL,
    WORST_RESIDUAL,
    WORST_SHARE,
    Centroids,
    CodedCentroids,
    Codes,
)
from chimod_server.modules.ml_kmeans.kernels.error import FLOOR
from chimod_server.passes.resources import Budget
from clio_client.contract.blocks import Array

ORIGIN_SAMPLE = 256
PATIENCE = 200_000  # scores' worth of time that a filter may lose before it is dropped
PANEL_ORDER = np.arange(PANEL, dtype=np.int32)


class Filter:
    """One coding of the centroids and of the rows."""

    def __init__(self, coding: Coding, plan: Plan, centroids: Centroids, rows: int, budget: Budget) -> None:
        self.coding, self._source, self._budget = coding, centroids, budget
        (k, dims), direct = centroids.exact.shape, isinstance(coding, Direct)
        depth = 0 if isinstance(coding, Direct) else -(-dims // coding.columns_a_word())
        self.centroids = CodedCentroids(
            codes=new_codes(coding, len(centroids.ids), dims),
            panels=aligned((-(-k // PANEL), depth, PANEL), np.int32),
            origin=centroids.exact[0] if direct else _origin(centroids.exact),
            limits=np.zeros(3, np.float32),
        )
        self.centroids.codes.facts[NORM] = np.inf
        nbytes = rows * 4 * (code_words(coding, dims) + FACTS)
        self._taken = nbytes if plan.keep_codes and not direct and budget.take(nbytes) else 0
        self._kept = new_codes(coding, rows, dims) if self._taken else None
        self._scratch: dict[int, Codes] = {}
        self._tile_rows = plan.tile_rows

    def encode_centroids(self, stale: Array) -> bool:
        """Returns whether they are within the range that a code can hold."""
        if isinstance(self.coding, Direct):
            return True
        _encode_centroids(self.coding, self._source, stale, self.centroids)
        return bool(self.centroids.limits[REACH] < CODED_RANGE[1] * 2**11)

    def codes_for(self, worker: int, start: int) -> tuple[Codes, int]:
        if self._kept is not None:
            return self._kept, start
        if worker not in self._scratch:
            self._scratch[worker] = new_codes(self.coding, self._tile_rows, self._source.exact.shape[1])
        return self._scratch[worker], SCRATCH

    def close(self) -> None:
        self._budget.give(self._taken)
        self._kept, self._taken = None, 0


class Filters:
    def __init__(self, plan: Plan, centroids: Centroids, rows: int, budget: Budget) -> None:
        self._plan, self._centroids, self._rows, self._budget = plan, centroids, rows, budget
        self._codings = iter(plan.codings)
        self._lock = threading.Lock()
        self._current: Filter | None = None
        self._saved = 0.0

    @property
    def current(self) -> Filter:
        assert self._current is not None
        return self._current

    def begin_pass(self) -> None:
        """Call once the centroids have moved."""
        self._saved = 0.0
        if self._current is None or not self._current.encode_centroids(self._centroids.stale):
            self._step_down()

    def judge(self, used: Filter, scored: int, settling: int) -> None:
        """Weigh what the filter saved on a block, over the next finer one, against the doubts it left."""
        if isinstance(used.coding, Direct):
            return
        with self._lock:
            if used is self._current:
                self._saved += scored - settling * (48 if isinstance(used.coding, Int8) else 16)
                if self._saved < -PATIENCE:
                    self._step_down()

    def _step_down(self) -> None:
        for coding in self._codings:
            self.close()
            finer = Filter(coding, self._plan, self._centroids, self._rows, self._budget)
            if finer.encode_centroids(np.ones_like(self._centroids.stale)):
                self._current, self._saved = finer, 0.0
                return
            finer.close()

    def close(self) -> None:
        if self._current is not None:
            self._current.close()


def _origin(centroids: Array) -> Array:
    """A point amid the data that a few far centroids do not drag away."""
    sample = centroids[:: -(-len(centroids) // ORIGIN_SAMPLE)].clip(-CODED_RANGE[1], CODED_RANGE[1])
    gaps = sample - sample.mean(axis=0)
    lengths = np.einsum("ij,ij->i", gaps, gaps)
    origin: Array = sample[lengths <= 4 * np.sort(lengths)[len(sample) // 2]].mean(axis=0)
    return origin


@kernel
def _encode_centroids(coding: Any, centroids: Centroids, stale: Array, out: CodedCentroids) -> None:
    reach = worst = share = 0.0
    for slot in range(len(centroids.exact)):
        if centroids.hidden[slot]:
            out.codes.facts[NORM, slot] = np.inf
            continue
        if stale[slot]:
            centroid, ahead = (
                centroids.exact[centroids.ids[slot]],
                centroids.ids[min(slot + 2, len(stale) - 1)],
            )
            encode(coding, centroid, out.origin, out.codes, slot, centroids.exact[ahead])
        length, residual = np.sqrt(out.codes.facts[NORM, slot]), out.codes.facts[RESIDUAL, slot]
        reach, worst = max(reach, length), max(worst, residual)
        share = max(share, (residual - 3 * FLOOR) / max(length, FLOOR))
    out.limits[REACH], out.limits[WORST_RESIDUAL], out.limits[WORST_SHARE] = reach, worst, share
    for slot in range(0, len(centroids.exact), PANEL):
        if any_of_panel(stale, slot):
            write_panel(
                out.panels[slot // PANEL], out.codes.words[slot:], PANEL_ORDER, centroids.hidden[slot:]
            )
