"""The tables that describe a clustering."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clio_client.contract.blocks import Array
from clio_client.contract.options import Option
from clio_client.contract.results import KMeansResult, Model, Prediction
from clio_client.errors import DataError, ParamsError
from clio_ml.tables.output import Outputs, as_text, quoted
from clio_ml.tables.pairs import Pairs
from clio_ml.tables.streams import Rebatcher

Out = str | os.PathLike[str] | Mapping[str, Any] | None

INDEX = "cluster_index"
_FORMAT = Option(str, "", choices=("csv", "parquet"))


@dataclass(frozen=True, eq=False)
class TableResult:
    """The tables are pandas frames if the input was one, and Arrow tables otherwise."""

    assignments: Any  # None if it went to a file, since it may be larger than memory
    counts: Any
    centers: Any  # in the input's own units
    model: Model
    summary: dict[str, Any]
    result: KMeansResult | None = None  # of the fit; its centres are standardized if the rows were

    def framed(self, index: Any) -> TableResult:
        """As data frames, if the rows have an index."""
        if index is None:
            return self
        tables = self.assignments, self.counts, self.centers
        assignments, counts, centers = (None if table is None else table.to_pandas() for table in tables)
        if assignments is not None:
            assignments.index = index
        return TableResult(assignments, counts, centers, self.model, self.summary, self.result)


def table_paths(out: Out, format: str, *names: str) -> dict[str, Any]:
    """`out` is a folder, or maps the tables that are wanted to their files."""
    suffix = _FORMAT.accept("format", format)
    if out is None:
        return {}
    if not isinstance(out, Mapping):
        return {name: Path(out, f"{name}.{suffix}") for name in names}
    if unknown := out.keys() - set(names):
        raise ParamsError(f"there is no table {min(unknown)!r}; the tables are {', '.join(names)}")
    return dict(out)


class Assignments:
    """Each prediction beside its rows' appended columns. Counts the clusters as they go by."""

    def __init__(self, k: int, appended: Iterable[pa.RecordBatch] | None) -> None:
        self.counts = np.zeros(k, np.int64)
        self._appended = None if appended is None else Rebatcher(appended)
        self._schema: pa.Schema | None = None

    def deliver(self, predictions: Iterable[Prediction], outputs: Outputs, hold: bool) -> pa.Table | None:
        """Write this table and the counts where they are wanted. With `hold`, return this table too."""
        tables: Iterable[pa.Table] = self._tables(predictions)
        whole = pa.concat_tables(tables) if hold else None
        if "assignments" in outputs.paths:
            outputs.write("assignments", tables if whole is None else [whole])
        for _ in tables:
            pass
        if "counts" in outputs.paths:
            outputs.write("counts", [self.count_table()])
        return whole

    def count_table(self) -> pa.Table:
        return pa.table({INDEX: np.arange(len(self.counts), dtype=np.int32), "cluster_count": self.counts})

    def _tables(self, predictions: Iterable[Prediction]) -> Iterator[pa.Table]:
        for found in predictions:
            self.counts += np.bincount(found.labels, minlength=len(self.counts))
            columns = {}
            if self._appended:
                batches = self._appended.take(len(found.labels))
                self._schema = self._schema or batches[0].schema
                rows = pa.Table.from_batches(map(self._conformed, batches))
                columns = dict(zip(_apart(rows.column_names, INDEX, "distance"), rows.columns, strict=True))
            yield pa.table(columns | {INDEX: found.labels, "distance": found.distances})

    def _conformed(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        try:
            return batch if batch.schema == self._schema else batch.cast(self._schema)
        except pa.ArrowException as error:
            raise DataError(f"an appended column has different types in different files: {error}") from None


def center_table(centers: Array, names: list[str], pairs: Pairs | None) -> pa.Table:
    columns = pairs.write(centers, len(names)) if pairs else list(np.ascontiguousarray(centers.T))
    return pa.table([np.arange(len(centers), dtype=np.int32), *columns], [INDEX, *_apart(names, INDEX)])


def members(labels: Array, k: int) -> list[Array]:
    """The positions of each cluster's rows, in input order."""
    return np.split(np.argsort(labels, kind="stable"), np.bincount(labels, minlength=k).cumsum()[:-1])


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


def _apart(names: Sequence[str], *ours: str) -> list[str]:
    """The input's names, with a prefix on any that one of our own columns has."""

    def apart(name: str) -> str:
        while name in ours or name in names:
            name = f"input_{name}"
        return name

    return [apart(name) if name in ours else name for name in names]
