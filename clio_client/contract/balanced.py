"""The options of `ml_balanced_kmeans`."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from clio_client.contract.blocks import Array
from clio_client.contract.options import Params, option
from clio_client.contract.params import MAX_SEED, KMeansParams
from clio_client.errors import ParamsError


@dataclass(frozen=True, eq=False)
class BalancedParams(Params):
    """K-means whose clusters have bounded sizes. With neither bound, the sizes differ by at most one row."""

    module: ClassVar[str] = "ml_balanced_kmeans"
    labels_by_predict: ClassVar[bool] = False

    k: int = option(8, int, "number of clusters", low=1, kw_only=False)
    min_size: int | None = option(None, int, "fewest rows in a cluster", kw_only=False)
    max_size: int | None = option(None, int, "most rows in a cluster", low=1, kw_only=False)
    iters: int | None = option(None, int, "most iterations to run; by default, until converged")
    init_centroids: Array | None = option(None, np.ndarray, "k x dims centroids to start from")
    metric: str = option("euclidean", str, "how distance is measured", choices=("euclidean", "cosine"))
    n_init: int | None = option(None, int, "starts to try; by default more, the smaller the data", low=1)
    seed: int = option(0, int, "seed of all random choices", high=MAX_SEED)
    threads: int = option(256, int, "most threads to use; never changes a result", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_size is not None and self.max_size is not None and self.min_size > self.max_size:
            raise ParamsError(f"min_size={self.min_size} is more than max_size={self.max_size}")
        if self.init_centroids is not None:
            start = KMeansParams(self.k, init_centroids=self.init_centroids).init_centroids
            assert start is not None
            if len(start) != self.k:
                raise ParamsError(
                    f"init_centroids has shape {start.shape}, but k={self.k} needs ({self.k}, dims)"
                )
            object.__setattr__(self, "init_centroids", start)

    def sizes(self, rows: int) -> tuple[int, int]:
        """The fewest and the most of so many rows that a cluster may have."""
        k = self.k
        if self.min_size is None and self.max_size is None:
            return rows // k, -(-rows // k)
        least, most = self.min_size or 0, min(self.max_size or rows, rows)
        if k * least > rows:
            raise ParamsError(
                f"k={k} clusters of min_size={least} need {k * least:,} rows, but there are {rows:,}; "
                f"min_size can be at most {rows // k}"
            )
        if k * most < rows:
            raise ParamsError(
                f"k={k} clusters of max_size={most} hold {k * most:,} rows, but there are {rows:,}; "
                f"max_size must be at least {-(-rows // k)}"
            )
        return least, most
