"""Each column's mean and spread, found as the rows go by."""

from collections.abc import Iterable, Iterator

import numpy as np

from clio_client.contract.blocks import Array, Block
from clio_ml.tables.streams import equal_runs

# A column is constant if its spread is within this many rounding errors of its mean, as 0.3 and 0.1 + 0.2
# are. Float64 has room for those of a long sum, or of a number that was printed with 15 digits.
ROUNDING_ERRORS = frozendict(float32=2, float64=64)


class Moments:
    """Rows are summed in equal runs, so that formats agree to the bit. A missing value counts as the mean."""

    def __init__(self, dims: int) -> None:
        self._rows = 0
        self._origin = np.full(dims, np.nan)  # a value of each, so that a constant column is exact
        self._is_float32 = np.ones(dims, bool)  # whether float32 holds each column's values exactly
        self.counts, self._means, self._squares = np.zeros((3, dims))

    def watch(self, blocks: Iterable[Block]) -> Iterator[Block]:
        for run in equal_runs(blocks, len(self.counts)):
            with np.errstate(over="ignore", invalid="ignore"):
                self._add(by_column(run))
            yield from run

    def _add(self, columns: Array) -> None:
        if np.isnan(self._origin).any():
            self._origin = np.where(np.isnan(self._origin), np.fmin.reduce(columns, axis=1), self._origin)
        if not self._rows:
            self._is_float32 = ~(np.abs(columns - columns.astype(np.float32)) > 0).any(axis=1)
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
        # Whole numbers, such as dates, may differ by little and be exact.
        rounding = np.where(self._is_float32 & (size < 2**16), single, double) * size
        return np.where(spreads <= rounding, 0.0, spreads)


def by_column(run: list[Block]) -> Array:
    """A float64 copy of the blocks' values, as (dims, rows): NumPy is quickest along the last axis."""
    columns = np.empty((run[0].values.shape[1], sum(map(len, run))))
    return np.concatenate([block.array.T for block in run], axis=1, out=columns)
