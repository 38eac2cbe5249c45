"""The pass of a prediction. No other follows it, so nothing is kept for one."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass

import numpy as np

from chimod_server.devices.cpu.crew import crew_for
from chimod_server.devices.cpu.jit import frozen
from chimod_server.modules.ml_kmeans.kernels.cpu.distances import SIDE, write_nearest
from chimod_server.modules.ml_kmeans.kernels.cuda import predicts_on_card
from chimod_server.modules.ml_kmeans.metrics import Metric
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array
from clio_client.contract.results import Prediction

SQUARE_SECONDS = 2e-8  # for the exact terms of SIDE centroids in SIDE columns
SET_UP_SECONDS = 2e-4  # about what it costs to make a filter, but for its centroids
SET_UP_ROWS = 8  # and for those, as many rows' exact distances


@dataclass(frozen=True, slots=True)
class Nearest:
    """Each row's label and, if `measured`, its distance as the objective counts it."""

    metric: Metric
    centroids: Array
    measured: bool = True

    def run(self, shard: Shard) -> Steps[Prediction]:
        (k, dims), rows = self.centroids.shape, shard.info.rows
        row_seconds = -(-k // SIDE) * (1 + -(-dims // SIDE)) * SQUARE_SECONDS
        norm = self.metric.dense_norm(shard.info)
        few = (rows - SET_UP_ROWS) * row_seconds < SET_UP_SECONDS and shard.at_hand
        if few and norm is not None and not predicts_on_card(shard, k):
            found = Prediction(np.empty(rows, np.int32), np.empty(rows))
            crew, centroids = crew_for(rows * row_seconds, shard.workers), frozen(self.centroids)
            with shard.source.pin(0, rows) as block:
                write_nearest(crew, norm, frozen(block.array), centroids, found.labels, found.distances)
            return found
        with closing(self.metric.assigner(shard, self.centroids, repeated=False)) as assigner:
            if not self.measured:
                yield from assigner.assign(self.centroids)
                return Prediction(assigner.labels(0, rows), np.empty(0))
            measure = yield from assigner.measure(self.centroids, labels=True)
        assert measure.labels is not None
        assert measure.distances is not None
        return Prediction(measure.labels, measure.distances)

    def merge(self, first: Prediction, second: Prediction) -> Prediction:
        return Prediction.joined([first, second])
