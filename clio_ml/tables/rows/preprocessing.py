"""How a table's columns became the rows of a fit. A saved model carries this, to do the same again."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from clio_client.contract.blocks import Array, Block, compute_dtype
from clio_client.contract.columns import are_numbered
from clio_client.contract.model_file import TABLE_NOTE
from clio_client.contract.results import Model
from clio_client.errors import DataError
from clio_ml.tables.readers.table import BATCH_BYTES
from clio_ml.tables.rows.features import Feature, spans
from clio_ml.tables.streams import RUN_VALUES, Rebatcher

VERSION = 2  # of the note

# A column is constant if its spread is within this many rounding errors of its mean, as 0.3 and 0.1 + 0.2
# are. Float64 has room for those of a long sum, or of a number that was printed with 15 digits.
ROUNDING_ERRORS = frozendict(float32=2, float64=64)


def _signed_log(values: Array) -> Array:
    """log(1 + x), and its mirror image for negative x, so that every amount has one."""
    return np.asarray(np.copysign(np.log1p(np.abs(values)), values))


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """Rows are encoded (logarithms, one-hot columns), then filled in with the means, then scaled."""

    features: list[Feature]
    means: Array | None = None  # (dims,) of the encoded values that are present
    scales: Array | None = None  # (dims,) if the columns are standardized
    named: bool = True  # whether the table named its columns
    id_column: str | None = None
    usual_distance: float = 0.0  # the root mean square of the fit's distances; 0 if it is not known

    @property
    def sparse(self) -> bool:
        return any(feature.kind == "pairs" for feature in self.features)

    @cached_property
    def dims(self) -> int:
        return sum(feature.dims for feature in self.features)

    @cached_property
    def encodes(self) -> bool:
        return any(feature.kind in ("log", "category") for feature in self.features)

    def names(self) -> list[str]:
        """Of the encoded columns."""
        names = []
        for feature in self.features:
            if feature.kind == "vector":
                names += [f"{feature.name}[{at}]" for at in range(feature.width)]
            elif feature.kind == "category":
                names += [f"{feature.name}={category}" for category in feature.categories]
            else:
                names.append(feature.name)
        return names

    def encoded(self, blocks: Iterable[Block]) -> Iterator[Block]:
        if not self.encodes:
            yield from blocks
            return
        step = max(1, BATCH_BYTES // (8 * self.dims))  # one-hot columns can be many
        for block in blocks:
            for start in range(0, len(block), step):
                rows = block[start : start + step]
                yield Block(self.encode(rows.array), rows.weights)

    def encode(self, values: Array) -> Array:
        if not self.encodes:
            return values
        encoded = np.empty((len(values), self.dims), compute_dtype(values.dtype))
        for feature, read, clustered in spans(self.features):
            columns = values[:, read]
            if feature.kind == "category":
                columns = np.where(np.isnan(columns), np.nan, columns == np.arange(feature.dims))
            encoded[:, clustered] = _signed_log(columns) if feature.kind == "log" else columns
        return encoded

    def applied(self, blocks: Iterable[Block]) -> Iterator[Block]:
        for block in self.encoded(blocks):
            if self.means is not None:
                values = block.array
                if (gaps := np.isnan(values)).any():
                    values = np.where(gaps, self.means.astype(values.dtype), values)
                if self.scales is not None:
                    values = (values - self.means) / self.scales
                block = Block(values, block.weights)
            yield block

    def unscaled(self, values: Array) -> Array:
        return values if self.scales is None else values * self.scales + self.means

    def decoded(self, values: Array) -> Iterator[tuple[Feature, Array]]:
        """Each feature of these clustered rows, in the input's terms. A category is the commonest."""
        values = self.unscaled(values)
        for feature, _, clustered in spans(self.features):
            columns = values[:, clustered]
            if feature.kind == "category":
                yield feature, np.array(feature.categories, object)[columns.argmax(axis=1)]
            elif feature.kind == "log":
                yield feature, np.copysign(np.expm1(np.abs(columns[:, 0])), columns[:, 0])
            else:
                yield feature, columns if feature.kind == "vector" else columns[:, 0]

    def measured(self, moments: Moments, standardize: bool) -> Preprocessing:
        """With the means and scales of these encoded rows. One-hot and constant columns are not stretched."""
        means, spreads = moments.means, moments.spreads
        if (faulty := (moments.counts == 0) | ~np.isfinite(spreads)).any():
            at = faulty.argmax()
            why = "its values are too large" if moments.counts[at] else "all its values are missing"
            raise DataError(f"column {self.names()[at]!r} has no mean and spread: {why}")
        scales = np.where(spreads > 0, spreads, np.maximum(1, np.abs(means)))
        for feature, _, clustered in spans(self.features):
            if feature.kind == "category":
                scales[clustered] = 1
        return replace(self, means=means, scales=scales if standardize else None)

    def stored_in(self, model: Model) -> Model:
        note = {
            "version": VERSION,
            "columns": [feature.name for feature in self.features],
            "sparse": self.sparse,
            "vectors": {each.name: each.width for each in self.features if each.kind == "vector"},
            "named": self.named,
            "id_column": self.id_column,
            "usual_distance": self.usual_distance,
        }
        steps = {
            "log": [each.name for each in self.features if each.kind == "log"],
            "one-hot": {each.name: each.categories for each in self.features if each.kind == "category"},
        }
        has_names = self.named and not self.sparse and not note["vectors"]
        return replace(
            model,
            notes={**model.notes, TABLE_NOTE: json.dumps(note)},
            columns=tuple(self.names()) if has_names else None,
            column_means=self.means,
            column_scales=self.scales,
            preprocessing={name: json.dumps(step) for name, step in steps.items() if step},
        )

    @classmethod
    def of(cls, model: Model) -> Preprocessing:
        """It has no features if the model's columns have no names."""
        names = model.columns or ()
        plain = cls(
            list(map(Feature, names)), model.column_means, model.column_scales, not are_numbered(names)
        )
        if unknown := model.preprocessing.keys() - {"log", "one-hot"}:
            raise DataError(f"the model has the step {min(unknown)!r}, which this release does not know")
        if TABLE_NOTE not in model.notes:
            return plain
        try:
            note = json.loads(model.notes[TABLE_NOTE])
            if note["version"] <= VERSION:
                steps = {name: json.loads(step) for name, step in model.preprocessing.items()}
                found = replace(
                    plain,
                    features=[_feature(str(name), note, steps) for name in note["columns"]],
                    named=bool(note.get("named", note["columns"][0] != "f0")),
                    id_column=note.get("id_column"),
                    usual_distance=float(note.get("usual_distance", 0)),
                )
                if found.sparse or found.dims == model.centers.shape[1]:
                    return found
                raise ValueError(found.dims)
        except ValueError, TypeError, LookupError, AttributeError:
            raise DataError("the model's record of its columns is damaged") from None
        raise DataError(f"the model's columns are in version {note['version']}; this release reads {VERSION}")


