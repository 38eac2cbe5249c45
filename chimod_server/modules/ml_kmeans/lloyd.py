"""Lloyd's loop: the only one, whatever the metric, the device or the place of the rows."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.modules.ml_kmeans.census import Cost
from chimod_server.modules.ml_kmeans.empty import refilled
from chimod_server.modules.ml_kmeans.kernels.assigner import Totals
from chimod_server.modules.ml_kmeans.kernels.census.count import squared_shift
from chimod_server.modules.ml_kmeans.metrics import Metric
from chimod_server.modules.ml_kmeans.saving import as_arrays
from chimod_server.modules.ml_kmeans.tasks import Assign
from chimod_server.modules.ml_kmeans.variance import Variance
from chimod_server.passes.rows import Rows
from chimod_server.passes.steps import Checkpoint, Steps
from clio_client.contract.blocks import Array
from clio_client.contract.results import Event

REASONS = ("iters", "tol", "accuracy")


class Rules(NamedTuple):
    """How the loop runs. The options are those of `KMeansParams`."""

    metric: Metric
    iters: int
    variance: Variance  # one serves all the runs over the same rows
    tol: float | None = None
    accuracy: float | None = None
    on_empty: str = "keep"


class Progress(NamedTuple):
    """All that the loop carries from one iteration to the next."""

    centroids: Array
    previous: Array | None = None  # the centroids that the last iteration assigned to
    counts: Array | None = None
    iteration: int = 0
    objective: float = math.inf  # of the centroids that the last iteration began with, for `accuracy`
    stopped: int = 0  # a place in REASONS; 0 until a rule other than `iters` stops the loop


def lloyd(rows: Rows, rules: Rules, at: Progress) -> Steps[Progress]:
    metric, moved = rules.metric, -1
    while at.iteration < rules.iters and not at.stopped:
        if not moved and not rules.accuracy:  # the last iteration changed nothing, so neither will this one
            at = at._replace(iteration=at.iteration + 1)
        else:
            totals = yield from rows.run(Assign(metric, at.centroids, at.previous))
            objective, assigned_to = math.inf, at.centroids
            if rules.accuracy:
                objective = metric.objective((yield from rows.run(Cost(metric, at.centroids))))
                if abs(objective - at.objective) < rules.accuracy:
                    return at._replace(stopped=REASONS.index("accuracy"))
            if rules.on_empty != "keep":
                assigned_to, totals = yield from refilled(
                    rows, metric, rules.on_empty, at.centroids, at.previous, totals
                )
            moved, counts, centroids = totals.moved, totals.counts.copy(), at.centroids
            if moved:
                centroids = yield from metric.update(rows, totals, at.centroids)
            close = rules.tol is not None and (
                yield from _close(rows, rules, totals, at.centroids, centroids)
            )
            at = Progress(
                centroids, assigned_to, counts, at.iteration + 1, objective, REASONS.index("tol") * close
            )
        yield Event(at.iteration, moved, total=rules.iters)
        yield Checkpoint(as_arrays(at))
    return at


def _close(rows: Rows, rules: Rules, totals: Totals, old: Array, new: Array) -> Steps[bool]:
    shift = squared_shift(frozen(old), frozen(new))
    if not shift or not rules.tol:
        return not shift and np.array_equal(old, new)
    largest = rows.info.values.largest  # its square bounds the variance, which is then often not needed
    if shift > 2 * rules.tol * largest * largest:
        return False
    return shift <= rules.tol * (yield from rules.variance.of(rows, totals))
