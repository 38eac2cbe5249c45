"""What the dense and the sparse ranker have in common."""

from typing import Protocol

import numpy as np

from clio_client.contract.blocks import Array, Csr

NO_ANSWERS = np.empty(0, np.int32), np.empty(0)


class Ranker(Protocol):
    """Centroids, prepared for any number of calls. Threads may share one."""

    @property
    def nbytes(self) -> int:
        """The memory that it holds now, beyond the centroids themselves."""

    def is_ready(self, top: int) -> bool:
        """Whether the next call will have nothing to build or compile."""

    def build(self, top: int) -> None:
        """Make it ready now. Threads that find it unready each do this, and one's work is kept."""

    def seconds(self, rows: int, row_size: float, top: int) -> float:
        """About what so many rows cost one core, if the average one stores `row_size` values."""

    def rank(self, values: Array | Csr, top: int, labels: Array, distances: Array, threads: int) -> float:
        """Write each row's `top` nearest centroids to two flat arrays: in order, the lowest index first.

        The rows are of the centroids' type, and distances are as the objective counts them. Returns the
        greatest of those.
        """


def row_size_of(values: Array | Csr) -> float:
    return len(values.data) / len(values) if isinstance(values, Csr) else values.shape[1]
