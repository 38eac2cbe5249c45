"""The `ml_bisecting_kmeans` module: from params to a result."""

import numpy as np

from chimod_server.module import FitContext
from chimod_server.modules.ml_bisecting_kmeans import splits
from chimod_server.modules.ml_bisecting_kmeans.passes import node_bytes
from chimod_server.modules.ml_bisecting_kmeans.tree import PREFIX, Tree, grow_tree
from chimod_server.modules.ml_kmeans import (
    REASONS,
    CentroidModule,
    Evaluate,
    LloydOptions,
    LloydState,
    Variance,
    both_devices,
    limits,
    lloyd,
    metric_bytes,
    metric_for,
    model_arrays,
    narrowed,
)
from chimod_server.passes.checkpoints import as_arrays, restored
from chimod_server.passes.rows import Rows
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps, also_saving
from clio_client.contract.bisecting import BisectingParams, BisectingResult

# By default the final iterations stop as scikit-learn's do. With few clusters they are cheap, and it is
# they that finish the splits, so there may be more of them.
FINAL_TOL, FINAL_ITERS, FINAL_ITERS_TIMES_K = 1e-4, 10, 200
FEW_ROWS, FOOLED_SHARE = 0.01, 0.25  # see `_variance`
EUCLIDEAN = metric_for("euclidean")


class BisectingModule(CentroidModule[BisectingParams]):
    params = BisectingParams

    def admit(self, info: RowsInfo, params: BisectingParams) -> int:
        k = params.k
        limits.check_size(info, k)
        limits.check_terms(info)
        limits.check_accumulated(info)
        extra = metric_bytes(EUCLIDEAN, info, k, None)
        if info.nonzeros is not None:  # unused columns are dropped, but the result's nodes have them all
            extra += 2 * k * info.dims * info.dtype.itemsize
        info = narrowed(info, None)
        # Rounds split some leaves in vain, so there are about 4k nodes, and the tree is copied as it grows.
        tree = 8 * k * (2 * info.dims * info.dtype.itemsize + 64)
        growing = 2 * k * node_bytes(info) + splits.least_memory(info, k, params.trials)
        return tree + growing + extra + limits.least_memory(info, k)

    def fit(self, rows: Rows, params: BisectingParams, context: FitContext) -> Steps[BisectingResult]:
        ready = yield from limits.prepared(rows, EUCLIDEAN, None)
        rows = ready.rows
        tree = yield from grow_tree(rows, params, context.seed, context.resume)
        nodes, parents, leaves = tree.pruned(params.k)
        # Where the distinct rows run out, copies of the first centroid make up the number. They win no row.
        start = LloydState(tree.means[nodes[np.append(leaves, leaves[:1].repeat(params.k - len(leaves)))]])
        if "iteration" in context.resume:
            start = restored(LloydState, context.resume)
        options = _final_options(params, tree, len(leaves), ready.dims)
        end = yield from also_saving(lloyd(rows, options, start), as_arrays(tree, PREFIX))
        arrays = yield from model_arrays(rows, EUCLIDEAN, end.centroids)
        evaluation = yield from rows.run(Evaluate(options.metric, end.centroids, context.labels))
        found = np.count_nonzero(evaluation.counts)
        return BisectingResult(
            centers=ready.restore(end.centroids),
            counts=evaluation.counts,
            objective=options.metric.objective(evaluation.objective),
            iterations=end.iteration,
            stop_reason=REASONS[end.stopped],
            device=both_devices(evaluation.device, "cpu"),  # the splits are always the CPU's
            labels=evaluation.labels,
            distances=None if evaluation.distances is None else options.metric.reported(evaluation.distances),
            warnings=(f"only {found} of k={params.k} clusters have rows",) if found < params.k else (),
            arrays=arrays,
            tree=parents,
            node_centers=ready.restore(tree.means[nodes]),
            node_counts=tree.counts[nodes],
            node_sse=tree.sse[nodes],
            leaves=leaves,
        )


def _final_options(params: BisectingParams, tree: Tree, leaves: int, dims: int) -> LloydOptions:
    iters, tol = params.final_iters, 0.0
    if iters is None:
        iters, tol = max(FINAL_ITERS, FINAL_ITERS_TIMES_K // params.k), FINAL_TOL
    variance = Variance(dims, known=_variance(tree) / dims)
    return LloydOptions(
        EUCLIDEAN, iters, variance, tol, on_empty="farthest" if leaves == params.k else "keep"
    )


def _variance(tree: Tree) -> float:
    """The rows' variance or, if a few far ones make up most of it, that of the rest."""
    bulk = np.flatnonzero(tree.counts >= (1 - FEW_ROWS) * tree.counts[0] - 1)  # a path down from the root
    variances = tree.sse[bulk] / np.where(tree.masses[bulk] > 0, tree.masses[bulk], 1)
    return float(variances[-1] if variances[-1] < FOOLED_SHARE * variances[0] else variances[0])
