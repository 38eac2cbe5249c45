"""Lloyd's iterations with an auction for the labels, in rounds that each begin with new lists.

A row's list always includes its own cluster. So the sizes can be met within the lists, as they were before.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from chimod_server.modules.ml_balanced_kmeans.auction import (
    Relist,
    auction,
    listed_auction,
    new_book,
    plain_prices,
    totals,
)
from chimod_server.modules.ml_balanced_kmeans.bids import Book
from chimod_server.modules.ml_balanced_kmeans.costs import CostChoices
from chimod_server.modules.ml_balanced_kmeans.lists import Pricing, relist, width_for
from chimod_server.modules.ml_kmeans import Metric
from chimod_server.numerics.label_sums import SumByLabel
from chimod_server.passes.checkpoints import as_arrays
from chimod_server.passes.rows import Rows
from chimod_server.passes.steps import Checkpoint, Steps
from clio_client.contract.blocks import Array
from clio_client.contract.results import Event

MOST_ITERS = 1000
FIRST_ROUND, ROUND_GROWTH = 4, 3  # in iterations: lists last longer as the centroids slow down
QUICK_RECALLS = 4.0  # for each row; an auction that needs more is given up
LISTED_TRIES = 4
WORTH_RESUMING = 0.005  # if new lists gain this share of the objective, the centroids had not converged


class Quality(NamedTuple):
    precision: float  # of each row's value, as a share of the typical cost
    gap: float  # from the best labels for the centroids, as a share of the objective


FINAL = Quality(2.0**-15, 5e-4)
ROUGH_GAP = 0.1


class Options(NamedTuple):
    metric: Metric
    sizes: tuple[int, int]
    iters: int | None
    least_gain: float  # the share of the objective that an iteration must gain, or it is the last

    @property
    def rough(self) -> Quality:
        """Good enough to move the centroids by. The objective loses about the square of the precision."""
        return Quality(math.sqrt(self.least_gain) / 2, ROUGH_GAP)


class State(NamedTuple):
    """All that one round hands to the next. The labels meet the sizes."""

    centroids: Array
    labels: Array
    prices: Array
    unit: float
    iteration: int = 0
    converged: bool = False


def balanced(rows: Rows, options: Options, at: State, polished: bool = True) -> Steps[State]:
    """If `polished`, the labels that come back are all but the best for the centroids."""
    most_iters = MOST_ITERS if options.iters is None else options.iters
    while True:
        yield Checkpoint(as_arrays(at))
        is_last = at.converged or at.iteration >= most_iters
        if is_last and not polished:
            return at
        book, gain = yield from _relabelled(rows, options, at, FINAL if is_last else options.rough)
        if at.iteration >= most_iters or (is_last and gain < WORTH_RESUMING):
            return at._replace(labels=book.labels, prices=plain_prices(book))
        steps = _iterated(rows, options, at, book, min(most_iters, ROUND_GROWTH * at.iteration + FIRST_ROUND))
        del book  # so that its memory is free for the next
        at = yield from steps


def _relabelled(rows: Rows, options: Options, at: State, quality: Quality) -> Steps[tuple[Book, float]]:
    """New lists and labels, and the share of the objective that those have gained.

    An auction that recalls rows is sure to find the best labels, but is slow if prices have far to go. One
    that keeps to the lists is quick, but only the next lists show how good its labels were.
    """
    count, k = rows.info.rows, len(at.centroids)
    book = new_book(at.labels, at.prices, width_for(rows.info, k), options.sizes)
    listing = partial(relist, rows, Pricing(options.metric, at.centroids, at.unit), book)

    yield from listing(range(count))
    before, gap = yield from totals(book)
    if gap < min(quality.gap, options.least_gain) * before:  # no auction could gain enough
        book.counts[:] = np.bincount(book.labels, minlength=k)
    elif gap <= quality.gap * before:
        yield from listed_auction(book, quality.precision)
    elif not (yield from auction(book, quality.precision, listing, QUICK_RECALLS * count)):
        book.labels[:], book.prices[:] = at.labels, at.prices
        yield from _by_tries(book, listing, quality)
    return book, 1 - (yield from totals(book))[0] / before if before else 0.0


def _by_tries(book: Book, listing: Relist, quality: Quality) -> Steps[None]:
    everything = range(len(book.labels))
    for _ in range(LISTED_TRIES):
        yield from listing(everything)
        objective, gap = yield from totals(book)
        yield from listed_auction(book, quality.precision)
        if gap <= quality.gap * objective:
            return
    if quality is FINAL:
        yield from listing(everything)
        yield from auction(book, quality.precision, listing)


def _iterated(rows: Rows, options: Options, at: State, book: Book, stop: int) -> Steps[State]:
    """Move the centroids, with each row kept to its list, until they converge or iteration `stop`."""
    metric, centroids, iteration, k = options.metric, at.centroids, at.iteration, len(at.centroids)
    objective, converged = math.inf, False
    sums = yield from rows.run(SumByLabel(k, book.labels))
    while iteration < stop and not converged:
        centroids, iteration = metric.valid(sums.means(rows.info, centroids), centroids), iteration + 1
        previous, before = book.labels.copy(), objective
        book = book._replace(costs=book.costs[:0].copy())  # to make room for the new ones
        book = book._replace(
            costs=(yield from rows.run(CostChoices(metric, centroids, at.unit, book.choices)))
        )
        objective, _ = yield from totals(book)
        yield from listed_auction(book, options.rough.precision)
        moved = int(np.count_nonzero(book.labels != previous))
        converged = not moved or (
            options.iters is None and before - objective <= options.least_gain * objective
        )
        yield Event(iteration, moved, total=options.iters or 0)
        sums = sums.plus((yield from rows.run(SumByLabel(k, book.labels, previous))))
    return State(centroids, book.labels, plain_prices(book), at.unit, iteration, converged)