def _feature(name: str, note: dict[str, Any], steps: dict[str, Any]) -> Feature:
    if note["sparse"]:
        return Feature(name, "pairs")
    if name in note.get("vectors", ()):
        return Feature(name, "vector", int(note["vectors"][name]))
    if name in steps.get("one-hot", ()):
        return Feature(name, "category", categories=tuple(map(str, steps["one-hot"][name])))
    return Feature(name, "log" if name in steps.get("log", ()) else "number")


class Moments:
    """Rows are summed in equal runs, so that formats agree to the bit. A missing value counts as the mean."""

    def __init__(self, dims: int) -> None:
        self._rows = 0
        # The sums are about a middling value of each column. Little cancels, and a constant one is exact.
        self._origin = np.full(dims, np.nan)
        self._is_float32 = np.ones(dims, bool)  # whether a column's first values are fractions of that type
        self.counts, self._sums, self._squares = np.zeros((3, dims))

    def watch(self, blocks: Iterable[Block]) -> Iterator[Block]:
        rebatcher = Rebatcher(blocks)
        while run := rebatcher.take(max(1, RUN_VALUES // len(self.counts))):
            with np.errstate(over="ignore", invalid="ignore"):
                self._add(np.concatenate([block.array for block in run], dtype=np.float64))
            yield from run

    def _add(self, rows: Array) -> None:
        if len(unset := np.flatnonzero(np.isnan(self._origin))):
            ordered = np.sort(rows[:, unset], axis=0)  # gaps come last
            self._origin[unset] = ordered[(~np.isnan(ordered)).sum(axis=0) // 2, range(len(unset))]
        if not self._rows:
            fits = ~(np.abs(rows - rows.astype(np.float32)) > 0).any(axis=0)
            self._is_float32 = fits & (rows % 1 > 0).any(axis=0)
        rows -= self._origin
        if np.isnan(sums := column_sums(rows)).any():
            gaps = np.isnan(rows)
            rows[gaps] = 0
            self.counts -= gaps.sum(axis=0)
            sums = column_sums(rows)
        self._sums += sums
        self._squares += column_sums(np.square(rows, out=rows))
        self.counts += len(rows)
        self._rows += len(rows)

    @property
    def means(self) -> Array:
        return np.asarray(self._origin + self._offsets)

    @property
    def _offsets(self) -> Array:
        return np.asarray(self._sums / np.maximum(self.counts, 1))

    @property
    def spreads(self) -> Array:
        """Standard deviations; 0 for a column that is constant but for rounding."""
        with np.errstate(over="ignore", invalid="ignore"):
            spreads = np.sqrt((self._squares - self._sums * self._offsets).clip(0) / self._rows)
        single, double = (count * np.finfo(name).eps for name, count in ROUNDING_ERRORS.items())
        rounding = np.where(self._is_float32, single, double) * np.abs(self.means)
        return np.where(spreads <= rounding, 0.0, spreads)


def column_sums(rows: Array) -> Array:
    return np.asarray(np.einsum("ij->j", rows, dtype=np.float64))  # on narrow rows, far quicker than `sum`
