"""The passes' kernels. `row_nodes` holds each row's node plus one, or 0 before the first pass."""

from typing import Any, NamedTuple

from chimod_server.devices.cpu.jit import kernel
from chimod_server.modules.ml_bisecting_kmeans.kernels.rows import add_to_exact_sum, squares
from chimod_server.numerics.random import uniform
from chimod_server.numerics.superaccumulator import accumulate
from clio_client.contract.blocks import Array

COST, MASS = range(2)


class Sums(NamedTuple):
    """Exact, so they merge in any order. Each array has an item for each new node."""

    counts: Array  # int64
    rows: Array  # (nodes, limbs, dims padded to 8) int64
    accumulators: Array  # (nodes, 2, digits) int64: the squared distances to the pivot, and the weights


@kernel
def descend(
    rows: Any, children: Array, pivots: Array, norms: Array, row_nodes: Array, distances: Array
) -> None:
    """Take each row from wherever it is to its leaf. `distances` gets its squared distance to that pivot."""
    for row in range(len(row_nodes)):
        if not row_nodes[row]:
            row_nodes[row], distances[row] = 1, squares(rows, row, pivots, norms, 0, 0)[0]
        while children[row_nodes[row] - 1] > 0:
            child = children[row_nodes[row] - 1]
            left, right = squares(rows, row, pivots, norms, child, child + 1)
            row_nodes[row], distances[row] = child + 1 + (right < left), min(left, right)


@kernel
def sum_leaves(
    rows: Any, weights: Array, row_nodes: Array, distances: Array, first: int, magic: Array, sums: Sums
) -> None:
    """Add the rows of node `first` and later ones. `weights` may be empty."""
    for row in range(len(row_nodes)):
        node = row_nodes[row] - 1 - first
        if node >= 0:
            weight = weights[row : row + 1]
            sums.counts[node] += 1
            add_to_exact_sum(rows, row, weight[0] if len(weight) else 1.0, magic, sums.rows, node)
            accumulate(distances[row : row + 1], weight, sums.accumulators[node, COST])
            accumulate(weight, weights[:0], sums.accumulators[node, MASS])


@kernel
def sample_leaves(
    weights: Array, row_nodes: Array, distances: Array, first_row: int, seed: int, rates: Array, out: Array
) -> int:
    """Keep a row with probability `weight * (a + b * distance)`, where `rates[node]` is (a, b, certain).

    Writes each kept row's number in the block, node, and the weight that it stands for. Returns their number.
    """
    kept = 0
    for row in range(len(row_nodes)):
        node, weight = row_nodes[row] - 1, weights[row] if len(weights) else 1.0
        by_weight, by_cost, certain = rates[node, 0], rates[node, 1], rates[node, 2]
        probability = min(
            max(weight * by_weight + weight * distances[row] * by_cost, certain * (weight > 0)), 1.0
        )
        if uniform(seed, first_row + row) < probability:
            out[kept, 0], out[kept, 1], out[kept, 2] = row, node, weight / probability
            kept += 1
    return kept
