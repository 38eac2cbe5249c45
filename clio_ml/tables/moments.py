"""Each column's mean and spread, found as the rows go by."""

from collections.abc import Iterable, Iterator

import numpy as np

from clio_client.contract.blocks import Array, Block
from clio_ml.tables.streams import RUN_VALUES, Rebatcher

# A column is constant if its spread is within this many rounding errors of its mean, as 0.3 and 0.1 + 0.2
# are. Float64 has room for those of a long sum, or of a number that was printed with 15 digits.
ROUNDING_ERRORS = frozendict(float32=2, float64=64)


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
