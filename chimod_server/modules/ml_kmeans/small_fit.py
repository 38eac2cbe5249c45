"""A small, ordinary fit from a given start as one call of a kernel.

The steps of a fit cost 0.2 ms of Python, which is more than such a fit's arithmetic. A fit that needs a
decision or an error is left to them.
"""

import numpy as np

from chimod_server.devices.cpu.team import ALONE
from chimod_server.module import FitContext
from chimod_server.modules.ml_kmeans.kernels.assigner import NO_FUSION, FusedLimits
from chimod_server.modules.ml_kmeans.kernels.cuda import fits_on_card
from chimod_server.modules.ml_kmeans.kernels.dense.fused import new_fused_state
from chimod_server.modules.ml_kmeans.kernels.dense.small import (
    evaluated,
    is_small_shape,
    iterate_small,
    new_small_state,
    small_team,
)
from chimod_server.modules.ml_kmeans.kernels.dense.small_pass import SmallState
from chimod_server.modules.ml_kmeans.limits import cluster_warnings, is_ordinary
from chimod_server.modules.ml_kmeans.lloyd.statistics import farthest_rows
from chimod_server.modules.ml_kmeans.metrics.metric import metric_for
from chimod_server.numerics.limbs import Limbs
from chimod_server.numerics.norms import Euclidean
from chimod_server.passes.resources import Resources
from chimod_server.passes.validation import magnitudes_of
from clio_client.contract.blocks import Array
from clio_client.contract.params import KMeansParams
from clio_client.contract.results import KMeansResult

MOST_ITERS = 300  # which keeps the call short enough for Ctrl-C

_EUCLIDEAN = metric_for("euclidean")


def small_fit(
    rows: Array, params: KMeansParams, context: FitContext, resources: Resources
) -> KMeansResult | None:
    """As `Module.fit_at_once`."""
    (count, dims), k, iters = rows.shape, params.k, params.iters
    start = rows[:k] if params.init == "first" else params.init_centroids
    if start is None or start.shape != (k, dims) or k > count or not iters or iters > MOST_ITERS:
        return None
    if params.metric != "euclidean" or params.center == "median" or params.refine:
        return None
    if params.tol or params.accuracy or not is_small_shape(count, dims, rows.itemsize, k):
        return None
    if fits_on_card(resources, rows, k):
        return None
    values = magnitudes_of(rows)
    if not is_ordinary(values, start):
        return None

    limbs = Limbs.holding(values, 24 if rows.itemsize == 4 else 53, count)
    team = small_team(rows, k, resources)
    shift = NO_FUSION.shift if params.tol is None else 0.0
    filled, left, refilled = params.on_empty not in (None, "keep"), iters, set[bytes]()
    while True:
        state = new_small_state(Euclidean(), rows, start, limbs.magic, team)
        fused = new_fused_state(ALONE, state.centroids, FusedLimits(left, shift, filled))
        done, moved = iterate_small(state, team, fused)
        left -= done
        # To refill is to go on from another start, unless the iteration then ends where it began, which
        # Lloyd's loop must judge. That shows as a repeat, provided that another iteration follows.
        if params.on_empty != "farthest" or left < 2 or state.counts.all():
            break
        if (stopped_at := state.centroids.tobytes()) in refilled:
            return None
        refilled.add(stopped_at)
        start = _refilled(state)
    ran_out = not left
    if moved and not ran_out:  # the kernel stopped at something that Lloyd's loop must decide
        return None
    by_tol = params.tol is not None and not ran_out
    found = evaluated(state)
    assert found.distances is not None
    return KMeansResult(
        centers=state.centroids,
        counts=state.counts_before if ran_out else state.counts,
        objective=_EUCLIDEAN.objective(found.objective),
        iterations=iters - left + 1 if by_tol else iters,
        stop_reason="tol" if by_tol else "iters",
        seed=context.seed,
        labels=found.labels if context.labels else None,
        distances=_EUCLIDEAN.reported(found.distances) if context.labels else None,
        warnings=cluster_warnings(found),
    )


def _refilled(state: SmallState) -> Array:
    """The centroids, with those of empty clusters moved onto the farthest rows."""
    empty, distances = np.flatnonzero(state.counts == 0), evaluated(state).distances
    assert distances is not None
    farthest = farthest_rows(distances, len(empty))
    state.centroids[empty[: len(farthest)]] = state.rows[farthest]
    return state.centroids
