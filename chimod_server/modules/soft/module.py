"""From params to a result, and from a model to a prediction, for either kind of soft clustering."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from chimod_server.module import FitContext, Module
from chimod_server.modules.ml_kmeans import ASSIGNER, KMeansModule, limits
from chimod_server.modules.soft.batch import Batch, Memberships
from chimod_server.modules.soft.loop import Estimate, Method, Run, best_run
from chimod_server.modules.soft.passes import BATCHES, Report, totalled, weight_scale
from chimod_server.numerics.random import derived
from chimod_server.passes.rows import Forget, Rows
from chimod_server.passes.source import Magnitudes, RowsInfo
from chimod_server.passes.steps import Steps, silently
from clio_client.contract.blocks import Array
from clio_client.contract.results import KMeansResult, Model, Prediction
from clio_client.contract.soft import SoftParams
from clio_client.errors import DataError

MODEL_COPIES = 3  # in a prediction: the model, and the forms that it passes through on its way to a kernel
SPARE_BYTES = 1 << 20  # for all the small arrays
ANY_NUMBER_OF_ROWS = 1 << 40


class SoftModule[P: SoftParams](Module[P]):
    name: ClassVar[str]  # in messages
    has_densities: ClassVar[bool]

    @abstractmethod
    def method(self, rows: Rows, params: P) -> Method: ...

    @abstractmethod
    def memberships(self, estimate: Estimate) -> Memberships:
        """As a prediction reports them."""

    @abstractmethod
    def loop_bytes(self, info: RowsInfo, params: P) -> int:
        """The memory of the iterations on one thread. Refuses params that do not suit the rows."""

    @abstractmethod
    def check_arrays(self, model: Model) -> None:
        """Refuse a model whose arrays `memberships` could not use."""

    @abstractmethod
    def result(self, rows: Rows, params: P, run: Run, **fields: Any) -> KMeansResult:
        """The module's own kind of result, with these fields of every result."""

    def admit(self, info: RowsInfo, params: P) -> int:
        self._check_dense(info)
        start = KMeansModule().admit(info, params.start)
        return max(start, self.loop_bytes(info, params) + SPARE_BYTES)

    def fit(self, rows: Rows, params: P, context: FitContext) -> Steps[KMeansResult]:
        yield from limits.check_range(rows, params.init_centroids)
        seed = 0 if params.seed is None and params.init is None else context.seed
        start, measured = partial(_first_centers, rows, params, seed), partial(self._measured, rows)
        run = yield from best_run(self.method(rows, params), params, start, measured, context.resume)
        found = (yield from rows.run(Report(self.memberships(run.estimate)))) if context.labels else None
        return self.result(
            rows,
            params,
            run,
            centers=run.estimate["centers"].astype(rows.info.dtype),
            arrays={name: array for name, array in run.estimate.items() if name != "centers"},
            counts=run.progress.counts,
            objective=run.progress.objective / weight_scale(rows.info),
            iterations=run.progress.iteration,
            stop_reason="tol" if run.progress.converged else "iters",
            seed=seed,
            labels=found and found.labels,
            distances=found and found.distances,
        )

    def rounded(self, estimate: Estimate, dtype: np.dtype[Any]) -> Estimate:
        """With centres that the rows' type can hold."""
        return {**estimate, "centers": estimate["centers"].astype(dtype).astype(np.float64)}

    def _measured(self, rows: Rows, run: Run) -> Steps[Run]:
        """With its estimate as it is returned, and the counts and the objective of that."""
        estimate = self.rounded(run.estimate, rows.info.dtype)
        counts, cost, nearest, weight = yield from totalled(rows, self.memberships(estimate))
        end = run.progress._replace(
            counts=counts, objective=cost, weight=weight, mean_nearest=nearest / weight
        )
        return Run(estimate, end)

    def admit_model(self, model: Model) -> int:
        self.check_arrays(model)
        k, dims = model.centers.shape
        info = RowsInfo(ANY_NUMBER_OF_ROWS, dims, np.dtype(np.float64), Magnitudes())
        values = sum(array.size for array in (model.centers, *model.arrays.values()))
        return Batch.nbytes(info, k) + 8 * MODEL_COPIES * values + SPARE_BYTES

    def answer_bytes(self, model: Model) -> int:
        return super().answer_bytes(model) + 8 * (len(model.centers) + self.has_densities)

    def predict(self, rows: Rows, model: Model) -> Steps[Prediction]:
        self._check_dense(rows.info)
        centers = limits.given_centroids(model.centers, rows.info, "the model")
        yield from limits.check_range(rows, centers, summed=False)
        memberships = self.memberships({**model.arrays, "centers": centers.astype(np.float64)})
        report = Report(memberships, with_memberships=True, with_densities=self.has_densities)
        return (yield from rows.run(report))

    def _check_dense(self, info: RowsInfo) -> None:
        if info.nonzeros is not None:
            raise DataError(f"{self.name} needs dense rows, and these are sparse")


def _first_centers(rows: Rows, params: SoftParams, seed: int, run: int) -> Steps[Array]:
    if params.has_all_centers:
        return np.array(params.init_centroids, np.float64)
    seed = derived(seed, run) if run else seed
    yield from rows.run(Forget(BATCHES))  # the start and the iterations take turns with the job's memory
    found = yield from silently(KMeansModule().fit(rows, replace(params.start, seed=seed), FitContext(seed)))
    yield from rows.run(Forget(ASSIGNER))
    if params.init_centroids is not None:
        return found.centers.astype(np.float64)
    # In order, so that starts which find the same clusters also number them alike.
    return np.array(sorted(found.centers, key=np.ndarray.tolist), np.float64)
