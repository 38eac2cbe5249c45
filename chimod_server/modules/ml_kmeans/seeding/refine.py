"""Leaving local minima: split the costliest clusters, iterate, merge the cheapest pairs, iterate again.

This is the cycle of Fritzke's breathing k-means, with Ward's cost in place of its utility.
"""

import math
from collections.abc import Mapping

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.tasks import Evaluate
from chimod_server.modules.ml_kmeans.lloyd.loop import lloyd
from chimod_server.modules.ml_kmeans.lloyd.state import LloydOptions, LloydState
from chimod_server.modules.ml_kmeans.lloyd.statistics import cluster_statistics, ranked
from chimod_server.modules.ml_kmeans.lloyd.variance import Variance
from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from chimod_server.modules.ml_kmeans.seeding.plus_plus import plus_plus
from chimod_server.modules.ml_kmeans.seeding.ward import merged
from chimod_server.numerics.superaccumulator import rounded
from chimod_server.passes.rows import Rows
from chimod_server.passes.steps import Checkpoint, Steps, silently
from clio_client.contract.blocks import Array
from clio_client.contract.results import Event

GAIN = 1e-4  # the share of the objective that a cycle must save to count as a success
NUDGE = 1 / 64
SETTLING_ITERS, SETTLING_TOL = 30, 1e-4
MOST_CYCLES = 200


def depth_for(k: int) -> int:
    """How many centroids a cycle adds at first. Each failure makes it fewer."""
    return 0 if k == 1 else min(k, max(5, k // 10))


def refined(
    rows: Rows, rules: LloydOptions, start: Array | Mapping[str, Array], cycles: int = MOST_CYCLES
) -> Steps[Array]:
    """Centroids no worse than Lloyd's from `start`, which may also be one of this function's checkpoints."""
    if isinstance(start, Mapping):
        best, now, (cycle, depth) = start["refined"], start["refining"], start["cycle"].tolist()
    else:
        best = now = (yield from silently(lloyd(rows, rules, LloydState(start)))).centroids
        cycle, depth = 0, depth_for(len(best))
    least = objective = yield from _objective(rows, rules, best)
    if now is not best:
        objective = yield from _objective(rows, rules, now)
    settling = LloydOptions(rules.metric, SETTLING_ITERS, rules.variance, SETTLING_TOL)
    while depth and least and cycle < cycles:
        yield Event(cycle, 0, stage="refine")
        yield Checkpoint({"refined": best, "refining": now, "cycle": np.array([cycle, depth])})
        now = yield from silently(_cycle(rows, settling, now, objective, depth))
        objective, cycle = (yield from _objective(rows, rules, now)), cycle + 1
        if objective >= least * (1 - GAIN):
            depth -= max(1, depth // 3)
        if objective < least:
            best, least = now, objective
    return best


def mended(rows: Rows, metric: Metric, found: Array, cycles: int, seed: int) -> Steps[Array]:
    """Refine what a search `found` by a mere likeness of the metric; or k-means++, if that is better."""
    rules = LloydOptions(metric, SETTLING_ITERS, Variance(rows.info.dims), SETTLING_TOL)
    best, least = found, math.inf
    for start in found, (yield from plus_plus(rows, metric, len(found), seed)):
        settled = (yield from lloyd(rows, rules, LloydState(start))).centroids
        if (
            len(settled) == len(found)
            and (objective := (yield from _objective(rows, rules, settled))) < least
        ):
            best, least = settled, objective
    return (yield from refined(rows, rules, best, cycles))


def _objective(rows: Rows, rules: LloydOptions, centroids: Array) -> Steps[float]:
    return rounded((yield from rows.run(Evaluate(rules.metric, centroids))).objective)


def _cycle(rows: Rows, rules: LloydOptions, centroids: Array, objective: float, depth: int) -> Steps[Array]:
    metric = rules.metric
    clusters = yield from cluster_statistics(rows, metric, centroids, objective)
    split = ranked(clusters.costs)[:depth]
    # A twin a small step towards the farthest row cuts its cluster in two across that direction.
    gaps = np.subtract((yield from rows.fetch(clusters.farthest[split])), centroids[split], dtype=np.float64)
    twins = metric.valid(centroids[split] + gaps * NUDGE, centroids[split])
    grown = yield from lloyd(rows, rules, LloydState(np.concatenate([centroids, twins])))
    masses = (
        grown.counts
        if rows.info.weights is None
        else (yield from cluster_statistics(rows, metric, grown.centroids)).masses
    )
    assert masses is not None
    shrunk = yield from merged(metric, rows.info, grown.centroids, masses, len(centroids))
    return (yield from lloyd(rows, rules, LloydState(shrunk))).centroids
