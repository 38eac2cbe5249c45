"""`init="auto"`: the best start that the shape of the rows can afford."""

from chimod_server.modules.ml_kmeans.lloyd.state import LloydOptions
from chimod_server.modules.ml_kmeans.lloyd.stopping import work_of
from chimod_server.modules.ml_kmeans.lloyd.variance import Variance
from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from chimod_server.modules.ml_kmeans.seeding.plus_plus import plus_plus
from chimod_server.modules.ml_kmeans.seeding.refine import SETTLING_ITERS, SETTLING_TOL, refined
from chimod_server.passes.rows import Rows
from chimod_server.passes.steps import Steps, silently
from clio_client.contract.blocks import Array

REFINING_WORK = 3e8


def auto(rows: Rows, metric: Metric, k: int, seed: int) -> Steps[Array]:
    start = yield from plus_plus(rows, metric, k, seed)
    if len(start) < k or work_of(rows.info, k) > REFINING_WORK:
        return start
    rules = LloydOptions(metric, SETTLING_ITERS, Variance(rows.info.dims), SETTLING_TOL)
    return (yield from silently(refined(rows, rules, start)))
