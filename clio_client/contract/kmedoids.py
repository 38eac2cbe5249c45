"""The options and the result of `ml_kmedoids`."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from clio_client.contract.blocks import Array
from clio_client.contract.options import Params, option
from clio_client.contract.params import MAX_SEED, row_positions
from clio_client.contract.results import KMeansResult
from clio_client.errors import ParamsError

PRECOMPUTED = "precomputed"
METRICS = ("euclidean", "cityblock", "cosine", PRECOMPUTED)


@dataclass(frozen=True, eq=False)
class KMedoidsParams(Params):
    module: ClassVar[str] = "ml_kmedoids"

    k: int = option(8, int, "number of clusters", low=1, kw_only=False)
    metric: str = option(
        "euclidean",
        str,
        "how distance is measured, or that the rows are distances",
        choices=METRICS,
        kw_only=False,
    )
    iters: int = option(100, int, "most sweeps over the candidates", low=1, kw_only=False)
    init_rows: Array | None = option(None, np.ndarray, "positions of the k rows to start from", kw_only=False)
    n_init: int | None = option(None, int, "starts to try; by default 2 to 4", low=1, kw_only=False)
    seed: int | None = option(
        None, int, "seed of all random choices; drawn if missing", high=MAX_SEED, kw_only=False
    )
    sample_rows: int | None = option(
        None, int, "most rows to search for medoids; by default from the rows' width and k", low=1
    )
    threads: int = option(256, int, "most threads to use; never changes a result", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.init_rows is not None:
            object.__setattr__(self, "init_rows", row_positions(self.init_rows, self.k))
            positions, times = np.unique(self.init_rows, return_counts=True)
            if len(positions) < self.k:
                raise ParamsError(f"init_rows has position {positions[times.argmax()]} more than once")
        if self.sample_rows is not None and self.metric == PRECOMPUTED:
            raise ParamsError("sample_rows does not apply to a precomputed matrix, which is never sampled")
        if self.sample_rows is not None and self.sample_rows < self.k:
            raise ParamsError(f"sample_rows must be at least k={self.k}, not {self.sample_rows}")


@dataclass(frozen=True, eq=False, kw_only=True)
class KMedoidsResult(KMeansResult):
    """`centers` are the medoids' own rows, and `objective` adds up distances that are not squared."""

    module: str = KMedoidsParams.module
    medoids: Array  # (k,) int64: their positions
    sample_rows: int | None = None  # the rows that were searched, if not all

    def _model_centers(self) -> Array:
        return (
            column_marks(self.medoids, self.centers.shape[1]) if self.metric == PRECOMPUTED else self.centers
        )


def column_marks(medoids: Array, dims: int) -> Array:
    """The centres of a model for precomputed distances: each is 1 in its medoid's column and 0 elsewhere."""
    marks = np.zeros((len(medoids), dims), np.float32)
    marks[np.arange(len(medoids)), medoids] = 1
    return marks
