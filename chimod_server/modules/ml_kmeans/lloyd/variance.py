"""The mean column variance, which `tol` is relative to."""

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.assigner import ClusterSums
from chimod_server.modules.ml_kmeans.kernels.tasks import Assign
from chimod_server.modules.ml_kmeans.lloyd.statistics import Cost
from chimod_server.modules.ml_kmeans.metrics.metric import metric_for
from chimod_server.numerics.limbs import limbs_for
from chimod_server.numerics.quotients import quotients
from chimod_server.numerics.superaccumulator import rounded
from chimod_server.passes.rows import Rows
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps


class Variance:
    """Worked out when it is first needed: the Euclidean objective of one cluster, per weight and column."""

    def __init__(self, dims: int, known: float | None = None) -> None:
        """`dims` counts the columns that the metric has dropped too."""
        self._dims, self._value = dims, known

    def at_most(self, info: RowsInfo) -> float:
        """A bound that needs no pass."""
        return 2 * info.values.largest * info.values.largest if self._value is None else self._value

    def of(self, rows: Rows, sums: ClusterSums) -> Steps[float]:
        """Any `sums` give the same mean. They are not valid afterwards."""
        if self._value is None:
            metric, mean = metric_for("euclidean"), np.zeros((1, rows.info.dims), rows.info.dtype)
            if not sums.sums.size:
                sums = yield from rows.run(Assign(metric, mean, None))
            limbs, mass_limbs = limbs_for(rows.info)
            mass = np.array([float(rows.info.rows)])
            if sums.mass is not None:
                quotients(sums.mass.sum(axis=0)[None], mass_limbs, np.ones(1), mass.reshape(1, 1))
            mean = quotients(sums.sums.sum(axis=0)[None], limbs, mass, mean.copy())
            self._value = rounded((yield from rows.run(Cost(metric, mean)))) / float(mass[0]) / self._dims
        return self._value
