"""A k-means model that keeps its rankers from one prediction to the next."""

import math
from dataclasses import replace
from functools import cached_property
from time import monotonic
from typing import Any

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.cuda import predicts_on_card
from chimod_server.modules.ml_kmeans.kernels.ranking.dense_ranker import DenseRanker
from chimod_server.modules.ml_kmeans.kernels.ranking.ranker import LABEL, STEP_SECONDS, row_size_of, shaped
from chimod_server.modules.ml_kmeans.metrics.metric import Metric, metric_for
from chimod_server.modules.ml_kmeans.metrics.prepare import prepare
from chimod_server.modules.ml_kmeans.predict import Nearest, at_unit_length, ranker_for
from chimod_server.numerics.norms import Euclidean
from chimod_server.passes.resources import Resources
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import Magnitudes
from chimod_server.passes.steps import Steps
from chimod_server.passes.validation import magnitudes_of
from chimod_server.passes.widen import is_laid_out, widened
from clio_client.contract.blocks import Array, Csr, compute_dtype
from clio_client.contract.results import Model, Prediction
lazy from chimod_server.modules.ml_kmeans.kernels.cuda.resident import ResidentCentroids

# No limit of `limits.prepared` is near these, so within them there is nothing more to check.
SMALLEST, LARGEST = 1e-100, 1e100
LEAST_ROWS = 4  # fewer cost as much: the centroids must still be read
CONVERTED_BYTES = 1 << 20  # in a step, unless one row is larger
MOST_SPARSE_VALUES = 1 << 25  # in a sparse ranker's table; a pass makes one of only the columns in use
# What it costs a pass to start, and to take in each value of a centroid.
PASS_SECONDS, PASS_VALUE_SECONDS = 3e-4, 3e-9
PASS_LEAD = 4  # a sparse pass is quicker for work of this many times what its start costs


class PreparedCentroids:
    """Implements `PreparedModel`. It refuses nothing: whatever may be wrong is left for a pass to name."""

    def __init__(self, model: Model) -> None:
        self._centers, self._metric = model.centers, metric_for(model.metric)
        self._forms: dict[tuple[np.dtype[Any], bool], _Form | None] = {}  # by the rows' type, and if sparse
        self._rooted: dict[np.dtype[Any], DenseRanker] = {}  # those of the forms that have one

    @property
    def nbytes(self) -> int:
        return sum(form.nbytes for form in set(self._forms.values()) if form)

    def seconds(self, values: Array | Csr, top: int | None) -> float:
        if (form := self._forms.get((values.dtype, type(values) is Csr))) is None:
            return math.inf
        return max(len(values), LEAST_ROWS) * form.ranker.ready_seconds(values, top or 1)

    def at_once(self, values: Array | Csr, top: int | None, threads: int) -> Prediction | None:
        rooted = None if type(values) is Csr else self._rooted.get(values.dtype)
        if rooted and (found := rooted.rank_few(values, top, LARGEST)):
            return found
        form, rows, places = self._forms.get((values.dtype, type(values) is Csr)), len(values), top or 1
        if form is None or rows * form.ranker.ready_seconds(values, places) > STEP_SECONDS:
            return None
        labels, distances = np.empty(rows * places, LABEL), np.empty(rows * places)
        is_done = form.rank(values, places, labels, distances, threads)
        return shaped(labels, distances, top) if is_done else None

    def predict(self, values: Array | Csr, top: int | None, resources: Resources) -> Steps[Prediction | None]:
        form = self._form(values.dtype, isinstance(values, Csr))
        if form is None or self._suits_a_pass(form, values, top, resources):
            return None
        rows, places, threads, start = len(values), top or 1, resources.threads, 0
        labels, distances = np.empty(rows * places, LABEL), np.empty(rows * places)
        most = rows if form.reads_in_place(values) else rows * CONVERTED_BYTES // max(values.nbytes, 1) + 1
        while start < rows:
            stop = start + min(most, form.ranker.step_rows(values, places, threads))
            out = slice(start * places, stop * places)
            if not form.rank(values[start:stop], places, labels[out], distances[out], threads):
                return None
            if monotonic() >= resources.deadline:
                yield None
            start = stop
        return shaped(labels, distances, top)

    def on_card(self, rows: Shard, top: int | None) -> Steps[Prediction | None]:
        info, metric = rows.info, self._metric
        is_plain = metric.squared and info.nonzeros is None and info.dims == self._centers.shape[1]
        if not (is_plain and _is_in_range(info.values)):
            return None
        if not (rows.source.on_card or predicts_on_card(rows.resources, info.rows, self._centers, top)):
            return None
        if (form := self._form(info.dtype, sparse=False)) is None:
            return None
        ready = yield from prepare(rows, metric, None, "the model", fitting=False)
        found = yield from ready.rows.run(Nearest(metric, form.centroids, top, form.resident))
        return Prediction(found.labels, metric.reported(found.distances))

    def _suits_a_pass(self, form: _Form, values: Array | Csr, top: int | None, resources: Resources) -> bool:
        rows = len(values)
        if form.is_dense:
            return self._metric.squared and predicts_on_card(resources, rows, self._centers, top)
        starting = PASS_SECONDS + self._centers.size * PASS_VALUE_SECONDS
        return top is None and form.ranker.seconds(rows, row_size_of(values), 1) > PASS_LEAD * starting

    def _form(self, rows: np.dtype[Any], sparse: bool) -> _Form | None:
        dtype = np.promote_types(compute_dtype(rows), self._centers.dtype)
        if (dtype, sparse) not in self._forms:  # threads may race here: a lock would not survive a fork
            self._forms.setdefault((dtype, sparse), _Form.of(self._metric, self._centers, dtype, sparse))
        if (form := self._forms[dtype, sparse]) and form.rooted:
            self._rooted[dtype] = form.rooted
        return self._forms.setdefault((rows, sparse), form)


