"""From a batch of cells to a block of numbers, with the place of any cell that will not do."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clio_client.contract.blocks import Array, Block, Csr, compute_dtype
from clio_client.errors import DataError
from clio_ml.tables.numbers import PLAIN, NotANumberError, is_missing, mostly_numeric, to_numbers
from clio_ml.tables.pairs import Pairs
from clio_ml.tables.readers.sources import reading_errors
from clio_ml.tables.readers.table import Batch, Part, Table


@dataclass(frozen=True)
class Piece:
    block: Block
    appended: pa.RecordBatch | None
    dropped: list[int]  # the places of the rows that were left out
    gaps: int  # missing values that are still in the block, as NaN


def dtype_of(table: Table, name: str) -> np.dtype[Any]:
    """Narrow numbers are clustered as float32, as they are in an array."""
    kind = table.columns[name].type
    if pa.types.is_floating(kind) or pa.types.is_integer(kind):
        return compute_dtype(np.dtype(f"{'f' if pa.types.is_floating(kind) else 'i'}{kind.byte_width}"))
    if pa.types.is_string(kind) or pa.types.is_decimal(kind) or pa.types.is_boolean(kind):
        return np.dtype(np.float64)
    raise DataError(f"{table.name}, column {name!r} holds {kind}, not numbers")


@dataclass(frozen=True)
class Converter:
    """Turns the batches of one table into pieces. Names are as that table spells them."""

    table: Table
    features: list[str]
    weight: str | None
    appended: dict[str, str]  # by the name in the output
    watched: list[str]
    styles: dict[str, str]
    pairs: Pairs | None
    missing: str
    dtype: np.dtype[Any]

    @property
    def others(self) -> list[str]:
        return list(dict.fromkeys([*self.appended.values(), *self.watched, *filter(None, [self.weight])]))

    def convert(self, part: Part) -> Piece:
        with reading_errors(self.table.name):
            batch = part()
            for name, value in self.table.partition.items():
                batch.cells[name] = pa.repeat(value, len(batch.places))
            self._watch(batch)
            values = self._values(batch)
        weights = self._numbers(batch, self.weight) if self.weight else None
        columns = {name: batch.cells[found] for name, found in self.appended.items()}
        appended = pa.record_batch(columns) if columns else None
        gaps = np.zeros((len(values), 0), bool) if isinstance(values, Csr) else self._gaps(batch, values)
        drop = gaps.any(axis=1) if self.missing == "drop" else np.zeros(len(values), bool)
        if weights is not None:
            drop |= self._weight_gaps(batch, weights)
        if not drop.any():
            return Piece(Block(values, weights), appended, [], int(np.count_nonzero(gaps)))
        kept = np.asarray(~drop)
        block = Block(selected(values, kept), None if weights is None else weights[kept])
        dropped = [batch.places[row] for row in np.flatnonzero(drop).tolist()]
        return Piece(block, None if appended is None else appended.filter(kept), dropped, 0)

    def _where(self, batch: Batch, row: int, column: str) -> str:
        return self.table.where(batch.places[row], column)

    def _values(self, batch: Batch) -> Array | Csr:
        if isinstance(batch.features, Csr):
            return batch.features
        if self.pairs:
            columns = {name: batch.cells[name] for name in self.features}
            return self.pairs.parse(columns, partial(self._where, batch))
        if batch.features is not None:
            return np.ascontiguousarray(batch.features, self.dtype)
        return np.stack([self._numbers(batch, name) for name in self.features], axis=1, dtype=self.dtype)

    def _numbers(self, batch: Batch, name: str) -> Array:
        try:
            return to_numbers(batch.cells[name], self.styles.get(name, PLAIN))
        except NotANumberError as error:
            cell = batch.cells[name][error.row].as_py()
            hint = "correct it, or leave the column out with --columns"
            if re.fullmatch(r"[-+\d\s]*[.,][\d\s.,]+", cell):
                hint = "correct it, or give the decimal mark with --decimal"
            elif (
                self.table.unit == "line"
                and batch.places[error.row] < 10
                and not error.row
                and cell.isalpha()
            ):
                hint += "; if the header is on this line, see --skip-rows"
            raise DataError(
                f"{self._where(batch, error.row, name)}: {cell!r:.60} is not a number; {hint}"
            ) from None

    def _gaps(self, batch: Batch, values: Array) -> Array:
        """Where values are missing, if that is allowed."""
        finite = np.isfinite(values)
        if finite.all():
            return finite[:, :0]
        refused = ~finite if self.missing == "error" else np.isinf(values)
        if refused.any():
            row, column = divmod(int(refused.argmax()), values.shape[1])
            why = "is missing; give --missing drop or --missing mean, or leave the column out with --columns"
            why = why if np.isnan(values[row, column]) else "is infinite"
            raise DataError(f"{self._where(batch, row, self.features[column])}: the value {why}")
        return ~finite

    def _weight_gaps(self, batch: Batch, weights: Array) -> Array:
        gaps = np.isnan(weights)
        refused = (weights < 0) | np.isinf(weights) | (gaps & (self.missing != "drop"))
        if refused.any():
            row = int(refused.argmax())
            why = "is missing; give --missing drop" if gaps[row] else "must be finite and not negative"
            raise DataError(f"{self._where(batch, row, str(self.weight))}: the weight {why}")
        return gaps

    def _watch(self, batch: Batch) -> None:
        for name in self.watched:
            distinct = pc.unique(batch.cells[name]).drop_null()[:100].to_pylist()
            cells = [str(cell) for cell in distinct if not is_missing(str(cell))]
            if mostly_numeric(cells):
                row = pc.index(batch.cells[name].cast(pa.string()), cells[0]).as_py()
                raise DataError(
                    f"{self._where(batch, row, name)} has numbers, but its first rows are all missing; "
                    "say whether to use it with --columns, and see --missing"
                )


def selected(values: Array | Csr, rows: Array) -> Array | Csr:
    """A copy of the rows that a mask picks."""
    if not isinstance(values, Csr):
        return np.asarray(values[rows])
    lengths = np.diff(values.indptr)
    entries = np.repeat(rows, lengths)
    indptr = np.concatenate([[0], lengths[rows].cumsum()])
    return Csr(values.data[entries], values.indices[entries], indptr, values.dims)
