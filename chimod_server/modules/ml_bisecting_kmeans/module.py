"""The `ml_bisecting_kmeans` module: from params to a result."""

from __future__ import annotations

import numpy as np

from chimod_server.module import FitContext, Module
from chimod_server.modules.ml_bisecting_kmeans import splits
from chimod_server.modules.ml_bisecting_kmeans.passes import node_bytes
from chimod_server.modules.ml_bisecting_kmeans.tree import grown
from chimod_server.modules.ml_kmeans import (
    REASONS,
    Evaluate,
    KMeansModule,
    Progress,
    Rules,
    Variance,
    also_saving,
    limits,
    lloyd,
    metric_for,
)
from chimod_server.passes.rows import Rows, RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.bisecting import BisectingParams, BisectingResult
from clio_client.contract.results import Model, Prediction
from clio_client.errors import DataError


class BisectingModule(Module[BisectingParams]):
    params = BisectingParams

    def admit(self, info: RowsInfo, params: BisectingParams) -> int:
        if info.nonzeros is not None:
            raise DataError("bisecting k-means needs dense rows; k-means and k-medoids take sparse ones")
        k = params.k
        limits.check_size(info, k)
        limits.check_terms(info)
        # Rounds split some leaves in vain, so there are about 4k nodes, and the tree is copied as it grows.
        tree = 8 * k * (2 * info.dims * info.dtype.itemsize + 64)
        growing = 2 * k * node_bytes(info) + splits.least_memory(info, k, params.trials)
        return tree + growing + limits.least_memory(info, k)

    def fit(self, rows: Rows, params: BisectingParams, context: FitContext) -> Steps[BisectingResult]:
        yield from limits.check_range(rows)
        tree = yield from grown(rows, params, context.seed, context.resume)
        nodes, parents, leaves = tree.pruned(params.k)
        # Where the distinct rows run out, copies of the first centroid make up the number. They win no row.
        start = Progress(tree.means[nodes[np.append(leaves, leaves[:1].repeat(params.k - len(leaves)))]])
        if "iteration" in context.resume:
            start = Progress.restored(context.resume)
        on_empty = "farthest" if len(leaves) == params.k else "keep"
        rules = Rules(metric_for("euclidean"), params.final_iters, Variance(1), tol=0, on_empty=on_empty)
        end = yield from also_saving(lloyd(rows, rules, start), tree.saved())
        measure = yield from rows.run(Evaluate(rules.metric, end.centroids, context.labels))
        found = np.count_nonzero(measure.counts)
        return BisectingResult(
            centers=end.centroids,
            counts=measure.counts,
            objective=rules.metric.objective(measure.objective),
            iterations=end.iteration,
            stop_reason=REASONS[end.stopped],
            device=measure.device,
            labels=measure.labels,
            distances=None if measure.distances is None else rules.metric.reported(measure.distances),
            warnings=(f"only {found} of k={params.k} clusters have rows",) * int(found < params.k),
            tree=parents,
            node_centers=tree.means[nodes],
            node_counts=tree.counts[nodes],
            node_sse=tree.sse[nodes],
            leaves=leaves,
        )

    def admit_model(self, model: Model) -> int:
        return KMeansModule().admit_model(model)

    def predict(self, rows: Rows, model: Model) -> Steps[Prediction]:
        return KMeansModule().predict(rows, model)
