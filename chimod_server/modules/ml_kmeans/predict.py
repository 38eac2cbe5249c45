"""The passes of a prediction, for rows that a prepared model leaves alone."""

import math
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from chimod_server.devices.cpu.team import Team
from chimod_server.modules.ml_kmeans import limits
from chimod_server.modules.ml_kmeans.kernels.assigner import Assigner
from chimod_server.modules.ml_kmeans.kernels.choice import assigner_for
from chimod_server.modules.ml_kmeans.kernels.cuda import cuda_assigner, cuda_ranking
from chimod_server.modules.ml_kmeans.kernels.ranking.dense_ranker import DenseRanker, dense_ranker_bytes
from chimod_server.modules.ml_kmeans.kernels.ranking.ranker import Ranker, shaped
from chimod_server.modules.ml_kmeans.kernels.ranking.sparse_ranker import SparseRanker, sparse_ranker_bytes
from chimod_server.modules.ml_kmeans.metrics.metric import Metric, metric_for
from chimod_server.numerics.csr_view import row_size
from chimod_server.numerics.normalize import normalize
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.resources import Resources
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps, finish
from chimod_server.passes.validation import magnitudes_of
from clio_client.contract.blocks import Array, Block, Csr, compute_dtype
from clio_client.contract.results import Model, Prediction
lazy from chimod_server.modules.ml_kmeans.kernels.cuda.resident import ResidentCentroids

LEFT_VALUES = 1 << 17  # of the rows that a card leaves, ranked at a time
TABLE_CELLS = 1 << 16  # distances worked out at once, to stay in cache
CELL_SECONDS = 1e-9  # to write one


def ranker_for(metric: Metric, centroids: Array, sparse: bool, rows: float = math.inf) -> Ranker:
    """For rows and centroids in the form that `limits.prepared` gives them, and about so many rows."""
    if sparse or metric.norm is None:
        return SparseRanker(metric.divergence, centroids)
    return DenseRanker(metric.norm, centroids, rows)


def ranker_bytes(k: int, dims: int, itemsize: int) -> int:
    """The most that a ranker takes beside its centroids."""
    return max(dense_ranker_bytes(k, dims, itemsize), sparse_ranker_bytes(k, dims))


def at_unit_length(values: Array | Csr) -> Array | Csr:
    """A copy of the rows, as a ranker takes them under cosine."""
    unit = np.empty_like(values.data if isinstance(values, Csr) else values)
    normalize(values, unit.reshape(-1))
    return replace(values, data=unit) if isinstance(values, Csr) else unit


@dataclass(frozen=True, slots=True)
class Nearest:
    """Each row's label and its distance as the objective counts it.

    With `top`, that many of each for a row, the nearest first.
    """

    metric: Metric
    centroids: Array
    top: int | None = None
    resident: ResidentCentroids | None = None  # the same centroids, for a card

    def run(self, shard: Shard) -> Steps[Prediction]:
        metric, centroids, top = self.metric, self.centroids, self.top
        sparse = shard.info.nonzeros is not None
        if metric.squared and not sparse and (found := (yield from self._on_card(shard))):
            return found
        # Their assigner scores in float32, and so is quicker than their ranker, whose table is float64.
        if top is None and (sparse or metric.norm is None):
            return (yield from self._assigned(assigner_for(metric, shard, centroids, repeated=False)))
        return (yield from self._ranked(shard))

    def _on_card(self, shard: Shard) -> Steps[Prediction | None]:
        """None: the CPU should do it."""
        if self.top is None:
            assigner = cuda_assigner(shard, self.centroids, repeated=False, resident=self.resident)
            return (yield from self._assigned(assigner)) if assigner else None
        if (ranking := cuda_ranking(shard, self.centroids, self.top, self.resident)) is None:
            return None
        return (yield from self._completed(shard, Prediction(*(yield from ranking)), self.top))

    def _assigned(self, assigner: Assigner) -> Steps[Prediction]:
        with closing(assigner):
            measure = yield from assigner.evaluate(self.centroids, labels=True)
        assert measure.labels is not None
        assert measure.distances is not None
        return Prediction(measure.labels, measure.distances)

    def _completed(self, shard: Shard, found: Prediction, top: int) -> Steps[Prediction]:
        """Rank the rows that a card has left, such as those near very many equal centroids."""
        if not isinstance(found.labels, np.ndarray):  # they stayed on the card, so none is left
            return found
        left, step = np.flatnonzero(found.labels[:, 0] < 0), max(1, LEFT_VALUES // shard.info.dims)
        if not len(left):
            return found
        ranker = ranker_for(self.metric, self.centroids, sparse=False)
        ranker.build(top)
        for start in range(0, len(left), step):
            some = left[start : start + step]
            rows = yield from shard.fetch(some)
            labels, distances = np.empty((len(some), top), np.int32), np.empty((len(some), top))
            ranker.rank(rows, top, labels.reshape(-1), distances.reshape(-1), shard.threads)
            found.labels[some], found.distances[some] = labels, distances
            yield None
        return found

    def _ranked(self, shard: Shard) -> Steps[Prediction]:
        info, top = shard.info, self.top or 1
        ranker = ranker_for(self.metric, self.centroids, info.nonzeros is not None, max(info.rows, 1))
        ranker.build(top)
        labels, distances = np.empty(info.rows * top, np.int32), np.empty(info.rows * top)

        def visit(block: Block, start: int, team: Team) -> None:
            out = slice(start * top, (start + len(block)) * top)
            ranker.rank(block.values, top, labels[out], distances[out], team.size)

        yield from shard.scan_in_team(visit, ranker.seconds(1, row_size(info), top))
        return shaped(labels, distances, self.top)

    def merge(self, first: Prediction, second: Prediction) -> Prediction:
        return Prediction.joined([first, second])


def all_distances(model: Model, values: Array | Csr) -> Array:
    """(rows, k), as `predict` reports them but only to the precision of the rows' type."""
    resources, metric = Resources(), metric_for(model.metric)
    dtype = np.promote_types(compute_dtype(values.dtype), model.centers.dtype)
    with closing(Shard(ArraySource(values, None, resources, dtype=dtype), resources)) as rows:
        ready = finish(limits.prepared(rows, metric, model.centers, fitting=False))
        assert ready.centroids is not None
        return finish(ready.rows.run(_Table(metric, ready.centroids)))


@dataclass(frozen=True)
class _Table:
    metric: Metric
    centroids: Array

    def merge(self, first: Array, second: Array) -> Array:
        return np.concatenate([first, second])

    def run(self, shard: Shard) -> Steps[Array]:
        info = replace(shard.whole, values=shard.whole.values | magnitudes_of(self.centroids))
        approximate, k = self.metric.approximate_distances(self.centroids, info), len(self.centroids)
        out = np.empty((shard.info.rows, k), info.dtype)
        caps = np.full(max(64, TABLE_CELLS // k), math.inf)

        def visit(block: Block, start: int, _: int) -> None:
            for at in range(0, len(block), len(caps)):
                rows = block[at : at + len(caps)]
                table = approximate.capped(rows, caps[: len(rows)]).T
                out[start + at : start + at + len(rows)] = self.metric.reported(table)

        yield from shard.scan(visit, k * (approximate.row_seconds + CELL_SECONDS))
        return out
