"""Checking rows and given centroids, and bringing them into the form that a metric works with."""

from typing import NamedTuple

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.sparse.records import LARGEST_VALUE
from chimod_server.modules.ml_kmeans.metrics.columns import columns_to_keep
from chimod_server.modules.ml_kmeans.metrics.domains import FirstFault
from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from chimod_server.modules.ml_kmeans.metrics.views import Change, View
from chimod_server.passes.rows import Rows
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from chimod_server.passes.validation import magnitudes_of
from clio_client.contract.blocks import Array
from clio_client.errors import DataError, LimitError


class Prepared(NamedTuple):
    """The rows and the given centroids as a metric works with them."""

    rows: Rows
    centroids: Array | None
    columns: Array | None  # the caller's columns that these have; None if all
    dims: int  # the caller's

    def restore(self, centroids: Array) -> Array:
        """Centroids of `rows`, as the caller expects them."""
        if self.columns is None:
            return centroids
        whole = np.zeros((len(centroids), self.dims), centroids.dtype)
        whole[:, self.columns] = centroids
        return whole


def prepare(rows: Rows, metric: Metric, given: Array | None, what: str, fitting: bool) -> Steps[Prepared]:
    """`given` are the caller's centroids, which errors call `what`."""
    dims = rows.info.dims if given is None else max(rows.info.dims, given.shape[1])
    # A zero row needs no direction if it has no weight. A divergence must still be able to measure it.
    if metric.domain and (fault := (yield from rows.run(FirstFault(metric.domain, dims, metric.unit)))):
        raise DataError(f"the data has {fault}")
    if (metric.norm is None or rows.info.nonzeros is not None) and not metric.unit:
        _check_magnitudes(rows.info, metric, given)
    columns = yield from columns_to_keep(rows, given)
    if given is not None and columns is None and given.shape[1] < dims:
        given = _with_columns(given, np.arange(dims))
    if given is not None and metric.domain and (fault := metric.domain(given, 0)):
        raise DataError(f"{what} has {fault}")
    if metric.unit or columns is not None:
        rows = View(rows, Change(metric.unit, columns), repeated=fitting)
    if given is not None:
        given = given if columns is None else _with_columns(given, columns)
        given = metric.valid(given, given)
    return Prepared(rows, given, columns, dims)


def _with_columns(centroids: Array, columns: Array) -> Array:
    """These columns, which ascend. Past its last one, a centroid of key:value rows goes on in zeros."""
    present = columns[: columns.searchsorted(centroids.shape[1])]
    return np.pad(centroids.take(present, axis=1), ((0, 0), (0, len(columns) - len(present))))


def _check_magnitudes(info: RowsInfo, metric: Metric, given: Array | None) -> None:
    """The limits of the sparse kernels, which also serve the divergences."""
    magnitudes = info.values if given is None else info.values | magnitudes_of(given)
    if magnitudes.largest > LARGEST_VALUE:
        raise LimitError(f"values up to {magnitudes.largest:.3g} would overflow float64; scale the data down")
    if metric.check_magnitudes:
        metric.check_magnitudes(info, magnitudes)
