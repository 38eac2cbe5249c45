"""The `ml_kmeans` module: from params to a result."""

from __future__ import annotations

import numpy as np

from chimod_server.devices.cuda import GpuShare
from chimod_server.module import FitContext, Module
from chimod_server.modules.ml_kmeans import limits
from chimod_server.modules.ml_kmeans.lloyd import Progress, lloyd
from chimod_server.modules.ml_kmeans.metrics import METRICS, metric_for
from chimod_server.modules.ml_kmeans.reference import reference
from chimod_server.modules.ml_kmeans.tasks import Evaluate
from chimod_server.modules.ml_kmeans.views import narrowed
from chimod_server.passes.rows import Rows, RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array
from clio_client.contract.params import KMeansParams
from clio_client.contract.results import KMeansResult, Model, Prediction
from clio_client.errors import DataError, ParamsError


class KMeansModule(Module[KMeansParams]):
    params = KMeansParams

    def probe(self, device: GpuShare) -> None:
        from chimod_server.modules.ml_kmeans.kernels.cuda.probe import probe

        probe(device, reference)

    def admit(self, info: RowsInfo, params: KMeansParams) -> int:
        limits.check_size(info, params.k)
        if params.init_centroids is not None:
            limits.given_centroids(params.init_centroids, info, "init_centroids")
        elif params.init_rows is not None:
            if params.init_rows.max() >= info.rows:
                raise ParamsError(
                    f"init_rows has position {params.init_rows.max()}, but there are {info.rows} rows"
                )
        elif params.init is None:
            raise ParamsError("a registered dataset needs a start: give init_centroids, init_rows or init")
        limits.check_range(info, params.init_centroids)
        extra = metric_for(params.metric, params.center).admit(info, params.k, params.init_centroids)
        return limits.least_memory(narrowed(info, params.init_centroids), params.k) + extra

    def fit(self, rows: Rows, params: KMeansParams, context: FitContext) -> Steps[KMeansResult]:
        metric, given = metric_for(params.metric, params.center), params.init_centroids
        if given is not None:
            given = limits.given_centroids(given, rows.info, "init_centroids")
        ready = yield from metric.prepare(rows, given, "init_centroids")
        rows = ready.rows
        if saved := context.resume:
            start = Progress(saved["centroids"], saved["previous"], saved["counts"], int(saved["iteration"]))
        elif ready.centroids is not None:
            start = Progress(ready.centroids)
        else:
            start = Progress((yield from _first_centroids(rows, params)))
        end = yield from lloyd(rows, params, start)
        measure = yield from rows.run(Evaluate(metric, end.centroids, context.labels))
        assert end.counts is not None
        return KMeansResult(
            centers=ready.restore(end.centroids),
            counts=end.counts,
            objective=metric.objective(measure.objective),
            iterations=end.iteration,
            stop_reason="iters",
            seed=context.seed,
            device=measure.device,
            metric=params.metric,
            labels=measure.labels,
            distances=None if measure.distances is None else metric.reported(measure.distances),
        )

    def admit_model(self, model: Model) -> int:
        if model.metric not in METRICS:
            raise ParamsError(f"the model's metric is {model.metric!r:.80}, not one of {', '.join(METRICS)}")
        if model.centers.ndim != 2 or not model.centers.size or not np.isfinite(model.centers).all():
            raise DataError("the model's centres must be a k x dims array of finite numbers")
        return 4 * model.centers.nbytes + METRICS[model.metric].model_memory(model.centers) + (2 << 20)

    def predict(self, rows: Rows, model: Model) -> Steps[Prediction]:
        centroids = limits.given_centroids(model.centers, rows.info, "the model")
        limits.check_range(rows.info, centroids)
        metric = metric_for(model.metric)
        ready = yield from metric.prepare(rows, centroids, "the model", repeated=False)
        assert ready.centroids is not None
        measure = yield from ready.rows.run(Evaluate(metric, ready.centroids, labels=True, alone=True))
        assert measure.labels is not None
        assert measure.distances is not None
        return Prediction(measure.labels, metric.reported(measure.distances))


def _first_centroids(rows: Rows, params: KMeansParams) -> Steps[Array]:
    return (yield from rows.fetch(np.arange(params.k) if params.init_rows is None else params.init_rows))
