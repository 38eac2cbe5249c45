"""The labels of least cost that meet the sizes."""

import math
from collections.abc import Callable

import numpy as np

from chimod_server.modules.ml_balanced_kmeans import bids, paths
from chimod_server.modules.ml_balanced_kmeans.bids import NONE, RECALLED, SURPLUS, WAITING, Book
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array

ROWS_A_TURN, STEPS_A_TURN = 1 << 16, 1 << 13  # each a few milliseconds
STEPS_A_ROW, STEPS_A_CLUSTER = 0.5, 32  # between two times that all the prices are raised
STALLED = 0.7  # if this share of the excess is left after those steps, the slack grows
SCALING = 4  # from one slack to the next
TYPICAL_ROWS = 1024  # that the typical cost is judged by
ROW_BYTES, CHOICE_BYTES, ARC_BYTES = 32, 8, 16

# Makes the lists of the rows at these ascending positions again.
type Relist = Callable[[range | Array], Steps[None]]


def auction_bytes(rows: int, width: int, k: int) -> int:
    return rows * (ROW_BYTES + width * CHOICE_BYTES) + _most_arcs(rows, width, k) * ARC_BYTES


def _most_arcs(rows: int, width: int, k: int) -> int:
    return min(rows * (width - 1), k * k) + 2 * k


def new_book(labels: Array, prices: Array, width: int, sizes: tuple[int, int]) -> Book:
    """With copies of the labels and prices, and no lists yet."""
    rows, k = len(labels), len(prices) - 1
    return Book(
        choices=np.empty((rows, width), np.int32),
        costs=np.empty((rows, width), np.float32),
        beyond=np.empty(rows),
        labels=labels.copy(),
        bids=np.empty(rows),
        links=np.empty((rows, 2), np.int32),
        roots=np.empty(k, np.int32),
        counts=np.empty(k, np.int64),
        quotas=np.empty(k, np.int64),
        prices=prices.copy(),
        queue=np.empty(k + 1, np.int64),
        recalled=np.empty(rows, np.int32),
        recall_counts=np.empty(k, np.int64),
        state=np.zeros(4, np.int64),
        least=sizes[0],
        most=sizes[1],
    )


def totals(book: Book) -> Steps[tuple[float, float]]:
    """The objective, and the *gap*: no labels among the lists that meet the sizes are better by more."""
    objective = gap = 0.0
    for start in range(0, len(book.labels), ROWS_A_TURN):
        found = bids.totals(book, start, min(start + ROWS_A_TURN, len(book.labels)))
        objective, gap = objective + found[0], gap + found[1]
        yield None
    return objective, gap


def plain_prices(book: Book) -> Array:
    """The prices from 0, with the pool's own for every cluster that neither bound binds."""
    prices = book.prices.copy()
    prices[:-1][(book.least < book.counts) & (book.counts < book.most)] = prices[-1]
    if book.least == book.most:
        prices[-1] = prices[0]
    from_zero: Array = prices - prices.min()
    return from_zero


def auction(book: Book, precision: float, relist: Relist, most_recalls: float = math.inf) -> Steps[bool]:
    """Meet the sizes, with each row within `precision` of its best value, as a share of the typical cost.

    Returns False, and leaves the sizes unmet, if that takes more recalls than allowed.
    """
    try:
        yield from _Auction(book, precision * _typical(book), relist, most_recalls).run()
    except _TooManyRecalls:
        return False
    return True


def listed_auction(book: Book, precision: float) -> Steps[None]:
    """The same among the listed clusters alone, where some labels must meet the sizes."""
    book.beyond.fill(math.inf)
    return _Auction(book, precision * _typical(book), None, 0).run()


class _TooManyRecalls(Exception):
    pass


