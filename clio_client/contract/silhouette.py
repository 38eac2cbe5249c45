"""The options and the result of `ml_silhouette`."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from clio_client.contract.blocks import Array, on_host
from clio_client.contract.options import Params, option
from clio_client.contract.params import MAX_SEED
from clio_client.contract.results import KMeansResult
from clio_client.errors import ParamsError

SYMMETRIC_METRICS = ("euclidean", "cosine", "cityblock")


@dataclass(frozen=True, eq=False)
class SilhouetteParams(Params):
    """Score clusters that are given."""

    module: ClassVar[str] = "ml_silhouette"

    labels: Array | None = option(None, np.ndarray, "each row's cluster: numbers or names", kw_only=False)
    metric: str = option(
        "euclidean", str, "how distance is measured", choices=SYMMETRIC_METRICS, kw_only=False
    )
    sample: int | None = option(
        None, int, "rows to score, each against all the rows; by default every row", low=1, kw_only=False
    )
    seed: int = option(0, int, "seed of the sample", high=MAX_SEED)
    threads: int = option(256, int, "most threads to use; never changes a result", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "labels", _numbered(self.labels))


def _numbered(value: Any) -> Array:
    """The clusters as numbers from 0, in the order of their names and in the narrowest type."""
    try:
        labels = np.asarray(on_host(value))
        if labels.ndim != 1 or not len(labels):
            raise ParamsError(f"labels must have one item for each row, not shape {labels.shape}")
        missing = labels != labels  # NaN
        names = np.unique(labels)
    except (TypeError, ValueError) as error:
        if isinstance(error, ParamsError):
            raise
        raise ParamsError("labels must be all numbers or all names, with none missing") from None
    if missing.any():
        raise ParamsError(f"the label of row {missing.argmax()} is missing")
    if len(names) < 2:
        raise ParamsError("a silhouette needs at least 2 clusters, but all the labels are the same")
    is_numbered = labels.dtype.kind in "iu" and names[0] == 0 and names[-1] == len(names) - 1
    numbers = (labels if is_numbered else names.searchsorted(labels)).astype(
        np.min_scalar_type(len(names) - 1)
    )
    numbers.flags.writeable = False
    return numbers


@dataclass(frozen=True, eq=False, kw_only=True)
class SilhouetteResult(KMeansResult):
    """The centres are the clusters' means, and the objective is the squared distance from them."""

    module: str = SilhouetteParams.module
    silhouette: float  # from -1 to 1; higher is better
    calinski_harabasz: float  # higher is better
    davies_bouldin: float  # lower is better
    scored_rows: int  # that the silhouette is the mean of
