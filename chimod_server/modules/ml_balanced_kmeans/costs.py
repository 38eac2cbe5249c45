"""A row's cost in a cluster: its distance, times its weight, in a unit that suits float32."""

from dataclasses import dataclass

import numpy as np

from chimod_server.devices.cpu.jit import frozen, kernel
from chimod_server.modules.ml_kmeans import Metric, measuring_type, squares_to_both
from chimod_server.numerics.csr_view import row_size, weights_of
from chimod_server.numerics.superaccumulator import cost_of
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

CELLS = 1 << 16  # distances that are worked out at once, to stay in cache
LARGEST_COST = 1e30
CHOICE_SECONDS, DENSE_VALUE_SECONDS, SPARSE_VALUE_SECONDS = 5e-9, 5e-11, 2e-9


class Costs:
    """Threads may share one."""

    def __init__(self, metric: Metric, centroids: Array, unit: float, info: RowsInfo) -> None:
        self._centroids, self._unit = frozen(centroids.astype(measuring_type(info), copy=False)), unit
        self._exact = None if metric.is_plain(info) else metric.exact_distances(centroids, info)
        value_seconds = SPARSE_VALUE_SECONDS if self._exact else DENSE_VALUE_SECONDS
        self.seconds = CHOICE_SECONDS + row_size(info) * value_seconds  # for one choice

    def write(self, block: Block, choices: Array, out: Array) -> None:
        """`choices` and `out` are (rows, width)."""
        step = 1 + CELLS // choices.shape[1]
        for start in range(0, len(block), step):
            rows, some = block[start : start + step], choices[start : start + step]
            distances = np.empty(some.shape)
            if self._exact is None:
                _measure(frozen(rows.array), self._centroids, frozen(some), distances)
            else:
                for at in range(some.shape[1]):
                    distances[:, at] = self._exact.own(rows, some[:, at].copy())
            _write_costs(distances, weights_of(rows), self._unit, out[start:])


@kernel
def _measure(rows: Array, centroids: Array, choices: Array, out: Array) -> None:
    last = choices.shape[1] - 1
    for row in range(len(rows)):
        for at in range(0, last + 1, 2):
            after = min(at + 1, last)
            left, right = centroids[choices[row, at]], centroids[choices[row, after]]
            out[row, at], out[row, after] = squares_to_both(rows[row], left, right)


@kernel
def _write_costs(distances: Array, weights: Array, unit: float, costs: Array) -> None:
    for row in range(len(distances)):
        factor = (weights[row] if len(weights) else 1.0) / unit
        for at in range(distances.shape[1]):
            costs[row, at] = min(distances[row, at] * factor, LARGEST_COST)


def _of_block(shard: Shard, block: Block, start: int) -> slice:
    """The block's place among all the job's rows."""
    return slice(shard.first_row + start, shard.first_row + start + len(block))


@dataclass(frozen=True, slots=True)
class CostChoices:
    """(rows, width) float32: the cost of each row's choices."""

    metric: Metric
    centroids: Array
    unit: float
    choices: Array

    def run(self, shard: Shard) -> Steps[Array]:
        costs, width = Costs(self.metric, self.centroids, self.unit, shard.whole), self.choices.shape[1]
        out = np.empty((shard.info.rows, width), np.float32)

        def visit(block: Block, start: int, _: int) -> None:
            costs.write(block, self.choices[_of_block(shard, block, start)], out[start:])

        yield from shard.scan(visit, width * costs.seconds)
        return out

    def merge(self, first: Array, second: Array) -> Array:
        return np.concatenate([first, second])


@dataclass(frozen=True, slots=True)
class EvaluateLabels:
    """The exact objective of these labels, in `accumulated_units`, and with `keep` each row's distance."""

    metric: Metric
    centroids: Array
    labels: Array
    keep: bool

    def run(self, shard: Shard) -> Steps[tuple[int, Array]]:
        exact, units = self.metric.exact_distances(self.centroids, shard.whole), []
        kept = np.empty(shard.info.rows if self.keep else 0)

        def visit(block: Block, start: int, _: int) -> None:
            distances = exact.own(block, self.labels[_of_block(shard, block, start)].copy())
            units.append(cost_of(block, distances))
            if self.keep:
                kept[start : start + len(block)] = distances

        yield from shard.scan(visit, exact.row_seconds)
        return sum(units), kept

    def merge(self, first: tuple[int, Array], second: tuple[int, Array]) -> tuple[int, Array]:
        return first[0] + second[0], np.concatenate([first[1], second[1]])
