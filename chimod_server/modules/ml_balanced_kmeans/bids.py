"""The kernels of the auction, which is a push-relabel method for the flow of least cost.

A row's *value* in a cluster is its cost there plus the cluster's price. Every row stays within `slack` of its
best value. Its *bid* is the price of its own cluster at which another becomes as good. A cluster with more
rows than its quota raises its price past the lowest bid, and that row leaves.

A row lists only a few clusters, and a bound on its value in all the others. Prices only rise, so the bound
stays true. When a decision turns on it, the row is *recalled*: its list is made again, at the present prices.

Quotas move between the bounds through one more node, the *pool*, priced as a cluster that neither
bound binds. A cluster whose price is as high takes a larger quota from it. If the quotas come to more than
the rows, the pool raises its price and takes them back from the cheapest clusters.
"""

import math
from typing import NamedTuple

from chimod_server.devices.cpu.jit import kernel, part
from clio_client.contract.blocks import Array

NONE = -1
CHILD, SIBLING = 0, 1
HEAD, WAITING, SURPLUS, RECALLED = range(4)
FIRST_RECALL = 4
RESOLUTION = 2.0**-44  # a price rises by at least this share of itself, so that no rise is rounded away


class Book(NamedTuple):
    """Each cluster keeps its rows in a pairing heap, by bid. A bid that is out of date is too low."""

    choices: Array  # (rows, width) int32: the clusters that a row lists
    costs: Array  # (rows, width) float32
    beyond: Array  # (rows,) float64: no cluster that it does not list has a lower value
    labels: Array  # (rows,) int32
    bids: Array  # (rows,) float64
    links: Array  # (rows, 2) int32: CHILD and SIBLING
    roots: Array  # (k,) int32
    counts: Array  # (k,) int64
    quotas: Array  # (k,) int64
    prices: Array  # (k + 1,) float64; the last is the pool's
    queue: Array  # (k + 1,) int64: a ring of the nodes that have too much
    recalled: Array  # (rows,) int32: those that are in no heap, and wait for new lists
    recall_counts: Array  # (k,) int64: the rows that a cluster will recall next, beyond its excess
    state: Array  # int64: the queue's HEAD and its WAITING, the quotas' SURPLUS over the rows, and RECALLED
    least: int
    most: int


@part
def _melded(book: Book, first: int, second: int) -> int:
    if first == NONE or second == NONE:
        return max(first, second)
    if book.bids[second] < book.bids[first]:
        first, second = second, first
    book.links[second, SIBLING], book.links[first, CHILD] = book.links[first, CHILD], second
    return first


@part
def _push(book: Book, cluster: int, row: int, bid: float) -> None:
    book.labels[row], book.bids[row], book.links[row, CHILD] = cluster, bid, NONE
    book.roots[cluster] = _melded(book, book.roots[cluster], row)


@part
def _pop(book: Book, cluster: int) -> None:
    """Meld the root's children in pairs, and then the pairs from the last to the first."""
    links, child, pairs = book.links, int(book.links[book.roots[cluster], CHILD]), NONE
    while child != NONE:
        second = links[child, SIBLING]
        rest = NONE if second == NONE else links[second, SIBLING]
        pair = _melded(book, child, second)
        links[pair, SIBLING], pairs, child = pairs, pair, rest
    root = NONE
    while pairs != NONE:
        rest = links[pairs, SIBLING]
        root, pairs = _melded(book, root, pairs), rest
    book.roots[cluster] = root


@part
def _options(book: Book, row: int, own: int) -> tuple[float, int, float, float, float]:
    """The cost in cluster `own`; the best other cluster, its cost and its value; and the next best value."""
    own_cost, other, other_cost, best, second = math.inf, own, 0.0, math.inf, math.inf
    for at in range(book.choices.shape[1]):
        cluster, cost = book.choices[row, at], float(book.costs[row, at])
        value = math.inf if cluster == own else cost + book.prices[cluster]
        own_cost = cost if cluster == own else own_cost
        second = min(second, max(best, value))
        if value < best:
            other, other_cost, best = cluster, cost, value
    return own_cost, other, other_cost, best, second


@part
def _recall(book: Book, row: int) -> None:
    book.recalled[book.state[RECALLED]] = row
    book.state[RECALLED] += 1


@kernel
def enter(book: Book, rows: Array, slack: float) -> None:
    """Put these rows in the heaps. One that is not within `slack` of its best value moves there first."""
    for row in rows:
        own, beyond = book.labels[row], book.beyond[row]
        cost, other, other_cost, best, second = _options(book, row, own)
        value = cost + book.prices[own]
        if min(value, best) > beyond + slack:
            _recall(book, row)
            continue
        if value > min(best, beyond) + slack:
            own, cost, best = other, other_cost, min(second, value)
        _push(book, own, row, min(best, beyond) - cost)
        book.counts[own] += 1


