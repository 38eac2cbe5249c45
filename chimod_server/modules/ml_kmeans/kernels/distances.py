"""Contract distances from blocks of rows to some centroids, for the passes that are not Lloyd's."""

from typing import Protocol

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.numerics.distances import exact_distances
from chimod_server.numerics.norms import Norm
from clio_client.contract.blocks import Array, Block

ROW_SECONDS, COLUMN_SECONDS = 2e-9, 3e-10  # of an exact distance


class ApproximateDistances(Protocol):
    """Distances as the objective counts them before weights. Threads may share one."""

    row_seconds: float  # about what a row costs for each centroid

    def capped(self, block: Block, caps: Array) -> Array:
        """(centroids, rows): every distance. Where the row's cap is less, that may stand in for it."""


class ExactDistances(ApproximateDistances, Protocol):
    """Distances that are the contract's, in float64."""

    def own(self, block: Block, labels: Array) -> Array:
        """Each row's distance to the centroid of its label (int32)."""


class DenseDistances:
    def __init__(self, norm: Norm, centroids: Array) -> None:
        self._norm, self._centroids = norm, np.array(centroids, order="C")
        self.row_seconds = ROW_SECONDS + centroids.shape[1] * COLUMN_SECONDS

    def own(self, block: Block, labels: Array) -> Array:
        out = np.empty(len(block))
        exact_distances(self._norm, frozen(block.array), self._centroids, labels, out)
        return out

    def capped(self, block: Block, caps: Array) -> Array:
        out, labels = np.empty((len(self._centroids), len(block))), np.empty(len(block), np.int32)
        for label, distances in enumerate(out):
            labels.fill(label)
            np.minimum(self.own(block, labels), caps, out=distances)
        return out
