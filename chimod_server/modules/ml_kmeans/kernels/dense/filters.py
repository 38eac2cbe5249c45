"""The filter in use, and the step down to a finer one when the data proves too fine for it.

The bounds are true distances whichever filter made them, so the filter may change between any two blocks.
"""

import threading

import numpy as np

from chimod_server.devices.cpu.memory import aligned
from chimod_server.devices.cpu.team import ALONE, Team
from chimod_server.modules.ml_kmeans.kernels.dense.panels import write_panels
from chimod_server.modules.ml_kmeans.kernels.dense.plan import Plan
from chimod_server.modules.ml_kmeans.kernels.dense.projection import NO_AXES
from chimod_server.modules.ml_kmeans.kernels.dense.quantize import new_quantized, quantized_words
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import (
    QUANTIZED_RANGE,
    Direct,
    Int8,
    Quantizer,
    origin_of,
)
from chimod_server.modules.ml_kmeans.kernels.dense.records import (
    HEADER,
    LIMITS,
    LONGEST,
    PANEL,
    RECHECK_STEPS,
    SCALES,
    SCORED,
    SCRATCH,
    WORST_SHARE,
    CentroidPanels,
    Centroids,
    Quantized,
)
from chimod_server.passes.resources import Budget
from clio_client.contract.blocks import Array

PATIENCE = 200_000  # scores' worth of time that a filter may lose before it is dropped
# A step of a re-check costs as much as a filter saves on this many scores. Int8 saves less on narrow rows.
INT16_STEP, INT8_STEP, INT8_STEP_COLUMNS = 16, 40, 4000
INT8_WORST_SHARE = 0.04  # of a centroid's length that rounding may lose; a few large values make it more
NOT_QUANTIZED = Quantized(np.empty((0, 0), np.int32), np.empty((SCALES, 0), np.float32))
LONGEST_QUANTIZED = QUANTIZED_RANGE[1] * 2**11  # a vector of the largest values, in the most columns
NO_LIMITS = np.zeros(LIMITS, np.float32)


class Filter:
    """The centroids and the rows in one quantizer's form."""

    def __init__(
        self,
        quantizer: Quantizer,
        centroids: Centroids,
        rows: int,
        scratch_rows: int,
        budget: Budget,
        axes: Array = NO_AXES,
    ) -> None:
        """`rows` are those that are worth keeping quantized: all, or none."""
        self.quantizer, self._source, self._budget = quantizer, centroids, budget
        exact, slots, dims = centroids.exact, len(centroids.ids), axes.shape[1] or centroids.exact.shape[1]
        self._kept: Quantized | None = None
        self._scratch, self._taken = NOT_QUANTIZED, 0
        if isinstance(quantizer, Direct):
            panels = aligned((slots // PANEL, dims, PANEL), exact.dtype)
            self.centroids = CentroidPanels(NOT_QUANTIZED, panels, exact[0], NO_AXES, NO_LIMITS)
            return
        self.centroids = CentroidPanels(
            quantized=new_quantized(quantizer, slots, dims),
            values=aligned((slots // PANEL, quantized_words(quantizer, dims) - HEADER, PANEL), np.int32),
            origin=origin_of(exact),
            axes=axes,
            limits=np.zeros(LIMITS, np.float32),
        )
        self.centroids.quantized.scales.fill(0)
        nbytes = rows * 4 * (quantized_words(quantizer, dims) + SCALES)
        if rows and budget.take(nbytes):
            self._kept, self._taken = new_quantized(quantizer, rows, dims, budget.spare), nbytes
        self._scratch = new_quantized(quantizer, scratch_rows, dims)

    def quantized_from(self, start: int) -> tuple[Quantized, int]:
        """The quantized rows, and where a block from this row starts in them."""
        kept = self._kept  # another thread may be closing this filter
        return (self._scratch, SCRATCH) if kept is None else (kept, start)

    def follow(self, team: Team, every: bool) -> bool:
        """Catch up with the centroids. Returns whether this filter can still serve for them."""
        write_panels(team, self.quantizer, self._source, every, self.centroids)
        limits = self.centroids.limits
        too_coarse = isinstance(self.quantizer, Int8) and limits[WORST_SHARE] > INT8_WORST_SHARE
        return bool(limits[LONGEST] < LONGEST_QUANTIZED and not too_coarse)

    def close(self) -> None:
        self._budget.give(self._taken)
        self._kept, self._taken = None, 0


class Filters:
    def __init__(
        self, plan: Plan, centroids: Centroids, rows: int, scratch_rows: int, budget: Budget
    ) -> None:
        self._arguments = centroids, rows if plan.keep_quantized else 0, scratch_rows, budget
        self._quantizers = iter(plan.quantizers)
        self._axes = plan.axes  # for the first of them
        self._int8_step = INT8_STEP + INT8_STEP_COLUMNS // centroids.exact.shape[1]
        self._lock = threading.Lock()
        self._current: Filter | None = None
        self._before = 0, 0  # the work that the pass had done when the current filter began

    @property
    def current(self) -> Filter:
        assert self._current is not None
        return self._current

    def begin_pass(self, team: Team) -> None:
        """Call once the centroids have moved."""
        self._before = 0, 0
        if self._current is None or not self._current.follow(team, every=False):
            self._step_down(team)

    def judge(self, used: Filter, work: Array) -> None:
        """Weigh what the filter has saved, over the next finer one, against its re-checks."""
        if isinstance(used.quantizer, Direct):
            return
        with self._lock:
            if used is self._current:
                done = work.sum(axis=0).tolist()
                scored, steps = done[SCORED] - self._before[0], done[RECHECK_STEPS] - self._before[1]
                step = self._int8_step if isinstance(used.quantizer, Int8) else INT16_STEP
                if steps * step - scored > PATIENCE:
                    self._before = done[SCORED], done[RECHECK_STEPS]
                    self._step_down(ALONE)

    def _step_down(self, team: Team) -> None:
        self.close()
        for quantizer in self._quantizers:
            finer, self._axes = Filter(quantizer, *self._arguments, self._axes), NO_AXES
            if finer.follow(team, every=True):
                self._current = finer
                return
            finer.close()

    def close(self) -> None:
        if self._current is not None:
            self._current.close()
