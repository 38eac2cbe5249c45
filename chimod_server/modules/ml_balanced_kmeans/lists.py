"""Each row's list: the few clusters where its cost plus the price is least."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from chimod_server.devices.cpu.jit import frozen, kernel
from chimod_server.modules.ml_balanced_kmeans.bids import Book
from chimod_server.modules.ml_balanced_kmeans.costs import CELLS, LARGEST_COST, Costs
from chimod_server.modules.ml_kmeans import Metric, ranker_for
from chimod_server.numerics.csr_view import row_size, weights_of
from chimod_server.passes.parallel import parallel_ranges
from chimod_server.passes.rows import Rows, once
from chimod_server.passes.sequential import as_array, take
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

# Longer lists are made again less often, but every iteration measures them.
LEAST_WIDTH, MOST_WIDTH, WIDE_CELLS = 8, 16, 1 << 18
CHUNK_VALUES, CHUNK_VALUE_BYTES = 1 << 20, 16  # of rows and their lists, at a time
LEAST_RANKED_ROWS, LEAST_RANKED_K = 1024, 32  # for which a ranker repays its making
CELL_SECONDS = 2e-9


class Pricing(NamedTuple):
    metric: Metric
    centroids: Array
    unit: float


class Lists(NamedTuple):
    choices: Array
    costs: Array
    beyond: Array


def width_for(info: RowsInfo, k: int) -> int:
    return min(k, max(LEAST_WIDTH, min(MOST_WIDTH, WIDE_CELLS // info.rows)))


def chunk_bytes(info: RowsInfo, k: int) -> int:
    return int(min(CHUNK_VALUES + _row_values(info, k), info.rows * _row_values(info, k)) * CHUNK_VALUE_BYTES)


def _row_values(info: RowsInfo, k: int) -> float:
    return row_size(info) * (1 if info.nonzeros is None else 3) + 3 * width_for(info, k)


def relist(rows: Rows, pricing: Pricing, book: Book, positions: range | Array) -> Steps[None]:
    """Write the book's lists for the rows at these ascending positions."""
    step = math.ceil(CHUNK_VALUES / _row_values(rows.info, len(pricing.centroids)))
    for start in range(0, len(positions), step):
        some = as_array(positions[start : start + step])
        block = yield from take(rows, some)
        work = partial(_listed, pricing, book.prices[:-1], block, book.labels[some])
        book.choices[some], book.costs[some], book.beyond[some] = yield from once(rows, work)


def _listed(pricing: Pricing, prices: Array, block: Block, labels: Array, shard: Shard) -> Steps[Lists]:
    info, count, k = shard.whole, len(block), len(prices)
    width, costs = width_for(info, k), Costs(*pricing, info)
    is_ranked = info.weights is None and pricing.metric.is_plain(info)
    is_ranked &= count >= LEAST_RANKED_ROWS and k >= LEAST_RANKED_K
    best = (_ByRanker if is_ranked else _ByTable)(pricing, prices, info, width)
    lists = Lists(np.empty((count, width), np.int32), np.empty((count, width), np.float32), np.empty(count))

    def work(start: int, stop: int) -> None:
        choices = np.empty((stop - start, width + 1), np.int32)
        found = np.empty(choices.shape, np.float32)
        choices[:, :width], choices[:, width] = best.choices(block[start:stop]), labels[start:stop]
        costs.write(block[start:stop], choices, found)
        _write_lists(choices, found, frozen(prices), start, lists)

    # Each call has enough rows to hide the Python around it.
    yield from parallel_ranges(shard, work, count, (best.seconds + width * costs.seconds) / 4)
    return lists


class _ByRanker:
    """For unweighted dense rows. With the root of the price in one more column, the nearest is the best."""

    def __init__(self, pricing: Pricing, prices: Array, info: RowsInfo, width: int) -> None:
        roots = np.sqrt((prices - prices.min()) * pricing.unit).clip(max=np.finfo(info.dtype).max)
        centroids = np.column_stack([pricing.centroids, roots.astype(info.dtype)])
        self._ranker, self._width = ranker_for(pricing.metric, centroids, sparse=False), width
        self._dims, self.seconds = info.dims, self._ranker.seconds(1, info.dims, width)

    def choices(self, block: Block) -> Array:
        rows, count = np.zeros((len(block), self._dims + 1), block.array.dtype), len(block) * self._width
        rows[:, :-1] = block.array
        self._ranker.rank(rows, self._width, choices := np.empty(count, np.int32), np.empty(count), threads=1)
        return choices.reshape(-1, self._width)


class _ByTable:
    def __init__(self, pricing: Pricing, prices: Array, info: RowsInfo, width: int) -> None:
        self._approximate = pricing.metric.approximate_distances(pricing.centroids, info)
        self._prices, self._unit, self._width = frozen(prices), pricing.unit, width
        self.seconds = len(prices) * (self._approximate.row_seconds + CELL_SECONDS)

    def choices(self, block: Block) -> Array:
        choices, values = np.empty((len(block), self._width), np.int32), np.empty(self._width)
        caps = np.full(max(16, CELLS // len(self._prices)), math.inf)
        for start in range(0, len(block), len(caps)):
            rows = block[start : start + len(caps)]
            table = self._approximate.capped(rows, caps[: len(rows)]).T
            _choose(table, weights_of(rows), self._unit, self._prices, values, choices[start:])
        return choices


@kernel
def _choose(table: Array, weights: Array, unit: float, prices: Array, values: Array, choices: Array) -> None:
    last = len(values) - 1
    for row in range(len(table)):
        factor, chosen = (weights[row] if len(weights) else 1.0) / unit, choices[row]
        for cluster in range(len(prices)):
            value = min(table[row, cluster] * factor, LARGEST_COST) + prices[cluster]
            if cluster <= last or value < values[last]:
                at = min(cluster, last)
                while at and value < values[at - 1]:
                    chosen[at], values[at] = chosen[at - 1], values[at - 1]
                    at -= 1
                chosen[at], values[at] = cluster, value


@kernel
def _write_lists(choices: Array, costs: Array, prices: Array, start: int, lists: Lists) -> None:
    """The extra column is the row's own cluster. That takes the last place, unless it has won one."""
    width = lists.choices.shape[1]
    for row in range(len(choices)):
        highest, last = 0.0, width
        for at in range(width):
            highest = max(highest, costs[row, at] + prices[choices[row, at]])
            last = width - 1 if choices[row, at] == choices[row, width] else last
        for at in range(width):
            source = last if at == width - 1 else at
            lists.choices[start + row, at] = choices[row, source]
            lists.costs[start + row, at] = costs[row, source]
        lists.beyond[start + row] = highest if width < len(prices) else math.inf
