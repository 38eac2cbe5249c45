"""Raising all the prices at once, each by its cluster's shortest path to one that lacks rows.

Bids raise a price by a slack at a time, so a group of clusters with too many rows would creep up for long.
"""

import math
from typing import NamedTuple

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.modules.ml_balanced_kmeans.bids import NONE, Book, excess_of
from clio_client.contract.blocks import Array

SLACK_SHARE = 0.75  # that an arc on a shortest path ends up using: enough for a bid to pass, and no more


class Graph(NamedTuple):
    """An arc from a node is the cheapest way to pass a row, or a place in a quota, to another."""

    firsts: Array  # (k + 1,) int32: for each node, the latest arc into it
    links: Array  # (arcs, 2) int32: the node that an arc comes from, and the arc before it into the same node
    lengths: Array  # (arcs,) float64
    rises: Array  # (k + 1,) float64: the shortest path from each node that is known so far
    queued: Array  # (k + 1,) bool


@part
def _offer(graph: Graph, source: int, target: int, length: float, arcs: int) -> int:
    """Arcs come source by source. Returns how many there are now."""
    latest = graph.firsts[target]
    if latest != NONE and graph.links[latest, 0] == source:
        graph.lengths[latest] = min(graph.lengths[latest], length)
        return arcs
    graph.links[arcs, 0], graph.links[arcs, 1], graph.lengths[arcs] = source, latest, length
    graph.firsts[target] = arcs
    return arcs + 1


@kernel
def order_by_cluster(labels: Array, counts: Array, places: Array, order: Array) -> None:
    total = 0
    for cluster in range(len(counts)):
        places[cluster] = total
        total += counts[cluster]
    for row in range(len(labels)):
        order[places[labels[row]]] = row
        places[labels[row]] += 1


@kernel
def add_arcs(book: Book, rows: Array, slack: float, graph: Graph, arcs: int) -> int:
    """For rows that are in the order of their clusters. A cluster that a row does not list may lack rows."""
    allowance = SLACK_SHARE * slack
    for row in rows:
        own, value = book.labels[row], 0.0
        for at in range(book.choices.shape[1]):
            value += book.costs[row, at] * (book.choices[row, at] == own)
        value += book.prices[own] - allowance
        graph.rises[own] = min(graph.rises[own], max(book.beyond[row] - value, 0.0))
        for at in range(book.choices.shape[1]):
            other = book.choices[row, at]
            if other != own:
                arcs = _offer(graph, own, other, book.costs[row, at] + book.prices[other] - value, arcs)
    return arcs


@kernel
def raise_prices(book: Book, slack: float, graph: Graph, arcs: int) -> None:
    """Bellman-Ford, back from the nodes that lack something. This spoils the book's queue."""
    prices, rises, queue, pool = book.prices, graph.rises, book.queue, len(book.counts)
    for cluster in range(pool):
        if book.quotas[cluster] < book.most:
            arcs = _offer(graph, cluster, pool, prices[pool] - prices[cluster] + SLACK_SHARE * slack, arcs)
        if book.quotas[cluster] > book.least:
            arcs = _offer(graph, pool, cluster, prices[cluster] - prices[pool] + SLACK_SHARE * slack, arcs)
    for node in range(pool + 1):
        queue[node], graph.queued[node] = node, True
        rises[node] = 0.0 if excess_of(book, node) < 0 else rises[node]
    head, waiting = 0, len(queue)
    while waiting:
        node, head, waiting = queue[head], (head + 1) % len(queue), waiting - 1
        arc, graph.queued[node] = graph.firsts[node], False
        while arc != NONE:
            source, rise = graph.links[arc, 0], rises[node] + max(graph.lengths[arc], 0.0)
            if rise < rises[source]:
                rises[source] = rise
                if not graph.queued[source]:
                    queue[(head + waiting) % len(queue)], graph.queued[source] = source, True
                    waiting += 1
            arc = graph.links[arc, 1]
    # No price needs to rise further than that of a node with too much.
    most = 0.0
    for node in range(pool + 1):
        if excess_of(book, node) > 0 and rises[node] < math.inf:
            most = max(most, rises[node])
    for node in range(pool + 1):
        prices[node] += min(rises[node], most)
