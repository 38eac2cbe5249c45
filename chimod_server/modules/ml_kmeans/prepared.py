"""A k-means model that keeps its filters from one prediction to the next."""

import math
from dataclasses import replace
from time import monotonic
from typing import Any

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.cuda import predicts_on_card
from chimod_server.modules.ml_kmeans.kernels.ranking.dense_ranker import DenseRanker
from chimod_server.modules.ml_kmeans.kernels.ranking.ranker import Ranker, row_size_of
from chimod_server.modules.ml_kmeans.metrics.metric import Metric, metric_for
from chimod_server.modules.ml_kmeans.predict import ranker_for
from chimod_server.numerics.normalize import normalize
from chimod_server.numerics.norms import Euclidean
from chimod_server.passes.resources import Resources
from chimod_server.passes.steps import Steps
from chimod_server.passes.validation import magnitudes_of
from chimod_server.passes.widen import is_laid_out, widened
from clio_client.contract.blocks import Array, Csr, compute_dtype
from clio_client.contract.results import Model, Prediction

# No limit of `limits.prepared` is near these, so within them there is nothing more to check.
SMALLEST, LARGEST = 1e-100, 1e100
LEAST_ROWS = 4  # fewer cost as much: the centroids must still be read
TILE_ROWS = 32  # the least that a thread should have of a block
BLOCK_SECONDS = 4e-3  # of each thread's work between two chances to yield
CONVERTED_BYTES = 1 << 20  # in a block, unless one row is larger
MOST_SPARSE_VALUES = 1 << 25  # in a sparse ranker's table; a pass makes one of only the columns in use
# What it costs a pass to start, and to take in each value of a centroid.
PASS_SECONDS, PASS_VALUE_SECONDS = 3e-4, 3e-9


