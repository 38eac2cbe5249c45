"""When Lloyd's loop stops. docs/algorithms.md gives the rules.

Each rule depends only on the rows and the iteration's number, so a device that fuses iterations, or a fit
that resumes from a checkpoint, stops in the same place.
"""

import math

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.modules.ml_kmeans.kernels.assigner import NO_FUSION, ClusterSums, FusedLimits
from chimod_server.modules.ml_kmeans.kernels.statistics import squared_shift
from chimod_server.modules.ml_kmeans.lloyd.state import LloydOptions, LloydState
from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from chimod_server.numerics.csr_view import row_size
from chimod_server.passes.rows import Rows
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array

# An iteration that lowers the objective by a smaller share is not worth having. The share grows with the
# work of an iteration, between these limits.
LEAST_GAIN, MOST_GAIN, GAIN_PER_WORK = 1e-7, 2e-4, 1e-13
ROW_OVERHEAD = 16  # what a row costs each centroid beside its columns, counted in columns

# Measuring the objective costs about as much as assigning the rows to this many centroids.
MEASURING_COST = 1024
LONGEST_INTERVAL = 8  # iterations between two measurements
CHEAP_WORK, CHEAP_INTERVAL = 1e7, 32  # below this work, an iteration costs less than a call from Python


def work_of(info: RowsInfo, k: int) -> float:
    """The multiplications in a full assignment of the rows. It depends on nothing about the machine."""
    return info.rows * k * (row_size(info) + ROW_OVERHEAD)


def measuring_interval(info: RowsInfo, rules: LloydOptions, k: int) -> int | None:
    """The iterations from one measurement of the objective to the next; None if no rule needs any."""
    if rules.accuracy:
        return 1
    if not rules.watches_gain:
        return None
    if work_of(info, k) < CHEAP_WORK:
        return CHEAP_INTERVAL
    return min(LONGEST_INTERVAL, math.ceil(MEASURING_COST / k))


def objective_reason(info: RowsInfo, rules: LloydOptions, at: LloydState, objective: float) -> str | None:
    """The rule that stops the loop, now that the objective has gone from that of `at` to this."""
    if rules.accuracy:
        return "accuracy" if abs(at.objective - objective) < rules.accuracy else None
    k = len(at.centroids)
    worthwhile = min(max(work_of(info, k) * GAIN_PER_WORK, LEAST_GAIN), MOST_GAIN)
    gain = (at.objective - objective) / (measuring_interval(info, rules, k) or 1)
    return "converged" if gain <= worthwhile * objective else None


def shift_reason(
    rows: Rows, rules: LloydOptions, sums: ClusterSums, old: Array, new: Array
) -> Steps[str | None]:
    """The rule that stops the loop, now that the centroids have moved from `old` to `new`."""
    if rules.tol is None:
        return "converged" if rules.watches_gain and not sums.moved else None
    shift = squared_shift(frozen(old), frozen(new))
    if not shift:  # which may be an underflow
        return "tol" if np.array_equal(old, new) else None
    if shift > _largest_shift(rows.info, rules):
        return None
    return "tol" if shift <= rules.tol * (yield from rules.variance.of(rows, sums)) else None


def fusion_limits(info: RowsInfo, rules: LloydOptions, at: LloydState) -> FusedLimits:
    """How far a device may go by itself from `at`, without passing an iteration that a rule has to see."""
    iterations = rules.most_iters - at.iteration - 1
    if interval := measuring_interval(info, rules, len(at.centroids)):
        iterations = min(iterations, -at.iteration % interval)
    if not iterations or not _takes_plain_means(info, rules.metric):
        return NO_FUSION
    shift = NO_FUSION.shift if rules.tol is None else _largest_shift(info, rules)
    return FusedLimits(iterations, shift, filled=rules.on_empty != "keep", unit=rules.metric.unit)


def _takes_plain_means(info: RowsInfo, metric: Metric) -> bool:
    """Whether updating the centroids is no more than a `FusedLimits` lets a device do."""
    return metric.center == "mean" and metric.norm is not None and info.weights is None


def _largest_shift(info: RowsInfo, rules: LloydOptions) -> float:
    """A greater squared shift than this is not within `tol`. Finding it takes no pass."""
    return rules.tol * rules.variance.at_most(info) if rules.tol else 0.0
