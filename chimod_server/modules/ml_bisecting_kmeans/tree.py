"""Growing the tree in rounds. A round splits every leaf that might belong among the k - 1 best splits.

A child never ranks above its parent, so those are the splits that one at a time would have been made.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.modules.ml_bisecting_kmeans.passes import KEY, Routes, SumLeaves
from chimod_server.modules.ml_bisecting_kmeans.splits import best_splits
from chimod_server.modules.ml_kmeans import measuring_type
from chimod_server.numerics.distances import exact_distances
from chimod_server.numerics.limbs import LOWEST_BIT, limbs_for
from chimod_server.numerics.norms import Euclidean
from chimod_server.numerics.quotients import quotients
from chimod_server.numerics.random import derived
from chimod_server.numerics.superaccumulator import ACCUMULATOR_BITS, ACCUMULATOR_DIGITS
from chimod_server.passes.checkpoints import as_arrays, restored
from chimod_server.passes.rows import Forget, Rows
from chimod_server.passes.steps import Checkpoint, Steps
from clio_client.contract.bisecting import BisectingParams
from clio_client.contract.blocks import Array
from clio_client.contract.results import Event

UNSPLIT, INDIVISIBLE = 0, -1
ACCUMULATOR_PLACES = LOWEST_BIT + ACCUMULATOR_BITS * np.arange(ACCUMULATOR_DIGITS, dtype=np.int32)
ROOT_ROWS = 7
FLOAT32_UNDERFLOW = (
    2.0**-39
)  # below it, distinct float32 values may be so close that the square of their gap vanishes
PREFIX = "tree "  # of its arrays in a checkpoint


class Tree(NamedTuple):
    """Each array has an item a node, parents before their children. Arrays are replaced, never changed."""

    parents: Array
    children: Array  # the first of the two, UNSPLIT or INDIVISIBLE
    pivots: Array  # a row goes to the child whose pivot is nearer
    means: Array
    counts: Array
    masses: Array
    costs: Array  # squared distances to the pivot, times weights
    sse: Array  # the same to the mean
    ranks: Array  # the greatest is split first

    def splits(self, k: int) -> Array:
        """The nodes to split, in order, as far as is known."""
        nodes = np.flatnonzero(self.children != INDIVISIBLE)
        return nodes[np.argsort(-self.ranks[nodes], kind="stable")[: k - 1]]

    def pruned(self, k: int) -> tuple[Array, Array, Array]:
        """The nodes that those splits make. Then, as places in that list, their parents and the leaves."""
        splits = self.splits(k)
        nodes = np.append(0, self.children[splits, None] + [0, 1])
        places = np.empty(len(self.parents), np.int64)
        places[nodes] = np.arange(len(nodes))
        is_leaf = np.ones(len(nodes), np.bool_)
        is_leaf[places[splits]] = False
        return nodes, np.append(-1, places[splits].repeat(2)), np.flatnonzero(is_leaf)


def grow_tree(rows: Rows, params: BisectingParams, seed: int, saved: Mapping[str, Array]) -> Steps[Tree]:
    """`saved` is the last checkpoint, or empty."""
    tree = (
        restored(Tree, saved, PREFIX)
        if saved
        else (yield from _root(rows, params, measuring_type(rows.info)))
    )
    tree = yield from _split(rows, params, seed, tree)
    too_few = len(tree.splits(params.k)) < params.k - 1
    if too_few and tree.pivots.dtype == np.float32 and rows.info.values.smallest < FLOAT32_UNDERFLOW:
        tree = yield from _split(rows, params, seed, (yield from _root(rows, params, np.dtype(np.float64))))
    return tree


def _root(rows: Rows, params: BisectingParams, dtype: np.dtype[Any]) -> Steps[Tree]:
    """Any point amid the rows will do for its pivot, and a median is not led off by an outlier."""
    some = yield from rows.fetch(np.arange(1, 2 * ROOT_ROWS, 2) * rows.info.rows // (2 * ROOT_ROWS))
    pivot = np.sort(some, axis=0)[None, ROOT_ROWS // 2].astype(dtype)
    return (yield from _with_nodes(rows, params, None, np.array([-1]), pivot))


def _split(rows: Rows, params: BisectingParams, seed: int, tree: Tree) -> Steps[Tree]:
    while len(leaves := (splits := tree.splits(params.k))[tree.children[splits] == UNSPLIT]):
        yield Event(len(splits) - len(leaves), 0, stage="split", total=params.k - 1)
        sizes = tree.counts[leaves], tree.masses[leaves], tree.costs[leaves]
        routes, round_seed = Routes(tree.children, tree.pivots), derived(seed, int(leaves.min()))
        pivots, divided = yield from best_splits(rows, routes, leaves, *sizes, params.trials, round_seed)
        children = tree.children.copy()
        children[leaves] = np.where(divided, len(children) + 2 * (divided.cumsum() - 1), INDIVISIBLE)
        tree = tree._replace(children=children)
        if divided.any():
            pivots = pivots[divided].reshape(-1, rows.info.dims)
            tree = yield from _with_nodes(rows, params, tree, leaves[divided].repeat(2), pivots)
        yield Checkpoint(as_arrays(tree, PREFIX))
    yield from rows.run(Forget(KEY))
    return tree


def _with_nodes(
    rows: Rows, params: BisectingParams, tree: Tree | None, parents: Array, pivots: Array
) -> Steps[Tree]:
    """Add leaves, and send all their parents' rows to them."""
    routes = Routes(np.full(len(parents), UNSPLIT), pivots)
    if tree:
        routes = Routes(np.append(tree.children, routes.children), np.concatenate([tree.pivots, pivots]))
    sums = yield from rows.run(SumLeaves(routes, len(routes.children) - len(parents)))
    costs, masses = _sum_in_order(np.ldexp(sums.accumulators, ACCUMULATOR_PLACES)).T.copy()
    if rows.info.weights is None:
        masses = sums.counts.astype(np.float64)
    means = quotients(sums.rows, limbs_for(rows.info)[0], masses, pivots.astype(rows.info.dtype))
    offsets = np.empty(len(means))
    exact_distances(
        Euclidean(), frozen(means), frozen(pivots), np.arange(len(means), dtype=np.int32), offsets
    )
    sse = np.maximum(costs - masses * offsets, 0)
    ranks = np.minimum(
        masses if params.split == "largest" else sse, tree.ranks[parents] if tree else math.inf
    )
    children = np.where((costs > 0) & (sums.counts > 1), UNSPLIT, INDIVISIBLE)
    new = Tree(parents, children, pivots, means, sums.counts, masses, costs, sse, ranks)
    return Tree._make(map(np.concatenate, zip(tree, new, strict=True))) if tree else new


def _sum_in_order(terms: Array) -> Array:
    """Along the last axis. Unlike `sum`, `accumulate` is bound to add one term after another."""
    return np.add.accumulate(terms, axis=-1)[..., -1]