@kernel
def totals(book: Book, start: int, stop: int) -> tuple[float, float]:
    """These rows' costs, and how far they are from their best values."""
    total = gap = 0.0
    for row in range(start, stop):
        cost, _, _, best, _ = _options(book, row, book.labels[row])
        total += cost
        gap += max(cost + book.prices[book.labels[row]] - best, 0.0)
    return total, gap


@part
def excess_of(book: Book, node: int) -> int:
    excess: int = book.state[SURPLUS] if node == len(book.counts) else book.counts[node] - book.quotas[node]
    return excess


@part
def _enqueue(book: Book, node: int, gained: int) -> None:
    """If it has too much now, and had not before."""
    if 0 < excess_of(book, node) <= gained:
        book.queue[(book.state[HEAD] + book.state[WAITING]) % len(book.queue)] = node
        book.state[WAITING] += 1


@kernel
def set_quotas(book: Book, slack: float) -> None:
    """As near to the counts as the prices allow."""
    k = len(book.counts)
    book.state[SURPLUS] = -len(book.labels)
    for cluster in range(k):
        premium = book.prices[cluster] - book.prices[k]
        least = book.most if premium > slack else book.least
        most = book.least if premium < -slack else book.most
        book.quotas[cluster] = min(max(book.counts[cluster], least), most)
        book.state[SURPLUS] += book.quotas[cluster]
        book.recall_counts[cluster] = FIRST_RECALL


@kernel
def fill_queue(book: Book) -> None:
    book.state[HEAD] = book.state[WAITING] = 0
    for node in range(len(book.queue)):
        _enqueue(book, node, excess_of(book, node))


@part
def _recall_lowest(book: Book, cluster: int, count: int) -> None:
    for _ in range(min(count, book.counts[cluster])):
        _recall(book, book.roots[cluster])
        _pop(book, cluster)
        book.counts[cluster] -= 1


@kernel
def recall_ahead(book: Book) -> None:
    """Making lists is cheaper in bulk, so add the rows that will hold their clusters up next."""
    for cluster in range(len(book.counts)):
        row = book.roots[cluster]
        if row != NONE and _options(book, row, cluster)[3] > book.beyond[row]:
            _recall_lowest(book, cluster, FIRST_RECALL)


@part
def _relieve_cluster(book: Book, cluster: int, slack: float) -> None:
    """Take one step towards the cluster's quota."""
    prices, pool, row = book.prices, len(book.counts), book.roots[cluster]
    if book.quotas[cluster] < book.most and prices[pool] <= book.bids[row]:
        more = min(excess_of(book, cluster), book.most - book.quotas[cluster])
        prices[cluster] = max(prices[cluster], prices[pool])
        book.quotas[cluster] += more
        book.state[SURPLUS] += more
        _enqueue(book, pool, more)
        return
    cost, other, other_cost, best, second = _options(book, row, cluster)
    rise = max(slack, RESOLUTION * (cost + abs(book.bids[row])))
    price = max(prices[cluster], book.bids[row] + rise)
    beyond, limit = book.beyond[row], cost + price - rise / 2
    if min(best, beyond) > limit:  # the bid was out of date
        _pop(book, cluster)
        _push(book, cluster, row, min(best, beyond) - cost)
    elif best > limit:
        _recall_lowest(book, cluster, excess_of(book, cluster) + book.recall_counts[cluster])
        book.recall_counts[cluster] = min(2 * book.recall_counts[cluster], len(book.labels))
    else:
        _pop(book, cluster)
        prices[cluster] = price
        _push(book, other, row, min(second, beyond, cost + price) - other_cost)
        book.counts[cluster] -= 1
        book.counts[other] += 1
        _enqueue(book, other, 1)


@part
def _relieve_pool(book: Book, slack: float) -> None:
    prices, pool, cheapest = book.prices, len(book.counts), math.inf
    for cluster in range(pool):
        if book.quotas[cluster] > book.least:
            cheapest = min(cheapest, prices[cluster])
    rise = max(slack, RESOLUTION * cheapest)
    prices[pool] = max(prices[pool], cheapest + rise)
    for cluster in range(pool):
        if prices[cluster] <= prices[pool] - rise / 2:
            fewer = min(book.state[SURPLUS], book.quotas[cluster] - book.least)
            book.quotas[cluster] -= fewer
            book.state[SURPLUS] -= fewer
            _enqueue(book, cluster, fewer)


@kernel
def bid(book: Book, slack: float, most_steps: int) -> int:
    """Work until the queue is empty, or for about so many steps. Returns those that it took."""
    state, pool, steps = book.state, len(book.counts), 0
    while state[WAITING] and steps < most_steps:
        node = book.queue[state[HEAD]]
        if node == pool:
            _relieve_pool(book, slack)
            steps += 1 + pool // 128
        else:
            _relieve_cluster(book, node, slack)
            steps += 1
        if excess_of(book, node) <= 0:
            state[HEAD], state[WAITING] = (state[HEAD] + 1) % len(book.queue), state[WAITING] - 1
    return steps