class PreparedCentroids:
    """Implements `PreparedModel`. It refuses nothing: whatever may be wrong is left for a pass to name."""

    def __init__(self, model: Model) -> None:
        self._centers, self._metric = model.centers, metric_for(model.metric)
        self._forms: dict[tuple[np.dtype[Any], bool], _Form | None] = {}  # by the rows' type, and if sparse

    @property
    def nbytes(self) -> int:
        return sum(form.nbytes for form in set(self._forms.values()) if form)

    def seconds(self, values: Array | Csr, top: int | None) -> float:
        form, places = self._forms.get((values.dtype, type(values) is Csr)), top or 1
        if form is None or not form.ranker.is_ready(places):
            return math.inf
        return form.ranker.seconds(max(len(values), LEAST_ROWS), row_size_of(values), places)

    def at_once(self, values: Array | Csr, top: int | None, threads: int) -> Prediction | None:
        form, places = self._forms.get((values.dtype, type(values) is Csr)), top or 1
        if form is None:
            return None
        rooted = form.rooted if values.dtype is form.dtype else None
        if rooted and (few := rooted.rank_few(values, places, LARGEST)):
            return Prediction(*few) if top is None else form.prediction(*few, top)
        if not form.ranker.is_ready(places):
            return None
        if form.ranker.seconds(rows := len(values), row_size_of(values), places) > BLOCK_SECONDS:
            return None
        labels, distances = np.empty(rows * places, np.int32), np.empty(rows * places)
        if not form.rank(values, places, labels, distances, threads):
            return None
        return form.prediction(labels, distances, top)

    def predict(self, values: Array | Csr, top: int | None, resources: Resources) -> Steps[Prediction | None]:
        if (form := self._form(values.dtype, isinstance(values, Csr))) is None:
            return None
        rows, places, threads = len(values), top or 1, resources.threads
        row_seconds = form.ranker.seconds(1, row_size_of(values), places)
        if self._suits_a_pass(form, rows, top, rows * row_seconds, resources):
            return None
        labels, distances = np.empty(rows * places, np.int32), np.empty(rows * places)
        step = math.ceil(BLOCK_SECONDS / row_seconds / TILE_ROWS) * TILE_ROWS * threads
        if not form.reads_in_place(values):
            step = min(step, rows * CONVERTED_BYTES // values.nbytes + 1)
        for start in range(0, rows, step):
            out = slice(start * places, (start + step) * places)
            if not form.rank(values[start : start + step], places, labels[out], distances[out], threads):
                return None
            if monotonic() >= resources.deadline:
                yield None
        return form.prediction(labels, distances, top)

    def _suits_a_pass(
        self, form: _Form, rows: int, top: int | None, seconds: float, resources: Resources
    ) -> bool:
        size, device = self._centers.size, resources.device
        has_kernels = form.is_dense and self._metric.squared
        if device and has_kernels and predicts_on_card(device, rows, self._centers, top, resources.threads):
            return True
        # A sparse pass scores in float32, and so is quicker once it has repaid its start.
        return top is None and not form.is_dense and seconds > 4 * (PASS_SECONDS + size * PASS_VALUE_SECONDS)

    def _form(self, rows: np.dtype[Any], sparse: bool) -> _Form | None:
        dtype = np.promote_types(compute_dtype(rows), self._centers.dtype)
        if (dtype, sparse) not in self._forms:  # threads may race here: a lock would not survive a fork
            self._forms.setdefault((dtype, sparse), _Form.of(self._metric, self._centers, dtype, sparse))
        return self._forms.setdefault((rows, sparse), self._forms[dtype, sparse])


class _Form:
    """The centroids for rows of one type and kind."""

    def __init__(self, metric: Metric, centroids: Array, sparse: bool, copied: int) -> None:
        self.is_dense = metric.norm is not None and not sparse
        is_euclidean = self.is_dense and metric.name == "euclidean"
        # Its ranker, if that takes rows as they are and writes distances as they are reported.
        self.rooted = DenseRanker(Euclidean(), centroids, roots=True) if is_euclidean else None
        self.ranker: Ranker = self.rooted or ranker_for(metric, centroids, sparse)
        self._metric, self.dtype, self._dims = metric, centroids.dtype, centroids.shape[1]
        self._copied = copied
        # The dense kernel notices a value that is too large or not a number, by the distance that it makes.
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

    def rank(self, values: Array | Csr, top: int, labels: Array, distances: Array, threads: int) -> bool:
        """Returns False if the rows need a closer look."""
        rows = values if self.reads_in_place(values) else self._converted(values)
        return rows is not None and self.ranker.rank(rows, top, labels, distances, threads) < LARGEST

    def prediction(self, labels: Array, distances: Array, top: int | None) -> Prediction:
        """From what `rank` has written."""
        distances = distances if self.rooted else self._metric.reported(distances)
        if top is None:
            return Prediction(labels, distances)
        return Prediction(labels.reshape(-1, top), distances.reshape(-1, top))

    def reads_in_place(self, values: Any) -> bool:
        in_form = self._checks_itself and values.dtype == self.dtype and values.shape[1] == self._dims
        return in_form and is_laid_out(values)

    def _converted(self, values: Array | Csr) -> Array | Csr | None:
        if values.shape[1] > self._dims or (values.shape[1] < self._dims and not isinstance(values, Csr)):
            return None
        values = widened(replace(values, dims=self._dims) if isinstance(values, Csr) else values, self.dtype)
        if not (self._checks_itself or _is_ordinary(self._metric, values)):
            return None
        return _at_unit_length(values) if self._metric.unit else values


def _at_unit_length(values: Array | Csr) -> Array | Csr:
    unit = np.empty_like(values.data if isinstance(values, Csr) else values)
    normalize(values, unit.reshape(-1))
    return replace(values, data=unit) if isinstance(values, Csr) else unit


def _is_ordinary(metric: Metric, values: Array | Csr) -> bool:
    magnitudes = magnitudes_of(values.data if isinstance(values, Csr) else values)
    in_range = magnitudes.smallest > SMALLEST and magnitudes.largest < LARGEST
    return in_range and not (metric.domain and metric.domain(values, 0))
