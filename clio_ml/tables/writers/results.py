"""The tables that describe a clustering."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clio_client.contract.blocks import Array
from clio_client.contract.options import Option
from clio_client.contract.results import KMeansResult, Model
from clio_client.errors import ParamsError
from clio_ml.tables.options import OUTPUT_FORMATS
from clio_ml.tables.rows.lists import Pairs
from clio_ml.tables.rows.preprocessing import Preprocessing
from clio_ml.tables.writers.formats import as_text, quoted
from clio_ml.tables.writers.output import WORKBOOK, Outputs

type Out = str | os.PathLike[str] | Mapping[str, Any] | None

INDEX = "cluster_index"
_FORMAT = Option(str, "", choices=OUTPUT_FORMATS)
_NEAREST = Option(int, "", low=1)


@dataclass(frozen=True, eq=False)
class TableResult:
    """The tables are pandas frames if the input was one, and Arrow tables otherwise."""

    assignments: Any  # None if it went to a file, since it may be larger than memory
    counts: Any
    centers: Any  # in the input's own terms
    model: Model
    summary: dict[str, Any]
    result: KMeansResult | None = None  # of the fit; its centres are among the preprocessed rows
    profile: Any = None
    nearest: Any = None

    def framed(self, index: Any) -> TableResult:
        """As data frames, if the rows have an index."""
        if index is None:
            return self
        names = "assignments", "counts", "centers", "profile", "nearest"
        frames = {name: table.to_pandas() for name in names if (table := getattr(self, name)) is not None}
        if "assignments" in frames:
            frames["assignments"].index = index
            if self.assignments[INDEX].null_count:
                frames["assignments"][INDEX] = frames["assignments"][INDEX].astype("Int32")
        return replace(self, **frames)


def table_paths(out: Out, format: str, nearest: int | None, *names: str) -> dict[str, Any]:
    """`out` is a folder, or maps the tables that are wanted to their files."""
    suffix = _FORMAT.accept("format", format)
    if nearest is not None:
        _NEAREST.accept("nearest", nearest)
        names += ("nearest",)
    if out is None:
        return {}
    if isinstance(out, Mapping):
        if unknown := out.keys() - set(names):
            raise ParamsError(f"there is no table {min(unknown)!r}; the tables are {', '.join(names)}")
        return dict(out)
    if suffix == "xlsx":
        return {WORKBOOK: Path(out, "clusters.xlsx")}
    return {name: Path(out, f"{name}.{suffix}") for name in names}


def center_table(centers: Array, preprocessing: Preprocessing, pairs: Pairs | None) -> pa.Table:
    names = [feature.name for feature in preprocessing.features]
    if pairs:
        columns: list[Any] = pairs.write(centers, len(names))
    else:
        columns = [
            pa.FixedSizeListArray.from_arrays(values.ravel(), feature.width) if values.ndim > 1 else values
            for feature, values in preprocessing.decoded(centers)
        ]
    return pa.table([np.arange(len(centers), dtype=np.int32), *columns], [INDEX, *apart(names, INDEX)])


def members(labels: Array, k: int) -> list[Array]:
    """The positions of each cluster's rows, in input order. A row that was left out has the label NaN."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.searchsorted(labels[order], np.arange(1, k + 1)))[:k]


def write_communities(outputs: Outputs, ids: pa.Array, labels: Array, k: int) -> None:
    """Parquet has lists. In CSV, a community's ids are one cell, which is itself a line of CSV."""
    groups = members(labels, k)
    offsets = np.cumsum([0, *map(len, groups)], dtype=np.int32)
    ids = ids.take(np.concatenate(groups))
    if outputs.is_parquet("communities"):
        cells = pa.ListArray.from_arrays(offsets, ids)
    else:
        cells = pc.binary_join(pa.ListArray.from_arrays(offsets, quoted(as_text(ids))), ",")
    outputs.write("communities", [pa.table({"community": np.arange(k, dtype=np.int32), "ids": cells})])


def apart(names: Sequence[str], *ours: str) -> list[str]:
    """The input's names, with a prefix on any that one of our own columns has."""

    def renamed(name: str) -> str:
        while name in ours or name in names:
            name = f"input_{name}"
        return name

    return [renamed(name) if name in ours else name for name in names]
