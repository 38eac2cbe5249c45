"""Lloyd's loop: the only one, whatever the metric, the device or the place of the rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from chimod_server.modules.ml_kmeans.metrics import metric_for
from chimod_server.modules.ml_kmeans.tasks import Assign
from chimod_server.passes.rows import Rows
from chimod_server.passes.steps import Checkpoint, Steps
from clio_client.contract.blocks import Array
from clio_client.contract.params import KMeansParams
from clio_client.contract.results import Event


class Progress(NamedTuple):
    """All that the loop carries from one iteration to the next."""

    centroids: Array
    previous: Array | None = None  # the centroids that the last iteration assigned to
    counts: Array | None = None
    iteration: int = 0


def lloyd(rows: Rows, params: KMeansParams, at: Progress) -> Steps[Progress]:
    metric = metric_for(params.metric, params.center)
    while at.iteration < params.iters:
        totals = yield from rows.run(Assign(metric, at.centroids, at.previous))
        centroids = yield from metric.update(rows, totals, at.centroids)
        at = Progress(centroids, at.centroids, totals.counts.copy(), at.iteration + 1)
        yield Event(at.iteration, totals.moved, total=params.iters)
        yield Checkpoint({name: np.asarray(value) for name, value in at._asdict().items()})
    return at
