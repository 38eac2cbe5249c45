"""The options of `ml_kmeans`."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from clio_client.contract.blocks import Array, on_host
from clio_client.contract.checks import check_finite
from clio_client.contract.inputs import is_rows, whole_block
from clio_client.contract.options import Params, option
from clio_client.errors import ParamsError

METRICS = ("euclidean", "cosine", "cityblock", "kl", "itakura_saito")
STARTS = ("auto", "tree", "first", "random", "uniform", "kmeans++", "kmeans||", "farthest", "hierarchical")
OTHER_SPELLINGS = {"k-means++": "kmeans++", "k-means||": "kmeans||"}  # scikit-learn's and Spark's
MAX_SEED = 2**63 - 1


@dataclass(frozen=True, eq=False)
class KMeansParams(Params):
    """The options of k-means. With only `k`, a fit takes the best start and runs until it converges."""

    module: ClassVar[str] = "ml_kmeans"

    k: int = option(8, int, "number of clusters", low=1, kw_only=False)
    iters: int | None = option(
        None, int, "most iterations to run; by default, until converged", kw_only=False
    )
    threads: int = option(256, int, "most threads to use; never changes a result", low=1, kw_only=False)
    init_centroids: Array | None = option(
        None, np.ndarray, "k centroids to start from, or fewer", kw_only=False
    )
    metric: str = option("euclidean", str, "how distance is measured", choices=METRICS)
    center: str | None = option(
        None, str, "what a centroid is; by default the metric's own", choices=("mean", "median")
    )
    init: str | None = option(None, str, "how to choose the first centroids; by default auto", choices=STARTS)
    init_rows: Array | None = option(None, np.ndarray, "positions of the k rows to start from")
    seed: int | None = option(
        None, int, "seed of all random choices; by default 0 for auto and tree, else drawn", high=MAX_SEED
    )
    n_init: int = option(1, int, "starts to try; the best objective is kept", low=1)
    tol: float | None = option(
        None,
        float,
        "stop when the squared centroid shift is at most this times the mean column variance",
        high=math.inf,
    )
    accuracy: float | None = option(
        None, float, "stop when the objective changes by less than this", high=math.inf
    )
    on_empty: str | None = option(
        None,
        str,
        "where the centroid of an empty cluster goes; by default keep with iters, else farthest",
        choices=("keep", "farthest", "largest_sse"),
    )
    refine: bool = option(False, bool, "escape local minima by splitting and merging clusters")

    def __post_init__(self) -> None:
        if isinstance(self.init, str) and self.init in OTHER_SPELLINGS:
            object.__setattr__(self, "init", OTHER_SPELLINGS[self.init])
        super().__post_init__()
        if (self.init_centroids is not None) + (self.init_rows is not None) + (self.init is not None) > 1:
            starts = [
                name for name in ("init_centroids", "init_rows", "init") if getattr(self, name) is not None
            ]
            raise ParamsError(f"give one start, not both {starts[0]} and {starts[1]}")
        if self.init_centroids is not None:
            object.__setattr__(
                self, "init_centroids", checked_centroids(self.init_centroids, self.k, or_fewer=True)
            )
        if self.init_rows is not None:
            object.__setattr__(self, "init_rows", row_positions(self.init_rows, self.k))

    @property
    def is_fixed_run(self) -> bool:
        """Whether `iters` is given with nothing but `k` and `threads`: plain Lloyd from the first k rows."""
        if self.iters is None or self.init_centroids is not None or self.init_rows is not None:
            return False
        others = self.given_options().keys() - {"k", "iters", "threads"}
        return all(getattr(self, name) == getattr(KMeansParams, name) for name in others)

    @property
    def start(self) -> str | None:
        """The `init` in force; None if the start is given as centroids or rows."""
        if self.init_centroids is not None or self.init_rows is not None:
            return None
        return self.init or "auto"

    @property
    def warm(self) -> bool:
        """Whether `init_centroids` are fewer than k, so that the rest are drawn."""
        return self.init_centroids is not None and len(self.init_centroids) < self.k

    def for_array(self) -> Self:
        if not self.is_fixed_run:
            return self
        return type(self)(**self.given_options(), init="first")


def numeric_array(name: str, value: Any, kinds: str, wanted: str) -> Array:
    try:
        array = np.array(on_host(value), order="C")  # a copy, since a job outlives the call that made it
    except ValueError:
        raise ParamsError(f"{name} has rows of different lengths") from None
    if array.dtype.type.__name__ == "bfloat16":
        array = array.astype(np.float32)
    if array.dtype.kind not in kinds:
        raise ParamsError(f"{name} must hold {wanted}, not {array.dtype}")
    array.setflags(write=False)
    return array


def checked_centroids(value: Any, k: int, or_fewer: bool = False) -> Array:
    """k x dims, from that shape or from the flat form that a result's `centroids` has."""
    if not isinstance(value, np.ndarray) and is_rows(value):
        value = whole_block(value).array
    array = numeric_array("init_centroids", value, "fiub", "numbers")
    if array.ndim == 1 and array.size % k == 0:
        array = array.reshape(k, -1)
    if array.ndim != 2 or not array.size or len(array) > k or (len(array) < k and not or_fewer):
        raise ParamsError(f"init_centroids has shape {array.shape}, but k={k} needs ({k}, dims)")
    check_finite("init_centroids", array)
    return array


def row_positions(value: Any, k: int) -> Array:
    array = numeric_array("init_rows", value, "iu", "whole numbers").astype(np.int64)
    if array.shape != (k,):
        raise ParamsError(f"init_rows has shape {array.shape}, but k={k} needs {k} positions")
    if array.min() < 0:
        raise ParamsError(f"init_rows has the negative position {array.min()}")
    return array
