"""The pass of a prediction. No other follows it, so nothing is kept for one."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.devices.cpu.team import team_for
from chimod_server.modules.ml_kmeans import limits
from chimod_server.modules.ml_kmeans.kernels.cuda import predicts_on_card
from chimod_server.modules.ml_kmeans.metrics.metric import Metric, metric_for
from chimod_server.numerics.distances import SIDE, write_nearest
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.resources import Resources
from chimod_server.passes.shard import Shard, Task
from chimod_server.passes.steps import Steps, finish
from chimod_server.passes.validation import magnitudes_of
from clio_client.contract.blocks import Array, Block, Csr, compute_dtype
from clio_client.contract.results import Model, Prediction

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
            team, centroids = team_for(rows * row_seconds, shard.workers), frozen(self.centroids)
            with shard.source.pin(0, rows) as block:
                write_nearest(team, norm, frozen(block.array), centroids, found.labels, found.distances)
            return found
        with closing(self.metric.assigner(shard, self.centroids, repeated=False)) as assigner:
            if not self.measured:
                yield from assigner.assign(self.centroids)
                return Prediction(assigner.labels(0, rows), np.empty(0))
            measure = yield from assigner.evaluate(self.centroids, labels=True)
        assert measure.labels is not None
        assert measure.distances is not None
        return Prediction(measure.labels, measure.distances)

    def merge(self, first: Prediction, second: Prediction) -> Prediction:
        return Prediction.joined([first, second])


CELLS = 1 << 16  # distances worked out at once, to stay in cache


def all_distances(model: Model, values: Array | Csr) -> Array:
    """(rows, k), as `predict` reports them but only to the precision of the rows' type."""
    return _measured(model, values, _Table)


def nearest_labels(model: Model, values: Array | Csr) -> Array:
    """The labels of `predict`, without the exact distances that can be half of its work."""
    return _measured(model, values, partial(Nearest, measured=False)).labels


def _measured[R](model: Model, values: Array | Csr, task: Callable[[Metric, Array], Task[R]]) -> R:
    resources, metric = Resources(), metric_for(model.metric)
    dtype = np.promote_types(compute_dtype(values.dtype), model.centers.dtype)
    with closing(Shard(ArraySource(values, None, resources, dtype=dtype), resources)) as rows:
        ready = finish(limits.prepared(rows, metric, model.centers, fitting=False))
        assert ready.centroids is not None
        return finish(ready.rows.run(task(metric, ready.centroids)))


@dataclass(frozen=True)
class _Table:
    metric: Metric
    centroids: Array

    def merge(self, first: Array, second: Array) -> Array:
        return np.concatenate([first, second])

    def run(self, shard: Shard) -> Steps[Array]:
        info = replace(shard.whole, values=shard.whole.values | magnitudes_of(self.centroids))
        approximate, k = self.metric.approximate_distances(self.centroids, info), len(self.centroids)
        out, caps = np.empty((shard.info.rows, k), info.dtype), np.full(max(64, CELLS // k), math.inf)

        def visit(block: Block, start: int, _: int) -> None:
            for at in range(0, len(block), len(caps)):
                rows = block[at : at + len(caps)]
                table = approximate.capped(rows, caps[: len(rows)]).T
                out[start + at : start + at + len(rows)] = self.metric.reported(table)

        yield from shard.scan(visit, k * (approximate.row_seconds + 1e-9))
        return out
