"""What an estimator asks about rows in this process."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from chimod_server.modules.ml_kmeans import limits
from chimod_server.modules.ml_kmeans.metrics import Metric, metric_for
from chimod_server.modules.ml_kmeans.nearest import Nearest
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.resources import Resources
from chimod_server.passes.rows import R, Task
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps, finish
from chimod_server.passes.survey import extent_of
from clio_client.contract.blocks import Array, Block, Csr, compute_dtype
from clio_client.contract.results import Model

CELLS = 1 << 16  # distances worked out at once, to stay in cache


def all_distances(model: Model, values: Array | Csr) -> Array:
    """(rows, k), as `predict` reports them but only to the precision of the rows' type."""
    return _measured(model, values, _Table)


def nearest_labels(model: Model, values: Array | Csr) -> Array:
    """The labels of `predict`, without the exact distances that can be half of its work."""
    return _measured(model, values, partial(Nearest, measured=False)).labels


def _measured(model: Model, values: Array | Csr, task: Callable[[Metric, Array], Task[R]]) -> R:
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
        info = replace(shard.whole, values=shard.whole.values | extent_of(self.centroids))
        gauge, k = self.metric.gauge(self.centroids, info), len(self.centroids)
        out, caps = np.empty((shard.info.rows, k), info.dtype), np.full(max(64, CELLS // k), math.inf)

        def visit(block: Block, start: int, _: int) -> None:
            for at in range(0, len(block), len(caps)):
                rows = block[at : at + len(caps)]
                table = gauge.capped(rows, caps[: len(rows)]).T
                out[start + at : start + at + len(rows)] = self.metric.reported(table)

        yield from shard.scan(visit, k * (gauge.row_seconds + 1e-9))
        return out
