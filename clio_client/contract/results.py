"""What a fit or a prediction gives back."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from clio_client.contract.blocks import Array, compute_dtype
from clio_client.contract.checks import check_finite
from clio_client.contract.model_file import read_model, write_model
from clio_client.errors import ClioWarning, DataError

MAIN_STAGE = "iteration"  # the stage of every module's main loop


@dataclass(frozen=True)
class Stats:
    """What one fit did to the page cache; all zero when the rows were not paged."""

    faults: int = 0  # pages loaded into the cache
    puts: int = 0  # pages written to storage
    evicts: int = 0  # frames given to another page
    get_errors: int = 0
    put_errors: int = 0


@dataclass(frozen=True)
class Event:
    """Progress. A job's log has one event an iteration; other stages only feed progress bars."""

    iteration: int  # from 1; within another stage, the steps done so far
    moved: int  # rows that changed label
    elapsed: float = 0.0  # seconds since the job started; the runtime fills it in
    stage: str = MAIN_STAGE
    total: int = 0  # the most steps that this stage can take; 0 if unknown


@dataclass(frozen=True, eq=False)
class Model:
    """All that `predict` needs."""

    centers: Array  # (k, dims)
    metric: str = "euclidean"
    module: str = "ml_kmeans"
    notes: dict[str, str] = field(default_factory=dict)  # the caller's own, such as column names

    def __post_init__(self) -> None:
        centers = np.asarray(self.centers)
        if centers.ndim != 2 or not centers.size or centers.dtype.kind not in "fiub":
            raise DataError(f"a model needs k x dims numbers, not {centers.dtype} of shape {centers.shape}")
        check_finite("the model", centers)
        object.__setattr__(self, "centers", np.require(centers, compute_dtype(centers.dtype), ("C", "A")))
        if not isinstance(self.notes, dict) or not all(
            isinstance(text, str) for text in (self.metric, self.module, *self.notes, *self.notes.values())
        ):
            raise DataError("a model's metric and module must be text, and its notes a dict of text")

    def save(self, path: str | os.PathLike[str]) -> None:
        write_model(path, self.centers, metric=self.metric, module=self.module, notes=self.notes)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Model:
        return cls(*read_model(path, "metric", "module", "notes"))


@dataclass(frozen=True, eq=False)
class Prediction:
    labels: Array  # (rows,) int32
    distances: Array  # (rows,) float64; a Euclidean one is not squared

    @classmethod
    def joined(cls, parts: Iterable[Prediction]) -> Prediction:
        labels, distances = zip(*((part.labels, part.distances) for part in parts), strict=True)
        return cls(np.concatenate(labels), np.concatenate(distances))


@dataclass(frozen=True, eq=False, kw_only=True)
class KMeansResult:
    centers: Array  # (k, dims), in the type that the rows were computed in
    counts: Array  # (k,) int64: rows in each cluster in the last iteration
    objective: float  # of the returned centroids
    iterations: int
    stop_reason: str  # "iters", "tol" or "accuracy"
    seed: int | None = None
    device: str = "cpu"
    metric: str = "euclidean"
    module: str = "ml_kmeans"
    stats: Stats = Stats()
    labels: Array | None = None
    distances: Array | None = None
    warnings: tuple[str, ...] = ()
    dataset_id: str = ""  # of the rows that were fitted, if their labels were asked for and left out

    @property
    def centroids(self) -> Array:
        """The centres as k * dims values, row after row."""
        return self.centers.reshape(-1)

    @property
    def model(self) -> Model:
        return Model(self.centers, self.metric, self.module)


def issue_warnings(result: KMeansResult) -> None:
    """Raise a result's warnings at the line that called our caller."""
    for text in result.warnings:
        warnings.warn(text, ClioWarning, stacklevel=3)