def _typical(book: Book) -> float:
    """The median cost of some rows' best choices, which a few far rows cannot sway. Zeros are passed over."""
    some = slice(None, None, 1 + len(book.costs) // TYPICAL_ROWS)
    costs = book.costs[some]
    best = costs[np.arange(len(costs)), (costs + book.prices[book.choices[some]]).argmin(axis=1)]
    positive = np.sort(best[best > 0] if best.any() else costs[costs > 0])
    return float(positive[len(positive) // 2]) if len(positive) else 1.0


class _Auction:
    """The slack grows for as long as prices have far to go. Then it shrinks again, a phase at a time."""

    def __init__(self, book: Book, slack: float, relist: Relist | None, most_recalls: float) -> None:
        self._book, self._slack, self._relist, self._recalls_left = book, slack, relist, most_recalls

    def run(self) -> Steps[None]:
        finest, coarsest = self._slack, 0.0
        yield from self._begin_phase()
        excess = self._excess()
        while not (yield from self._bid()):
            before, excess = excess, self._excess()
            coarsest = coarsest or float(self._book.costs.max())
            if excess > STALLED * before and self._slack * SCALING < coarsest:
                self._slack *= SCALING
            yield from self._raise_prices()
        while self._slack > finest:
            self._slack /= SCALING
            yield from self._begin_phase()
            while not (yield from self._bid()):
                yield from self._raise_prices()

    def _excess(self) -> int:
        book = self._book
        return int(np.maximum(book.counts - book.quotas, 0).sum() + max(book.state[SURPLUS], 0))

    def _begin_phase(self) -> Steps[None]:
        yield from self._fill_heaps()
        bids.set_quotas(self._book, self._slack)
        bids.fill_queue(self._book)

    def _fill_heaps(self) -> Steps[None]:
        book, rows = self._book, len(self._book.labels)
        book.roots.fill(NONE)
        book.counts.fill(0)
        for start in range(0, rows, ROWS_A_TURN):
            bids.enter(book, np.arange(start, min(start + ROWS_A_TURN, rows), dtype=np.int32), self._slack)
            yield None
        yield from self._readmit()

    def _bid(self) -> Steps[bool]:
        """Bid for a while. Returns whether every cluster has its quota."""
        book = self._book
        steps = int(STEPS_A_ROW * len(book.labels)) + STEPS_A_CLUSTER * len(book.counts)
        while book.state[WAITING] and steps > 0:
            steps -= bids.bid(book, self._slack, min(steps, STEPS_A_TURN))
            yield None
            if book.state[RECALLED] and not book.state[WAITING]:
                bids.recall_ahead(book)
                steps -= int(book.state[RECALLED])
                yield from self._readmit()
                bids.fill_queue(book)
        return not book.state[WAITING]

    def _readmit(self) -> Steps[None]:
        book = self._book
        recalled = book.recalled[: book.state[RECALLED]]
        if not len(recalled):
            return
        book.state[RECALLED], self._recalls_left = 0, self._recalls_left - len(recalled)
        if self._relist is None or self._recalls_left < 0:
            raise _TooManyRecalls
        recalled.sort()
        yield from self._relist(recalled)
        for start in range(0, len(recalled), ROWS_A_TURN):
            bids.enter(book, recalled[start : start + ROWS_A_TURN], self._slack)
            yield None

    def _raise_prices(self) -> Steps[None]:
        yield from self._readmit()
        book, nodes = self._book, len(self._book.prices)
        room, order, arcs = _most_arcs(len(book.labels), book.choices.shape[1], nodes - 1), book.recalled, 0
        graph = paths.Graph(
            firsts=np.full(nodes, NONE, np.int32),
            links=np.empty((room, 2), np.int32),
            lengths=np.empty(room),
            rises=np.full(nodes, np.inf),
            queued=np.empty(nodes, np.bool_),
        )
        paths.order_by_cluster(book.labels, book.counts, book.queue, order)
        for start in range(0, len(order), ROWS_A_TURN):
            arcs = paths.add_arcs(book, order[start : start + ROWS_A_TURN], self._slack, graph, arcs)
            yield None
        paths.raise_prices(book, self._slack, graph, arcs)
        yield from self._fill_heaps()
        bids.fill_queue(book)
