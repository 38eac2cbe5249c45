"""Lloyd's loop, for every metric, device and place of the rows. Only `small_fit` does without it."""

from collections.abc import Iterable

from chimod_server.modules.ml_kmeans.kernels.assigner import ClusterSums
from chimod_server.modules.ml_kmeans.kernels.tasks import Assign
from chimod_server.modules.ml_kmeans.lloyd import stopping
from chimod_server.modules.ml_kmeans.lloyd.empty import refilled
from chimod_server.modules.ml_kmeans.lloyd.state import LloydOptions, LloydState
from chimod_server.modules.ml_kmeans.metrics.centers import updated_centroids
from chimod_server.passes.checkpoints import as_arrays
from chimod_server.passes.rows import Rows
from chimod_server.passes.steps import Checkpoint, Steps
from clio_client.contract.results import Event

MOST_IDLE_EVENTS = 10_000  # as many as a job's log holds


def lloyd(rows: Rows, rules: LloydOptions, at: LloydState) -> Steps[LloydState]:
    """Iterate from `at` until a rule stops the loop: assign, update, test."""
    while at.iteration < rules.most_iters and not at.stopped:
        at, sums = yield from _assign(rows, rules, at)
        if rules.accuracy and (at := (yield from stopping.check_accuracy(rows, rules, at))).stopped:
            break

        old, sums = yield from refilled(rows, rules.metric, rules.on_empty, at.centroids, at.previous, sums)
        counts = sums.counts.copy()
        new = (yield from updated_centroids(rows, rules.metric, sums, old)) if sums.moved else at.centroids
        yield from _events(rules, at.iteration, [sums.moved])

        before, at = at.centroids, LloydState(new, old, counts, at.iteration + 1, at.objective)
        if rules.tol is not None:
            at = yield from stopping.check_tol(rows, rules, at, sums, before)
        elif rules.until_converged:
            at = yield from stopping.check_gain(rows, rules, at, sums, old)
        elif not sums.moved and not rules.accuracy:
            at = yield from _idle(rules, at)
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
