"""When Lloyd's loop stops. docs/algorithms.md gives the rules.

Each `check_` function returns the state, marked as stopped if its rule holds. A rule depends only on the rows
and the iteration's number, so a device that fuses iterations, or a fit that resumes, stops in the same place.
"""

import math
from dataclasses import replace

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.modules.ml_kmeans.kernels.assigner import NO_FUSION, ClusterSums, FusedLimits
from chimod_server.modules.ml_kmeans.kernels.statistics import squared_shift
from chimod_server.modules.ml_kmeans.lloyd.state import LloydOptions, LloydState
from chimod_server.modules.ml_kmeans.lloyd.statistics import Cost, masses_of
from chimod_server.modules.ml_kmeans.lloyd.typical import typical_distance
from chimod_server.numerics.csr_view import row_size
from chimod_server.passes.rows import Rows
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

# An update that saves a small enough share of the objective ends a fit. Large clusters creep on for longer,
# so the share falls with their rows, up to a point; and it rises with the root of what an iteration costs.
GAIN_SCALE, LARGEST_CLUSTER, MOST_GAIN = 1e-6, 2000, 1e-3
ROUNDING_STEPS = 2
AS_IF_DENSE = 512  # up to these columns, sparse rows get the start and the stop of their dense form
ROW_OVERHEAD = 16  # what a row costs each centroid beside its columns, counted in columns
# The gain is looked at after about this much work, as a device is faster while it fuses iterations.
WORK_BETWEEN_CHECKS, LONGEST_INTERVAL = 5e7, 64


def work_of(info: RowsInfo, k: int) -> float:
    """The multiplications in a full assignment of the rows. It depends on nothing about the machine."""
    return info.rows * k * ((info.dims if info.dims <= AS_IF_DENSE else row_size(info)) + ROW_OVERHEAD)


def check_accuracy(rows: Rows, rules: LloydOptions, at: LloydState) -> Steps[LloydState]:
    assert rules.accuracy is not None
    units = yield from rows.run(Cost(rules.metric, at.centroids))
    now = at._replace(objective=rules.metric.objective(units))
    return now.stopped_by("accuracy") if abs(now.objective - at.objective) < rules.accuracy else now


def check_tol(
    rows: Rows, rules: LloydOptions, at: LloydState, sums: ClusterSums, old: Array
) -> Steps[LloydState]:
    """The centroids have just moved from `old`."""
    shift = squared_shift(frozen(old), frozen(at.centroids))
    if not shift or not rules.tol:  # a shift of zero may be an underflow
        close = not shift and np.array_equal(old, at.centroids)
    elif shift > _largest_shift(rows.info, rules):
        close = False
    else:
        close = shift <= rules.tol * (yield from rules.variance.of(rows, sums))
    return at.stopped_by("tol") if close else at


def check_gain(
    rows: Rows, rules: LloydOptions, at: LloydState, sums: ClusterSums, old: Array
) -> Steps[LloydState]:
    """The centroids have just moved from `old`, to which the `sums` belong.

    The gain is set against the objective of typical rows. One far row can make the variance, or the true
    objective, as large as it likes.
    """
    info, metric, k = rows.info, rules.metric, len(old)
    if not sums.moved:
        return at.stopped_by("converged")
    if at.iteration % _interval(info, k):
        return at
    if (info.weights is not None or metric.unit) and _equal_but_for_rounding(old, at.centroids):
        return at.stopped_by("converged")
    # What moving a centroid to its mean saves is its mass times the distance moved. For a median, no more.
    moved, masses = Block(at.centroids), masses_of(info, sums)
    distances = metric.exact_distances(old, replace(info, nonzeros=None)).own(
        moved, np.arange(k, dtype=np.int32)
    )
    gain = math.fsum((masses * distances).tolist())
    negligible = min(
        GAIN_SCALE * math.sqrt(work_of(info, k)) / min(info.rows / k, LARGEST_CLUSTER), MOST_GAIN
    )
    if gain <= negligible * at.objective:  # an earlier objective is higher, so it can only rule a stop out
        typical = yield from typical_distance(rows, metric, at.centroids)
        at = at._replace(objective=typical * math.fsum(masses.tolist()))
    return at.stopped_by("converged") if gain <= negligible * at.objective else at


def fusion_limits(info: RowsInfo, rules: LloydOptions, at: LloydState) -> FusedLimits:
    """How far a device may go by itself from `at`, without passing an iteration that a rule has to see."""
    iterations, metric = rules.most_iters - at.iteration - 1, rules.metric
    if rules.until_converged:
        iterations = min(iterations, -(at.iteration + 1) % _interval(info, len(at.centroids)))
    plain_means = metric.center == "mean" and metric.norm is not None and info.weights is None
    if not iterations or not plain_means or rules.accuracy:
        return NO_FUSION
    shift = NO_FUSION.shift if rules.tol is None else _largest_shift(info, rules)
    return FusedLimits(iterations, shift, filled=rules.on_empty != "keep", unit=metric.unit)


def _equal_but_for_rounding(old: Array, new: Array) -> bool:
    """A weighted or scaled mean of equal rows can just miss them, and spare centroids then trade them."""
    return bool((np.abs(new - old) <= ROUNDING_STEPS * np.spacing(np.abs(old))).all())


def _interval(info: RowsInfo, k: int) -> int:
    return min(math.ceil(WORK_BETWEEN_CHECKS / work_of(info, k)), LONGEST_INTERVAL)


def _largest_shift(info: RowsInfo, rules: LloydOptions) -> float:
    """A greater squared shift than this is not within `tol`. Finding it takes no pass."""
    return rules.tol * rules.variance.at_most(info) if rules.tol else 0.0
