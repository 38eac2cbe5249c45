"""The `ml_silhouette` module: from labels to scores."""

import math

import numpy as np

from chimod_server.module import FitContext, Module
from chimod_server.modules.ml_kmeans import limits, metric_bytes, metric_for, narrowed
from chimod_server.modules.ml_silhouette import scatter
from chimod_server.modules.ml_silhouette.silhouette import least_memory, silhouette
from chimod_server.numerics.label_sums import SumByLabel, label_sums_bytes
from chimod_server.passes.rows import Rows
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.results import Model, Prediction
from clio_client.contract.silhouette import SilhouetteParams, SilhouetteResult
from clio_client.errors import DataError, ParamsError

NO_MODEL = "scores are not a model; to predict from the clusters' means, use Model(result.centers)"


class SilhouetteModule(Module[SilhouetteParams]):
    params = SilhouetteParams

    def admit(self, info: RowsInfo, params: SilhouetteParams) -> int:
        assert params.labels is not None
        if len(params.labels) != info.rows:
            raise DataError(f"there are {len(params.labels)} labels for {info.rows} rows")
        k, used = int(params.labels.max()) + 1, narrowed(info, None)
        limits.check_size(info, k)
        limits.check_terms(info)
        means = 2 * label_sums_bytes(used, k) + limits.least_memory(used, k)
        return (
            means
            + metric_bytes(metric_for(params.metric), info, k, None)
            + least_memory(used, k, params.sample)
        )

    def fit(self, rows: Rows, params: SilhouetteParams, context: FitContext) -> Steps[SilhouetteResult]:
        assert params.labels is not None
        ready = yield from limits.prepared(rows, metric_for(params.metric), None)
        info, k = ready.rows.info, int(params.labels.max()) + 1
        sums = yield from ready.rows.run(SumByLabel(k, params.labels))
        masses, means = sums.masses(info), sums.means(info, np.zeros((k, info.dims)))
        if np.count_nonzero(masses) < 2:
            raise DataError("a silhouette needs at least 2 clusters, but only one has rows with weight")
        clusters = yield from scatter.described(ready.rows, params.labels, means, masses)
        score, scored_rows = yield from silhouette(ready.rows, params, masses)
        return SilhouetteResult(
            centers=ready.restore(means.astype(info.dtype)),
            counts=clusters.counts,
            objective=math.fsum(clusters.squares),
            iterations=0,
            stop_reason="iters",
            metric=params.metric,
            silhouette=score,
            calinski_harabasz=scatter.calinski_harabasz(clusters),
            davies_bouldin=(yield from scatter.davies_bouldin(clusters)),
            scored_rows=scored_rows,
        )

    def admit_model(self, model: Model) -> int:
        raise ParamsError(NO_MODEL)

    def predict(self, rows: Rows, model: Model) -> Steps[Prediction]:
        raise ParamsError(NO_MODEL)
