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
        self._origin = np.full(dims, np.nan)  # a value of each, so that a constant column is exact
        self._is_float32 = np.ones(dims, bool)  # whether a column's first values are fractions of that type
        self.counts, self._means, self._squares = np.zeros((3, dims))

    def watch(self, blocks: Iterable[Block]) -> Iterator[Block]:
        rebatcher, dims = Rebatcher(blocks), len(self.counts)
        while run := rebatcher.take(max(1, RUN_VALUES // dims)):
            columns = np.empty((dims, sum(map(len, run))))  # NumPy is quickest along the last axis
            with np.errstate(over="ignore", invalid="ignore"):
                self._add(np.concatenate([block.array.T for block in run], axis=1, out=columns))
            yield from run

    def _add(self, columns: Array) -> None:
        if np.isnan(self._origin).any():
            self._origin = np.where(np.isnan(self._origin), np.fmin.reduce(columns, axis=1), self._origin)
        if not self._rows:
            fits = ~(np.abs(columns - columns.astype(np.float32)) > 0).any(axis=1)
            self._is_float32 = fits & (columns % 1 > 0).any(axis=1)
        columns -= self._origin[:, None]
        sums, counts, gaps = columns.sum(axis=1), np.full(len(columns), columns.shape[1]), None
        if np.isnan(sums).any():
            gaps = np.isnan(columns)
            columns[gaps] = 0
            sums, counts = columns.sum(axis=1), counts - gaps.sum(axis=1)
        means = sums / np.maximum(counts, 1)
        columns -= means[:, None]
        if gaps is not None:
            columns[gaps] = 0
        shift, share = means - self._means, counts / np.maximum(self.counts + counts, 1)
        self._squares += np.square(columns, out=columns).sum(axis=1) + shift**2 * self.counts * share
        self._means += shift * share
        self.counts += counts
        self._rows += columns.shape[1]

    @property
    def means(self) -> Array:
        return np.asarray(self._origin + self._means)

    @property
    def spreads(self) -> Array:
        """Standard deviations; 0 for a column that is constant but for rounding."""
        spreads, size = np.sqrt(self._squares / self._rows), np.abs(self.means)
        single, double = (count * np.finfo(name).eps for name, count in ROUNDING_ERRORS.items())
        rounding = np.where(self._is_float32, single, double) * size
        return np.where(spreads <= rounding, 0.0, spreads)
