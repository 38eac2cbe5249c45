"""What the dense and the sparse ranker have in common."""

import math
from abc import ABC, abstractmethod

import numpy as np

from clio_client.contract.blocks import Array, Csr
from clio_client.contract.results import Prediction

LABEL = np.dtype(np.int32)
STEP_SECONDS = 4e-3  # of each thread's work between two chances to yield
TILE_ROWS = 32  # the least that a thread should have of a step


class Ranker(ABC):
    """Centroids, prepared for any number of calls. Threads may share one."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory that it holds now, beyond the centroids themselves."""

    @abstractmethod
    def build(self, top: int) -> None:
        """Build and compile what the next call needs. Threads that race each do this; one's work is kept."""

    @abstractmethod
    def seconds(self, rows: int, row_size: float, top: int) -> float:
        """About what so many rows cost one core, if the average one stores `row_size` values."""

    @abstractmethod
    def ready_seconds(self, values: Array | Csr, top: int) -> float:
        """The same for each of these rows; infinite if something must first be built."""

    @abstractmethod
    def rank(self, values: Array | Csr, top: int, labels: Array, distances: Array, threads: int) -> float:
        """Fill two flat arrays with each row's `top` nearest centroids: in order, the lowest index first.

        There is at least one row, of the centroids' type. Distances are as the objective counts them.
        Returns the greatest of those.
        """

    def step_rows(self, values: Array | Csr, top: int, threads: int) -> int:
        """How many of these rows to rank between two chances to yield."""
        rows = STEP_SECONDS / self.seconds(1, row_size_of(values), top)
        return math.ceil(rows / TILE_ROWS) * TILE_ROWS * threads


def shaped(labels: Array, distances: Array, top: int | None) -> Prediction:
    """From the flat arrays that `rank` fills."""
    if top is None:
        return Prediction(labels, distances)
    return Prediction(labels.reshape(-1, top), distances.reshape(-1, top))


def row_size_of(values: Array | Csr) -> float:
    return len(values.data) / len(values) if isinstance(values, Csr) else values.shape[1]
