"""The options and the result of `ml_bisecting_kmeans`."""

from dataclasses import dataclass
from typing import ClassVar

from clio_client.contract.blocks import Array
from clio_client.contract.options import Params, option
from clio_client.contract.params import MAX_SEED
from clio_client.contract.results import KMeansResult


@dataclass(frozen=True, eq=False)
class BisectingParams(Params):
    module: ClassVar[str] = "ml_bisecting_kmeans"

    k: int = option(8, int, "number of clusters", low=1, kw_only=False)
    split: str = option(
        "largest_sse", str, "which cluster is split next", choices=("largest_sse", "largest"), kw_only=False
    )
    trials: int = option(3, int, "starts to try for each split", low=1, high=1000, kw_only=False)
    final_iters: int | None = option(
        None, int, "most iterations over all centroids at the end; by default 10 or more", kw_only=False
    )
    seed: int | None = option(
        None, int, "seed of all random choices; drawn if missing", high=MAX_SEED, kw_only=False
    )
    threads: int = option(256, int, "most threads to use; never changes a result", low=1)


@dataclass(frozen=True, eq=False, kw_only=True)
class BisectingResult(KMeansResult):
    """The tree is as it stood before the final iterations. Split s made nodes 2s + 1 and 2s + 2."""

    module: str = BisectingParams.module
    tree: Array  # (nodes,) int64: each node's parent; -1 for node 0, which has all the rows
    node_centers: Array  # (nodes, dims)
    node_counts: Array  # (nodes,) int64
    node_sse: Array  # (nodes,) float64
    leaves: Array  # (k, or the number of distinct rows) int64: the node that each cluster began as
