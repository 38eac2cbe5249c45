"""A row out for each row in, and the tables that can be made from those as they go by."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from clio_client.contract.results import Prediction
from clio_client.errors import DataError
from clio_ml.tables.rows.input import Origin
from clio_ml.tables.streams import Rebatcher, exhaust
from clio_ml.tables.writers.output import Outputs
from clio_ml.tables.writers.results import INDEX, apart

FAR = 4  # times the root mean square of the fit's distances, which at most 1/16 of its rows can pass
MOST_FAR = 0.25  # the share of far rows above which a prediction warns


class Assignments:
    """Each prediction beside its row's appended columns."""

    def __init__(self, k: int, source: bool, nearest: int | None, usual_distance: float = 0.0) -> None:
        self.counts = np.zeros(k, np.int64)
        self._source, self._nearest = source, _Nearest(k, nearest) if nearest else None
        self._far_distance, self._far_rows, self._squares = FAR * usual_distance or np.inf, 0, 0.0
        self._schema: pa.Schema | None = None

    def deliver(
        self, predictions: Iterable[Prediction], origins: Iterable[Origin], outputs: Outputs, hold: bool
    ) -> dict[str, pa.Table]:
        """Write the tables that are wanted. Returns them, but the assignments only with `hold`."""
        parts: Iterable[pa.Table] = self._parts(predictions, origins)
        tables = {"assignments": pa.concat_tables(parts)} if hold else {}
        outputs.write("assignments", tables.values() or parts)
        exhaust(parts)
        tables["counts"] = pa.table(
            {INDEX: np.arange(len(self.counts), dtype=np.int32), "cluster_count": self.counts}
        )
        outputs.write("counts", [tables["counts"]])
        if self._nearest:
            tables["nearest"] = self._nearest.table()
            outputs.write("nearest", [tables["nearest"]])
        return tables

    @property
    def usual_distance(self) -> float:
        """Rounded, so that it does not depend on the order of the sum."""
        return float(f"{np.sqrt(self._squares / self.counts.sum()):.3g}") if self._squares < np.inf else 0.0

    def warnings(self) -> list[str]:
        if self._far_rows <= MOST_FAR * self.counts.sum():
            return []
        return [
            f"{self._far_rows:,} of {self.counts.sum():,} rows lie far from every centre, at over {FAR} "
            "times the usual distance in the fit; check that the columns are in the same units"
        ]

    def _parts(self, predictions: Iterable[Prediction], origins: Iterable[Origin]) -> Iterator[pa.Table]:
        found = Rebatcher(map(self._counted, predictions))
        schema = found.peek().schema
        for origin in origins:
            rows = pa.Table.from_batches(found.take(int(np.count_nonzero(origin.kept))), schema)
            if not origin.kept.all():
                rows = rows.take(pa.array(origin.kept.cumsum() - 1, mask=~origin.kept))
            if self._nearest:
                self._nearest.add(self._beside(origin, rows.select([INDEX, "distance"]), True, "rank"))
            table = self._beside(origin, rows, self._source)
            self._schema = self._schema or table.schema
            yield _conformed(table, self._schema)
            found.peek()  # in a prediction, a row's origin is not known until the row has been sent

    def _counted(self, found: Prediction) -> pa.RecordBatch:
        self.counts += np.bincount(found.labels, minlength=len(self.counts))
        self._far_rows += int(np.count_nonzero(found.distances > self._far_distance))
        with np.errstate(over="ignore"):
            self._squares += np.square(found.distances).sum()
        columns: dict[str, Any] = {INDEX: found.labels, "distance": found.distances}
        if found.log_densities is not None:
            columns["log_density"] = found.log_densities
        if found.memberships is not None:
            shares = np.ascontiguousarray(found.memberships.T)
            columns |= {f"membership_{label}": column for label, column in enumerate(shares)}
        return pa.record_batch(columns)

    @staticmethod
    def _beside(origin: Origin, rows: pa.Table, source: bool, *reserved: str) -> pa.Table:
        ours = dict(zip(rows.column_names, rows.columns, strict=True))
        if source:
            positions = np.arange(origin.first_row, origin.first_row + len(rows))
            ours = {"file": pa.repeat(origin.file, len(rows)), "row": positions} | ours
        names = apart(list(origin.appended), *ours, *reserved)
        return pa.table(dict(zip(names, origin.appended.values(), strict=True)) | ours)


class _Nearest:
    """The rows of each cluster that are closest to its centre; the earlier, if two are as close."""

    def __init__(self, k: int, count: int) -> None:
        self._count, self._limits = count, np.full(k, np.inf)
        self._rows: pa.Table | None = None
        self._ranks = np.empty(0, np.int64)

    def add(self, rows: pa.Table) -> None:
        rows = rows.filter(rows[INDEX].is_valid()) if rows[INDEX].null_count else rows
        rows = rows.filter(rows["distance"].to_numpy() < self._limits[rows[INDEX].to_numpy()])
        if self._rows is not None:
            rows = pa.concat_tables([self._rows, _conformed(rows, self._rows.schema)])
        labels, distances = rows[INDEX].to_numpy(), rows["distance"].to_numpy()
        order = np.lexsort((distances, labels))
        ranks = np.arange(len(order)) - np.searchsorted(labels[order], labels[order]) + 1
        last = order[ranks == self._count]
        self._limits[labels[last]] = distances[last]
        self._rows, self._ranks = rows.take(order[ranks <= self._count]), ranks[ranks <= self._count]

    def table(self) -> pa.Table:
        assert self._rows is not None
        rows = self._rows.drop_columns(INDEX).add_column(0, "rank", [self._ranks])
        return rows.add_column(0, INDEX, self._rows[INDEX])


def _conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    try:
        return table if table.schema == schema else table.cast(schema)
    except pa.ArrowException as error:
        raise DataError(f"an appended column has different types in different files: {error}") from None
