"""What a fit or a prediction gives back."""

import os
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from clio_client.contract.blocks import Array, Names, compute_dtype, is_real, on_host
from clio_client.contract.checks import check_finite
from clio_client.contract.inputs import is_rows, whole_block
from clio_client.contract.model_file import TABLE_NOTE, fields_in_table_note, read_model, write_model
from clio_client.errors import DataError, warn

MAIN_STAGE = "iteration"  # the stage of every module's main loop

# Off for a caller that words warnings itself. Warning filters would change for every thread.
issuing_warnings = ContextVar("issuing_warnings", default=True)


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


class _Deriving:
    """Keeps a model made from this record in a slot, out of `vars`, which is what gets stored and pickled."""

    __slots__ = ("_derived",)
    _derived: Model

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Fitted(_Deriving):
    """What a result hands on to its model, beside the centres."""

    columns: Names | None = None  # the names of the centres' columns
    column_means: Array | None = None  # (dims,) float64; without scales they change nothing
    column_scales: Array | None = None  # (dims,) float64; the centres are among (rows - means) / scales
    preprocessing: dict[str, str] = field(default_factory=dict)  # steps that only a table reader can apply
    arrays: dict[str, Array] = field(default_factory=dict)  # the module's own, such as covariances

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from release 0.1.0 has none of these fields."""
        vars(self).update(vars(_Fitted()) | state)

    def input_fields(self) -> dict[str, Any]:
        """How the caller's rows become those of the centres, as keywords for `replace`."""
        names = ("columns", "column_means", "column_scales", "preprocessing")
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True, eq=False, repr=False)
class Model(_Fitted):
    """All that `predict` needs. Its arrays are read-only copies; change one with `dataclasses.replace`."""

    centers: Array  # (k, dims)
    metric: str = "euclidean"
    module: str = "ml_kmeans"
    notes: dict[str, str] = field(default_factory=dict)  # the caller's own

    def __post_init__(self) -> None:
        if not isinstance(self.centers, np.ndarray | list | tuple) and is_rows(self.centers):
            rows = whole_block(self.centers)
            vars(self).update(
                centers=rows.array, columns=rows.columns if self.columns is None else self.columns
            )
        centers = _real_array("centers", self.centers)
        if centers.ndim != 2 or not centers.size:
            raise DataError(f"a model needs k x dims numbers, not {centers.dtype} of shape {centers.shape}")
        texts = (self.notes, self.preprocessing, {self.metric: self.module})
        if not all(isinstance(each, dict) and _is_text([*each, *each.values()]) for each in texts):
            raise DataError(
                "a model's metric and module must be text, its notes and preprocessing dicts of text"
            )
        if not isinstance(self.arrays, dict) or not _is_text(self.arrays):
            raise DataError("a model's arrays must be a dict of arrays by name")
        vars(self).update(
            centers=_snapshot(centers, compute_dtype(centers.dtype)),
            arrays={name: _snapshot(_real_array(name, array)) for name, array in self.arrays.items()},
            **self._checked_columns(centers.shape[1]),
        )
        check_finite("the model", self.centers)

    def _checked_columns(self, dims: int) -> dict[str, Any]:
        checked: dict[str, Any] = {}
        if self.columns is not None:
            checked["columns"] = names = tuple(self.columns) if isinstance(self.columns, Iterable) else ()
            if isinstance(self.columns, str) or len(names) != dims or not _is_text(names):
                raise DataError(f"a model's columns must be {dims} names, not {self.columns!r:.80}")
        for name in ("column_means", "column_scales"):
            if (given := getattr(self, name)) is not None:
                checked[name] = array = _snapshot(_real_array(name, given), np.float64)
                if array.shape != (dims,) or not np.isfinite(array).all():
                    raise DataError(f"a model's {name} must be {dims} finite numbers")
        scales = checked.get("column_scales")
        if scales is not None and (self.column_means is None or scales.min() <= 0):
            raise DataError("a model's column_scales must be positive, and need column_means")
        return checked

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickled arrays can be written to, and an older release's fields need migrating."""
        vars(self).update(vars(type(self).stored(**state)))

    def __repr__(self) -> str:
        k, dims = self.centers.shape
        more = [name for name, value in self.input_fields().items() if value is not None and len(value)]
        return f"<Model of {', '.join([self.module, f'{k} x {dims}', self.metric, *more, *self.arrays])}>"

    def has_centers(self, centers: Array) -> bool:
        return centers.dtype == self.centers.dtype and np.array_equal(centers, self.centers)

    def bare(self) -> Model:
        """The model for rows that have its columns, preprocessing and scaling already."""
        if self.columns is None and self.column_means is None and not self.preprocessing:
            return self
        if not hasattr(self, "_derived"):
            notes = {name: note for name, note in self.notes.items() if name != TABLE_NOTE}
            object.__setattr__(self, "_derived", replace(self, notes=notes, **_Fitted().input_fields()))
        return self._derived

    def save(self, path: str | os.PathLike[str]) -> None:
        write_model(path, vars(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Model:
        return cls.stored(**read_model(path))

    @classmethod
    def stored(cls, **record: Any) -> Model:
        """From the fields that any release has stored."""
        if record.get("columns") is None:
            record |= fields_in_table_note(record["notes"])
        return cls(**record)


def _is_text(values: Iterable[Any]) -> bool:
    return all(isinstance(value, str) for value in values)


def _real_array(name: str, value: Any) -> Array:
    try:
        array = np.asarray(on_host(value))
    except ValueError:
        raise DataError(f"a model's {name} has rows of different lengths") from None
    if not is_real(array.dtype):
        raise DataError(f"a model's {name} must hold numbers, not {array.dtype}")
    return array.astype(np.float32) if array.dtype.kind not in "fiub" else array  # no file holds bfloat16


def _snapshot(array: Array, dtype: Any = None) -> Array:
    """An array that nobody can change, so that whatever is prepared from it stays valid."""
    is_snapshot = array.flags.owndata and not array.flags.writeable
    array = np.array(array, dtype, order="C", copy=None if is_snapshot else True)
    array.flags.writeable = False
    return array


@dataclass(frozen=True, eq=False, init=False)
class Prediction:
    labels: Array  # (rows,) int32; with `top`, (rows, top) and the nearest first
    distances: Array  # float64, in the same shape; a Euclidean one is not squared
    memberships: Array | None = None  # (rows, k), from a model whose clusters are soft
    log_densities: Array | None = None  # (rows,) float64, from a Gaussian mixture

    def __init__(
        self,
        labels: Array,
        distances: Array,
        memberships: Array | None = None,
        log_densities: Array | None = None,
    ) -> None:
        """A frozen dataclass's own would take a fifth of the time of a small prediction."""
        own = self.__dict__
        own["labels"], own["distances"] = labels, distances
        if memberships is not None or log_densities is not None:
            own["memberships"], own["log_densities"] = memberships, log_densities

    @classmethod
    def joined(cls, parts: Iterable[Prediction]) -> Prediction:
        parts = list(parts)
        if len(parts) == 1:
            return parts[0]
        pieces = ([getattr(part, each.name) for part in parts] for each in fields(cls))
        whole: list[Any] = [None if arrays[0] is None else np.concatenate(arrays) for arrays in pieces]
        return cls(*whole)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class KMeansResult(_Fitted):
    centers: Array  # (k, dims), in the type that the rows were computed in
    counts: Array  # (k,) int64: rows in each cluster; of the last iteration if `iters` ran out
    objective: float  # of the returned centroids
    iterations: int
    stop_reason: str  # "converged", "iters", "tol" or "accuracy"
    seed: int | None = None
    device: str = "cpu"
    metric: str = "euclidean"
    module: str = "ml_kmeans"
    stats: Stats = Stats()
    labels: Array | None = None
    distances: Array | None = None
    warnings: tuple[str, ...] = ()
    dataset_id: str = ""  # of the rows that were fitted, if their labels were asked for and left out

    def __init_subclass__(cls) -> None:
        if "__repr__" not in vars(cls):  # or `dataclass` would write one that prints every array
            cls.__repr__ = KMeansResult.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        k, dims = self.centers.shape
        return (
            f"<{type(self).__name__}: {k} x {dims}, {self.metric}, objective={self.objective:.6g}, "
            f"iterations={self.iterations}, stop_reason={self.stop_reason!r}>"
        )

    @property
    def centroids(self) -> Array:
        """The centres as k * dims values, row after row."""
        return self.centers.reshape(-1)

    @property
    def model(self) -> Model:
        """The same object each time, so that it is prepared once, unless the arrays here have changed."""
        centers, arrays = self._model_centers(), {"counts": self.counts} | self.arrays
        kept = getattr(self, "_derived", None)
        if kept is None or not _has(kept, centers, arrays):
            kept = Model(centers, self.metric, self.module, arrays=arrays, **self.input_fields())
            object.__setattr__(self, "_derived", kept)
        return kept

    def _model_centers(self) -> Array:
        return self.centers


def _has(model: Model, centers: Array, arrays: dict[str, Array]) -> bool:
    same_names = model.arrays.keys() == arrays.keys()
    return (
        same_names
        and model.has_centers(centers)
        and all(np.array_equal(model.arrays[name], arrays[name]) for name in arrays)
    )


def issue_warnings(result: KMeansResult) -> None:
    for text in result.warnings if issuing_warnings.get() else ():
        warn(text)
