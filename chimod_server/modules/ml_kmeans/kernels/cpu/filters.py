"""The filter in use, and the step down to a finer one when the data proves too fine for it.

The bounds are true distances whichever filter made them, so the filter may change between any two blocks.
"""

from __future__ import annotations

import threading

import numpy as np

from chimod_server.devices.cpu.crew import ALONE, Crew
from chimod_server.devices.cpu.memory import aligned
from chimod_server.modules.ml_kmeans.kernels.cpu.codings import Coding, Direct, Int8
from chimod_server.modules.ml_kmeans.kernels.cpu.encode import code_words, new_codes
from chimod_server.modules.ml_kmeans.kernels.cpu.panels import write_panels
from chimod_server.modules.ml_kmeans.kernels.cpu.plan import CODED_RANGE, Plan
from chimod_server.modules.ml_kmeans.kernels.cpu.records import (
    FACTS,
    PANEL,
    REACH,
    SCORED,
    SCRATCH,
    SETTLING,
    Centroids,
    CodedCentroids,
    Codes,
)
from chimod_server.passes.resources import Budget
from clio_client.contract.blocks import Array

ORIGIN_SAMPLE = 256
PATIENCE = 200_000  # scores' worth of time that a filter may lose before it is dropped
NO_CODES = Codes(np.empty((0, 0), np.int32), np.empty((FACTS, 0), np.float32))
NO_LIMITS = np.zeros(3, np.float32)


class Filter:
    """One coding of the centroids and of the rows."""

    def __init__(
        self, coding: Coding, centroids: Centroids, rows: int, scratch_rows: int, budget: Budget
    ) -> None:
        """`rows` are those whose codes are worth keeping: all, or none."""
        self.coding, self._source, self._budget = coding, centroids, budget
        exact, slots, dims = centroids.exact, len(centroids.ids), centroids.exact.shape[1]
        self._kept: Codes | None = None
        self._scratch, self._taken = NO_CODES, 0
        if isinstance(coding, Direct):
            panels = aligned((slots // PANEL, dims, PANEL), exact.dtype)
            self.centroids = CodedCentroids(NO_CODES, panels, exact[0], NO_LIMITS)
            return
        self.centroids = CodedCentroids(
            codes=new_codes(coding, slots, dims),
            panels=aligned((slots // PANEL, -(-dims // coding.columns_a_word()), PANEL), np.int32),
            origin=_origin(exact),
            limits=np.zeros(3, np.float32),
        )
        self.centroids.codes.facts.fill(0)
        nbytes = rows * 4 * (code_words(coding, dims) + FACTS)
        if rows and budget.take(nbytes):
            self._kept, self._taken = new_codes(coding, rows, dims, budget.spare), nbytes
        self._scratch = new_codes(coding, scratch_rows, dims)

    def codes_from(self, start: int) -> tuple[Codes, int]:
        """The rows' codes, and where a block from this row starts in them."""
        kept = self._kept  # another thread may be closing this filter
        return (self._scratch, SCRATCH) if kept is None else (kept, start)

    def follow(self, crew: Crew, every: bool) -> bool:
        """Catch up with the centroids. Returns whether they are within the range that a code can hold."""
        write_panels(crew, self.coding, self._source, every, self.centroids)
        return self._scratch is NO_CODES or bool(self.centroids.limits[REACH] < CODED_RANGE[1] * 2**11)

    def close(self) -> None:
        self._budget.give(self._taken)
        self._kept, self._taken = None, 0


class Filters:
    def __init__(
        self, plan: Plan, centroids: Centroids, rows: int, scratch_rows: int, budget: Budget
    ) -> None:
        self._terms = centroids, rows * plan.keep_codes, scratch_rows, budget
        self._codings = iter(plan.codings)
        # The scores whose saving one step of settling eats.
        self._int8_step = 22 + 3000 // centroids.exact.shape[1]
        self._lock = threading.Lock()
        self._current: Filter | None = None
        self._before = 0, 0  # the work that the pass had done when the current filter began

    @property
    def current(self) -> Filter:
        assert self._current is not None
        return self._current

    def begin_pass(self, crew: Crew) -> None:
        """Call once the centroids have moved."""
        self._before = 0, 0
        if self._current is None or not self._current.follow(crew, every=False):
            self._step_down(crew)

    def judge(self, used: Filter, work: Array) -> None:
        """Weigh what the filter has saved, over the next finer one, against the doubts that it has left."""
        if isinstance(used.coding, Direct):
            return
        with self._lock:
            if used is self._current:
                done = work.sum(axis=0).tolist()
                scored, settling = done[SCORED] - self._before[0], done[SETTLING] - self._before[1]
                if scored - settling * (self._int8_step if isinstance(used.coding, Int8) else 16) < -PATIENCE:
                    self._before = done[SCORED], done[SETTLING]
                    self._step_down(ALONE)

    def _step_down(self, crew: Crew) -> None:
        self.close()
        for coding in self._codings:
            finer = Filter(coding, *self._terms)
            if finer.follow(crew, every=True):
                self._current = finer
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