class _Form:
    """The centroids for rows of one type and kind."""

    def __init__(self, metric: Metric, centroids: Array, sparse: bool, copied: int) -> None:
        self.is_dense = metric.norm is not None and not sparse
        # A ranker that takes the square roots itself, so that the common case needs no step after it.
        is_euclidean = self.is_dense and metric.name == "euclidean"
        self.rooted = DenseRanker(Euclidean(), centroids, roots=True) if is_euclidean else None
        self.ranker = self.rooted or ranker_for(metric, centroids, sparse)
        self._metric, self._dtype, self._dims = metric, centroids.dtype, centroids.shape[1]
        self.centroids, self._copied = centroids, copied
        # A dense kernel notices a value that is too large or not a number, by the distance that it makes.
        self._checks_itself = self.is_dense and not metric.unit

    @classmethod
    def of(cls, metric: Metric, centers: Array, dtype: np.dtype[Any], sparse: bool) -> _Form | None:
        if (sparse or metric.norm is None) and centers.size > MOST_SPARSE_VALUES:
            return None
        if not _is_ordinary(metric, centers):
            return None
        # Float64 rows that are too close to a lone point for their squares are refused.
        if dtype == np.float64 and not (centers != centers[0]).any():
            return None
        centroids = centers.astype(dtype, copy=False)
        centroids = metric.valid(centroids, centroids)
        return cls(metric, centroids, sparse, 0 if centroids is centers else centroids.nbytes)

    @property
    def nbytes(self) -> int:
        return self._copied + self.ranker.nbytes

    @cached_property
    def resident(self) -> ResidentCentroids:
        return ResidentCentroids(self.centroids)

    def rank(self, values: Array | Csr, top: int, labels: Array, distances: Array, threads: int) -> bool:
        """Write distances as they are reported. Returns False if the rows need a closer look."""
        rows = values if self.reads_in_place(values) else self._converted(values)
        if rows is None or not self.ranker.rank(rows, top, labels, distances, threads) < LARGEST:
            return False
        if not self.rooted:
            distances[:] = self._metric.reported(distances)
        return True

    def reads_in_place(self, values: Any) -> bool:
        in_form = self._checks_itself and values.dtype == self._dtype and values.shape[1] == self._dims
        return in_form and is_laid_out(values)

    def _converted(self, values: Array | Csr) -> Array | Csr | None:
        if values.shape[1] > self._dims or (values.shape[1] < self._dims and not isinstance(values, Csr)):
            return None
        values = widened(replace(values, dims=self._dims) if isinstance(values, Csr) else values, self._dtype)
        if not (self._checks_itself or _is_ordinary(self._metric, values)):
            return None
        return at_unit_length(values) if self._metric.unit else values


def _is_ordinary(metric: Metric, values: Array | Csr) -> bool:
    magnitudes = magnitudes_of(values.data if isinstance(values, Csr) else values)
    return _is_in_range(magnitudes) and not (metric.domain and metric.domain(values, 0))


def _is_in_range(magnitudes: Magnitudes) -> bool:
    return magnitudes.smallest > SMALLEST and magnitudes.largest < LARGEST
