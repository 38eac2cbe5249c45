"""The `ml_kmeans` module: from params to a result."""

from chimod_server.devices.cuda import GpuShare
from chimod_server.module import FitContext, Module, PreparedModel
from chimod_server.modules.ml_kmeans import limits
from chimod_server.modules.ml_kmeans.kernels.assigner import Evaluation
from chimod_server.modules.ml_kmeans.kernels.tasks import Evaluate, both_devices
from chimod_server.modules.ml_kmeans.lloyd.empty import without_empty
from chimod_server.modules.ml_kmeans.lloyd.state import REASONS, LloydOptions
from chimod_server.modules.ml_kmeans.lloyd.statistics import model_arrays
from chimod_server.modules.ml_kmeans.lloyd.variance import Variance
from chimod_server.modules.ml_kmeans.metrics.centers import metric_bytes
from chimod_server.modules.ml_kmeans.metrics.columns import narrowed
from chimod_server.modules.ml_kmeans.metrics.metric import METRICS, Metric, metric_for
from chimod_server.modules.ml_kmeans.predict import Nearest, ranker_bytes
from chimod_server.modules.ml_kmeans.prepared import PreparedCentroids
from chimod_server.modules.ml_kmeans.reference import reference
from chimod_server.modules.ml_kmeans.restarts import best_run
from chimod_server.modules.ml_kmeans.seeding.effort import COARSE_K
from chimod_server.modules.ml_kmeans.seeding.refine import depth_for
from chimod_server.modules.ml_kmeans.seeding.starts import STARTS
from chimod_server.modules.ml_kmeans.seeding.ward import merging_memory
from chimod_server.modules.ml_kmeans.small_fit import small_fit
from chimod_server.passes.resources import Resources
from chimod_server.passes.rows import Rows
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array
from clio_client.contract.options import Params
from clio_client.contract.params import KMeansParams
from clio_client.contract.results import KMeansResult, Model, Prediction
from clio_client.errors import ParamsError
lazy from chimod_server.modules.ml_kmeans.kernels.cuda.probe import probe

# These starts take seed 0 by default, so that the plain call has one answer; and they waste no centroid.
SEARCHES = ("auto", "tree")


class CentroidModule[P: Params](Module[P]):
    """A module whose models predict by the nearest centroid."""

    def admit_model(self, model: Model) -> int:
        if model.metric not in METRICS:
            raise ParamsError(f"the model's metric is {model.metric!r:.80}, not one of {', '.join(METRICS)}")
        k, dims = model.centers.shape
        # Float64 rows make a float64 copy of the centres, and cosine another.
        ranking = model.centers.nbytes + 2 * 8 * k * dims + ranker_bytes(k, dims, 8) + (2 << 20)
        return max(limits.model_memory(model.centers), ranking)

    def prepare(self, model: Model) -> PreparedModel:
        return PreparedCentroids(model)

    def predict(self, rows: Rows, model: Model) -> Steps[Prediction]:
        return self.nearest(rows, model, None)

    def nearest(self, rows: Rows, model: Model, top: int | None) -> Steps[Prediction]:
        metric = metric_for(model.metric)
        ready = yield from limits.prepared(rows, metric, model.centers, fitting=False)
        assert ready.centroids is not None
        found = yield from ready.rows.run(Nearest(metric, ready.centroids, top=top))
        return Prediction(found.labels, metric.reported(found.distances))


class KMeansModule(CentroidModule[KMeansParams]):
    params = KMeansParams

    def probe(self, device: GpuShare) -> None:
        probe(device, reference)

    def admit(self, info: RowsInfo, params: KMeansParams) -> int:
        limits.check_size(info, params.k)
        if params.init_centroids is not None:
            limits.given_centroids(params.init_centroids, info, "init_centroids")
        elif params.init_rows is not None:
            limits.check_positions(info, params.init_rows)
        elif params.is_fixed_run:
            raise ParamsError(
                "with only k and iters, a registered dataset needs a start: "
                'give init="auto", another init, init_centroids or init_rows, or leave out iters'
            )
        limits.check_terms(info)
        used = narrowed(info, params.init_centroids)
        start = STARTS[params.start or ("kmeans++" if params.warm else "first")]
        most, merging = start.holds(used, params.k), 0
        if params.refine:
            most = max(most, grown := params.k + depth_for(params.k))
            merging = merging_memory(used, grown)
        extra = metric_bytes(metric_for(params.metric, params.center), info, most, params.init_centroids)
        starting = start.memory(used, params.k) + limits.least_memory(used, min(params.k, COARSE_K))
        given = params.init_centroids is not None and not params.warm
        copies = limits.GIVEN_COPIES if given else limits.CENTROID_COPIES
        return max(limits.least_memory(used, most, copies) + merging, starting) + extra

    def fit_at_once(
        self, rows: Array, params: KMeansParams, context: FitContext, resources: Resources
    ) -> KMeansResult | None:
        is_own_fit = type(self).fit is KMeansModule.fit  # a subclass's must not be skipped
        return small_fit(rows, params, context, resources) if is_own_fit else None

    def fit(self, rows: Rows, params: KMeansParams, context: FitContext) -> Steps[KMeansResult]:
        metric = metric_for(params.metric, params.center)
        ready = yield from limits.prepared(rows, metric, params.init_centroids)
        on_empty = params.on_empty or ("farthest" if params.iters is None else "keep")
        rules = LloydOptions(
            metric, params.iters, Variance(ready.dims), params.tol, params.accuracy, on_empty
        )
        searched = params.start in SEARCHES
        seed = 0 if params.seed is None and (searched or params.warm) else context.seed
        end = yield from best_run(ready.rows, rules, params, ready.centroids, seed, context.resume)
        centroids = end.centroids
        measure, arrays = yield from _described(ready.rows, metric, centroids, context.labels)
        if searched and params.on_empty is None and measure.objective and not measure.counts.all():
            # This is rare, and to look for it sooner would cost every fit a pass.
            centroids = yield from without_empty(ready.rows, metric, "farthest", centroids)
            measure, arrays = yield from _described(ready.rows, metric, centroids, context.labels)
        ran_out = end.iteration and not end.stopped
        return KMeansResult(
            centers=ready.restore(centroids),
            counts=end.counts if ran_out and end.counts is not None else measure.counts,
            objective=metric.objective(measure.objective),
            iterations=end.iteration,
            stop_reason=REASONS[end.stopped],
            seed=seed,
            device=both_devices(measure.device, "cpu") if _needs_cpu(params) else measure.device,
            metric=params.metric,
            labels=measure.labels,
            distances=None if measure.distances is None else metric.reported(measure.distances),
            arrays=arrays,
            warnings=limits.cluster_warnings(measure),
        )


def _described(
    rows: Rows, metric: Metric, centroids: Array, labels: bool
) -> Steps[tuple[Evaluation, dict[str, Array]]]:
    arrays = yield from model_arrays(rows, metric, centroids)
    return (yield from rows.run(Evaluate(metric, centroids, labels, last=True))), arrays


def _needs_cpu(params: KMeansParams) -> bool:
    """Whether a stage of the fit works on the CPU even beside a card."""
    start = params.start is not None and STARTS[params.start].on_cpu
    return start or params.refine or params.center == "median" or bool(params.accuracy)
