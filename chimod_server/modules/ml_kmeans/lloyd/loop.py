"""Lloyd's loop: the only one, whatever the metric, the device or the place of the rows."""

import math
from collections.abc import Iterable
from itertools import chain, islice, repeat
from typing import NamedTuple

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.modules.ml_kmeans.kernels.assigner import NO_FUSION, ClusterSums, FusedLimits
from chimod_server.modules.ml_kmeans.kernels.statistics import squared_shift
from chimod_server.modules.ml_kmeans.kernels.tasks import Assign
from chimod_server.modules.ml_kmeans.lloyd.empty import refilled
from chimod_server.modules.ml_kmeans.lloyd.statistics import Cost
from chimod_server.modules.ml_kmeans.lloyd.variance import Variance
from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from chimod_server.passes.checkpoints import as_arrays
from chimod_server.passes.rows import Rows
from chimod_server.passes.steps import Checkpoint, Steps
from clio_client.contract.blocks import Array
from clio_client.contract.results import Event

REASONS = ("iters", "tol", "accuracy")


class LloydOptions(NamedTuple):
    """How the loop runs. The options are those of `KMeansParams`."""

    metric: Metric
    iters: int
    variance: Variance  # one serves all the runs over the same rows
    tol: float | None = None
    accuracy: float | None = None
    on_empty: str = "keep"


class LloydState(NamedTuple):
    """All that the loop carries from one iteration to the next."""

    centroids: Array
    previous: Array | None = None  # the centroids that the last iteration assigned to
    counts: Array | None = None
    iteration: int = 0
    objective: float = math.inf  # of the centroids that the last iteration began with, for `accuracy`
    stopped: int = 0  # a place in REASONS; 0 until a rule other than `iters` stops the loop


def lloyd(rows: Rows, rules: LloydOptions, at: LloydState) -> Steps[LloydState]:
    metric = rules.metric
    while at.iteration < rules.iters and not at.stopped:
        totals = yield from rows.run(Assign(metric, at.centroids, at.previous, _fusion(rows, rules, at)))
        if passed := totals.fused:
            yield from _events(rules, at.iteration, passed.moves)
            at = LloydState(passed.centroids, passed.previous, None, at.iteration + len(passed.moves))
        objective, assigned_to = math.inf, at.centroids
        if rules.accuracy:
            objective = metric.objective((yield from rows.run(Cost(metric, at.centroids))))
            if abs(objective - at.objective) < rules.accuracy:
                return at._replace(stopped=REASONS.index("accuracy"))
        if rules.on_empty != "keep":
            assigned_to, totals = yield from refilled(
                rows, metric, rules.on_empty, at.centroids, at.previous, totals
            )
        moves, counts, centroids = [totals.moved], totals.counts.copy(), at.centroids
        if totals.moved:
            centroids = yield from metric.update(rows, totals, at.centroids)
        close = rules.tol is not None and (yield from _close(rows, rules, totals, at.centroids, centroids))
        # Once no row moves, none will in the iterations that are left.
        last = at.iteration + 1 if moves[0] or close or rules.accuracy else rules.iters
        yield from _events(rules, at.iteration, islice(chain(moves, repeat(0)), last - at.iteration))
        at = LloydState(centroids, assigned_to, counts, last, objective, REASONS.index("tol") * close)
        yield Checkpoint(as_arrays(at))
    return at


def _events(rules: LloydOptions, done: int, moves: Iterable[int]) -> Steps[None]:
    for iteration, moved in enumerate(moves, done + 1):
        yield Event(iteration, moved, total=rules.iters)


def _fusion(rows: Rows, rules: LloydOptions, at: LloydState) -> FusedLimits:
    if rules.accuracy or not rules.metric.takes_plain_means(rows.info):
        return NO_FUSION
    shift = -1.0 if rules.tol is None else _surely_far(rows, rules)
    return FusedLimits(rules.iters - at.iteration - 1, shift, rules.on_empty != "keep", rules.metric.unit)


def _surely_far(rows: Rows, rules: LloydOptions) -> float:
    """A greater squared shift than this is not within `tol`."""
    return rules.tol * rules.variance.at_most(rows.info) if rules.tol else 0.0


def _close(rows: Rows, rules: LloydOptions, totals: ClusterSums, old: Array, new: Array) -> Steps[bool]:
    shift = squared_shift(frozen(old), frozen(new))
    if not shift or not rules.tol:
        return not shift and np.array_equal(old, new)
    return shift <= _surely_far(rows, rules) and shift <= rules.tol * (
        yield from rules.variance.of(rows, totals)
    )
