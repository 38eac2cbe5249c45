"""Lloyd's loop: the only one, whatever the metric, the device or the place of the rows."""

from collections.abc import Iterable

from chimod_server.modules.ml_kmeans.kernels.assigner import ClusterSums
from chimod_server.modules.ml_kmeans.kernels.tasks import Assign, Evaluate
from chimod_server.modules.ml_kmeans.lloyd import stopping
from chimod_server.modules.ml_kmeans.lloyd.empty import refilled
from chimod_server.modules.ml_kmeans.lloyd.state import LloydOptions, LloydState
from chimod_server.passes.checkpoints import as_arrays
from chimod_server.passes.rows import Rows
from chimod_server.passes.steps import Checkpoint, Steps
from clio_client.contract.results import Event

MOST_IDLE_EVENTS = 10_000  # as many as a job's log holds


def lloyd(rows: Rows, rules: LloydOptions, at: LloydState) -> Steps[LloydState]:
    """Iterate from `at` until a rule stops the loop: assign, update, test."""
    metric = rules.metric
    while at.iteration < rules.most_iters and not at.stopped:
        at, sums = yield from _assign(rows, rules, at)
        old, sums = yield from refilled(rows, metric, rules.on_empty, at.centroids, at.previous, sums)
        new = (yield from metric.update(rows, sums, old)) if sums.moved else at.centroids
        after = LloydState(new, old, sums.counts.copy(), at.iteration + 1, at.objective)

        if _measures_now(rows, rules, at):
            objective = metric.objective((yield from rows.run(Evaluate(metric, old))).objective)
            if reason := stopping.objective_reason(rows.info, rules, at, objective):
                return at._replace(centroids=old).stopped_by(reason)
            after = after._replace(objective=objective)

        yield from _events(rules, at.iteration, [sums.moved])
        if reason := (yield from stopping.shift_reason(rows, rules, sums, at.centroids, new)):
            after = after.stopped_by(reason)
        elif not sums.moved and not rules.accuracy:
            after = yield from _idle(rules, after)
        at = after
        yield Checkpoint(as_arrays(at))
    return at


def _assign(rows: Rows, rules: LloydOptions, at: LloydState) -> Steps[tuple[LloydState, ClusterSums]]:
    """The clusters of the centroids. The device may first take those through some iterations by itself."""
    fusion = stopping.fusion_limits(rows.info, rules, at)
    sums = yield from rows.run(Assign(rules.metric, at.centroids, at.previous, fusion))
    if fused := sums.fused:
        yield from _events(rules, at.iteration, fused.moves)
        iteration = at.iteration + len(fused.moves)
        at = LloydState(fused.centroids, fused.previous, None, iteration, at.objective)
    return at, sums


def _measures_now(rows: Rows, rules: LloydOptions, at: LloydState) -> bool:
    interval = stopping.measuring_interval(rows.info, rules, len(at.centroids))
    return interval is not None and at.iteration % interval == 0


def _idle(rules: LloydOptions, at: LloydState) -> Steps[LloydState]:
    """Once no row moves, none will. Report the iterations that are left, without computing them."""
    left = rules.most_iters - at.iteration
    yield from _events(rules, at.iteration, [0] * min(left, MOST_IDLE_EVENTS))
    if left > MOST_IDLE_EVENTS:
        yield from _events(rules, rules.most_iters - 1, [0])
    return at._replace(iteration=rules.most_iters)


def _events(rules: LloydOptions, done: int, moves: Iterable[int]) -> Steps[None]:
    for iteration, moved in enumerate(moves, done + 1):
        yield Event(iteration, moved, total=rules.iters or 0)
