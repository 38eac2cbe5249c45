"""A k-means model that keeps its filters from one prediction to the next."""

import math
import threading
from dataclasses import replace
from time import monotonic
from typing import Any

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.cuda import predicts_on_card
from chimod_server.modules.ml_kmeans.kernels.ranking.ranker import Ranker, row_size_of
from chimod_server.modules.ml_kmeans.metrics.metric import Metric, metric_for
from chimod_server.modules.ml_kmeans.predict import ranker_for
from chimod_server.numerics.normalize import normalize
from chimod_server.passes.resources import Resources
from chimod_server.passes.steps import Steps
from chimod_server.passes.validation import magnitudes_of
from clio_client.contract.blocks import Array, Csr, compute_dtype
from clio_client.contract.results import Model, Prediction

# No limit of `limits.prepared` is near these, so within them there is nothing more to check.
SMALLEST, LARGEST = 1e-100, 1e100
LEAST_ROWS = 8  # fewer cost as much: the centroids must still be read
BLOCK_SECONDS = 4e-3  # of each thread's work between two chances to yield
CONVERTED_BYTES = 1 << 20  # in a block, unless one row is larger
MOST_SPARSE_VALUES = 1 << 25  # in a sparse ranker's table; a pass makes one of only the columns in use
# What it costs a pass to start, and to take in each value of a centroid.
PASS_SECONDS, PASS_VALUE_SECONDS = 3e-4, 3e-9
NARROW_DIMS = 16  # up to this width a pass is quicker once it has started, as it puts the rows in the lanes


class PreparedCentroids:
    """Implements `PreparedModel`. It refuses nothing: whatever may be wrong is left for a pass to name."""

    def __init__(self, model: Model) -> None:
        self._centers, self._metric = model.centers, metric_for(model.metric)
        self._k, self._dims = model.centers.shape
        self._forms: dict[tuple[np.dtype[Any], bool], _Form | None] = {}  # by the rows' type, and if sparse
        self._building = threading.Lock()

    @property
    def nbytes(self) -> int:
        return sum(form.nbytes for form in set(self._forms.values()) if form)

    def seconds(self, values: Array | Csr, top: int | None) -> float:
        form = self._forms.get((values.dtype, type(values) is Csr))
        if form is None or not form.ranker.is_ready(top or 1):
            return math.inf
        return form.ranker.seconds(max(len(values), LEAST_ROWS), row_size_of(values), top or 1)

    def predict(self, values: Array | Csr, top: int | None, resources: Resources) -> Steps[Prediction | None]:
        (rows, dims), sparse, places = values.shape, type(values) is Csr, top or 1
        if dims > self._dims or (dims < self._dims and not sparse):
            return None
        if (form := self._forms.get((values.dtype, sparse)) or self._form(values.dtype, sparse)) is None:
            return None
        seconds, threads = form.ranker.seconds(rows, row_size_of(values), places), resources.threads
        if top is None and self._suits_a_pass(form, rows, seconds, resources):
            return None
        labels, distances = np.empty(rows * places, np.int32), np.empty(rows * places)
        as_they_are = form.takes(values)
        step = int(rows * BLOCK_SECONDS * threads / seconds) + 1
        step = step if as_they_are else min(step, rows * CONVERTED_BYTES // values.nbytes + 1)
        if as_they_are and step > rows:
            if not form.ranker.rank(values, places, labels, distances, threads) < LARGEST:
                return None
        else:
            for start in range(0, rows, step):
                block, out = values[start : start + step], slice(start * places, (start + step) * places)
                checked = block if as_they_are else form.converted(block)
                if checked is None:
                    return None
                if not form.ranker.rank(checked, places, labels[out], distances[out], threads) < LARGEST:
                    return None
                if monotonic() >= resources.deadline:
                    yield None
        distances = self._metric.reported(distances)
        if top is None:
            return Prediction(labels, distances)
        return Prediction(labels.reshape(rows, top), distances.reshape(rows, top))

    def _suits_a_pass(self, form: _Form, rows: int, seconds: float, resources: Resources) -> bool:
        size, device = self._centers.size, resources.device
        has_kernels = form.is_dense and self._metric.squared
        if device and has_kernels and predicts_on_card(device, rows, self._centers, resources.threads):
            return True
        repays = seconds > 4 * (PASS_SECONDS + size * PASS_VALUE_SECONDS)
        return repays and (not form.is_dense or self._dims <= NARROW_DIMS)

    def _form(self, rows: np.dtype[Any], sparse: bool) -> _Form | None:
        dtype = np.promote_types(compute_dtype(rows), self._centers.dtype)
        with self._building:
            if (dtype, sparse) not in self._forms:
                self._forms[dtype, sparse] = _Form.of(self._metric, self._centers, dtype, sparse)
            self._forms[rows, sparse] = self._forms[dtype, sparse]
            return self._forms[rows, sparse]


class _Form:
    """The centroids for rows of one type and kind."""

    def __init__(self, metric: Metric, centroids: Array, sparse: bool, copied: int) -> None:
        self.ranker: Ranker = ranker_for(metric, centroids, sparse)
        self.is_dense = metric.norm is not None and not sparse
        self._metric, self._dtype, self._dims = metric, centroids.dtype, centroids.shape[1]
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

    def takes(self, values: Any) -> bool:
        """Whether the ranker can read these rows where they lie."""
        if not (self._checks_itself and values.dtype == self._dtype):
            return False
        flags = values.flags
        return bool(flags.c_contiguous and flags.aligned)

    def converted(self, values: Array | Csr) -> Array | Csr | None:
        """The rows as the ranker needs them, or None if they need a closer look."""
        if isinstance(values, Csr):
            values = Csr(
                values.data.astype(self._dtype, copy=False), values.indices, values.indptr, self._dims
            )
        else:
            values = np.require(values, self._dtype, ("C", "A"))
        if not (self._checks_itself or _is_ordinary(self._metric, values)):
            return None
        if not self._metric.unit:
            return values
        unit = np.empty_like(values.data if isinstance(values, Csr) else values)
        normalize(values, unit.reshape(-1))
        return replace(values, data=unit) if isinstance(values, Csr) else unit


def _is_ordinary(metric: Metric, values: Array | Csr) -> bool:
    magnitudes = magnitudes_of(values.data if isinstance(values, Csr) else values)
    in_range = magnitudes.smallest > SMALLEST and magnitudes.largest < LARGEST
    return in_range and not (metric.domain and metric.domain(values, 0))
