"""How a table's columns became the rows of a fit. A saved model carries this, to do the same again."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from clio_client.contract.blocks import Array, Block
from clio_client.contract.results import Model
from clio_client.errors import DataError
from clio_ml.tables.streams import Rebatcher

NOTE, VERSION = "table", 1
RUN_VALUES = 1 << 17


@dataclass(frozen=True, eq=False)
class Preprocessing:
    columns: list[str]
    sparse: bool = False
    means: Array | None = None  # of the values that are present
    scales: Array | None = None  # if the columns are standardized

    def scaled(self, values: Array) -> Array:
        return values if self.scales is None else (values - self.means) / self.scales

    def unscaled(self, values: Array) -> Array:
        return values if self.scales is None else values * self.scales + self.means

    def applied(self, blocks: Iterable[Block]) -> Iterator[Block]:
        for block in blocks:
            if self.means is not None:
                values = block.array
                if (gaps := np.isnan(values)).any():
                    values = np.where(gaps, self.means.astype(values.dtype), values)
                block = Block(self.scaled(values), block.weights)
            yield block

    def noted_in(self, model: Model) -> Model:
        means, scales = (None if each is None else each.tolist() for each in (self.means, self.scales))
        note = {"version": VERSION, "columns": self.columns, "sparse": self.sparse}
        return replace(
            model, notes={**model.notes, NOTE: json.dumps(note | {"means": means, "scales": scales})}
        )

    @classmethod
    def of(cls, model: Model) -> Preprocessing | None:
        """None for a model that was not fitted to a table."""
        if NOTE not in model.notes:
            return None
        try:
            note = json.loads(model.notes[NOTE])
            if note["version"] <= VERSION:
                dims = model.centers.shape[1]
                means, scales = (
                    None if note[key] is None else np.array(note[key], float).reshape(dims)
                    for key in ("means", "scales")
                )
                return cls(list(map(str, note["columns"])), bool(note["sparse"]), means, scales)
        except ValueError, TypeError, KeyError:
            raise DataError("the model's record of its columns is damaged") from None
        raise DataError(f"the model's columns are in version {note['version']}; this release reads {VERSION}")


class Moments:
    """Each column's mean and spread. Rows are summed in equal runs, so that formats agree to the bit."""

    def __init__(self, columns: list[str]) -> None:
        self._columns, self._rows = columns, 0
        self._origin = np.full(len(columns), np.nan)  # a value of each, so that a constant column is exact
        self._counts, self._means, self._squares = np.zeros((3, len(columns)))

    def watch(self, blocks: Iterable[Block]) -> Iterator[Block]:
        rebatcher = Rebatcher(blocks)
        while run := rebatcher.take(max(1, RUN_VALUES // len(self._columns))):
            with np.errstate(over="ignore", invalid="ignore"):
                self._add(np.concatenate([block.array for block in run], dtype=np.float64))
            yield from run

    def _add(self, values: Array) -> None:
        gaps = np.isnan(values)
        if np.isnan(self._origin).any():
            self._origin = np.where(np.isnan(self._origin), np.fmin.reduce(values), self._origin)
        values -= self._origin
        values[gaps] = 0
        counts = len(values) - (gaps.sum(axis=0) if gaps.any() else np.zeros(gaps.shape[1]))
        means = values.sum(axis=0) / np.maximum(counts, 1)
        values -= means
        values[gaps] = 0
        shift, share = means - self._means, counts / np.maximum(self._counts + counts, 1)
        self._squares += np.square(values, out=values).sum(axis=0) + shift**2 * self._counts * share
        self._means += shift * share
        self._counts += counts
        self._rows += len(values)

    def preprocessing(self, standardize: bool) -> Preprocessing:
        """A missing value counts as the mean, and a constant column is not scaled."""
        for column, count, squares in zip(self._columns, self._counts, self._squares, strict=True):
            if not count or not np.isfinite(squares):
                why = "its values are too large" if count else "all its values are missing"
                raise DataError(f"column {column!r} has no mean and spread: {why}")
        spreads = np.sqrt(self._squares / self._rows)
        scales = np.where(spreads > 0, spreads, 1.0) if standardize else None
        return Preprocessing(self._columns, False, self._origin + self._means, scales)
