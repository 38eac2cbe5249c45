"""The `ml_fuzzy_cmeans` module: each centre is the mean of the rows, weighted by membership ** m."""

import threading
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from chimod_server.modules.ml_fuzzy_cmeans.memberships import FuzzyMemberships
from chimod_server.modules.soft.batch import Batch
from chimod_server.modules.soft.loop import Estimate, Run, Step
from chimod_server.modules.soft.module import SoftModule
from chimod_server.modules.soft.moments import Means, origin_near
from chimod_server.modules.soft.passes import scan_batches, summed, thread_bytes
from chimod_server.numerics.elementary import logs
from chimod_server.passes.rows import Rows
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block
from clio_client.contract.results import Model
from clio_client.contract.soft import LARGEST_M, FuzzyParams, FuzzyResult
from clio_client.errors import DataError

FAINT_MASS = 1e-100  # below it, a cluster's powers of memberships may have underflowed
CENTER_COPIES = 10  # the last, the next, the best and the saved centres, and the arrays between them
MERGED = 1e-4  # centres are as good as one if their variance is below this share of the rows' about them


@dataclass(frozen=True)
class _Peaks:
    """Each cluster's largest membership, among the rows that have weight."""

    memberships: FuzzyMemberships

    def run(self, shard: Shard) -> Steps[Array]:
        peaks, lock = np.zeros(self.memberships.k), threading.Lock()

        def use(_: slice, piece: Block, batch: Batch) -> None:
            weighted = True if piece.weights is None else piece.weights > 0
            found = batch.table[:, : len(piece)].max(axis=1, where=weighted, initial=0)
            with lock:
                np.maximum(peaks, found, out=peaks)

        yield from scan_batches(shard, self.memberships, use)
        return peaks

    def merge(self, first: Array, second: Array) -> Array:
        return np.maximum(first, second)


@dataclass(frozen=True)
class _FuzzyMethod:
    rows: Rows
    m: float

    default_tol: ClassVar[float] = 1e-9

    def started(self, centers: Array) -> Steps[Estimate]:
        yield from ()
        return {"centers": centers, "m": np.asarray(self.m)}

    def improved(self, estimate: Estimate) -> Steps[Step]:
        centers = estimate["centers"]
        means, powers = Means(origin_near(centers)), FuzzyMemberships(centers, self.m, powered=True)
        sums = yield from summed(self.rows, powers, means)
        if sums.masses.min() < FAINT_MASS:  # a weighted mean is the same with its weights scaled up
            peaks = yield from self.rows.run(_Peaks(replace(powers, powered=False)))
            scaled = replace(powers, log_peaks=logs(np.where(peaks > 0, peaks, 1.0)))
            sums = yield from summed(self.rows, scaled, means)
        moved = np.where(sums.masses[:, None] > 0, means.origin + sums.shifts, centers)
        return Step({**estimate, "centers": moved}, sums.totals)

    def has_converged(self, run: Run, step: Step, tol: float) -> bool:
        shifts = np.square(step.estimate["centers"] - run.estimate["centers"]).sum(axis=1)
        return float(shifts.max()) <= tol * step.totals.nearest / step.totals.weight


class FuzzyModule(SoftModule[FuzzyParams]):
    params = FuzzyParams
    name = "fuzzy c-means"
    has_densities = False

    def method(self, rows: Rows, params: FuzzyParams) -> _FuzzyMethod:
        return _FuzzyMethod(rows, params.m)

    def memberships(self, estimate: Estimate) -> FuzzyMemberships:
        return FuzzyMemberships(estimate["centers"], float(estimate["m"]))

    def loop_bytes(self, info: RowsInfo, params: FuzzyParams) -> int:
        k, dims = params.k, info.dims
        return thread_bytes(info, k, Means(np.zeros(dims)).shape(k, dims)) + 8 * CENTER_COPIES * k * dims

    def check_arrays(self, model: Model) -> None:
        m = model.arrays.get("m")
        if m is None or m.shape or not 1 < m <= LARGEST_M:
            raise DataError("a fuzzy model's arrays must have m, one number above 1")

    def result(self, rows: Rows, params: FuzzyParams, run: Run, **fields: Any) -> FuzzyResult:
        return FuzzyResult(**fields, warnings=_warnings(run))


def _warnings(run: Run) -> tuple[str, ...]:
    """With many columns or a large m, the optimum itself can be every centre at the mean of the rows."""
    centers = run.estimate["centers"]
    k, distinct = len(centers), len({center.tobytes() for center in centers})
    if k > 1 and centers.var(axis=0).sum() < MERGED * run.progress.mean_nearest:
        return ("the centres have merged, so every membership is near 1/k; try an m nearer 1",)
    if distinct < k:
        return (f"only {distinct} of k={k} centres are distinct; centres that start equal stay equal",)
    return ()
