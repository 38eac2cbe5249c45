"""A block's share of the passes. A row's *place* is its node plus one, and 0 before the first pass."""

from typing import Any, NamedTuple

from chimod_server.devices.cpu.jit import kernel
from chimod_server.modules.ml_bisecting_kmeans.kernels.rows import add_exactly, squares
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
def descend(rows: Any, children: Array, pivots: Array, lengths: Array, places: Array, reaches: Array) -> None:
    """Take each row from wherever it is to its leaf. `reaches` gets its squared distance to that pivot."""
    for row in range(len(places)):
        if not places[row]:
            places[row], reaches[row] = 1, squares(rows, row, pivots, lengths, 0, 0)[0]
        while children[places[row] - 1] > 0:
            child = children[places[row] - 1]
            left, right = squares(rows, row, pivots, lengths, child, child + 1)
            places[row], reaches[row] = child + 1 + (right < left), min(left, right)


@kernel
def add_up(
    rows: Any, weights: Array, places: Array, reaches: Array, first: int, magic: Array, sums: Sums
) -> None:
    """Add the rows of node `first` and later ones. `weights` may be empty."""
    for row in range(len(places)):
        node = places[row] - 1 - first
        if node >= 0:
            weight = weights[row : row + 1]
            sums.counts[node] += 1
            add_exactly(rows, row, weight[0] if len(weight) else 1.0, magic, sums.rows, node)
            accumulate(reaches[row : row + 1], weight, sums.accumulators[node, COST])
            accumulate(weight, weights[:0], sums.accumulators[node, MASS])


@kernel
def draw(
    weights: Array, places: Array, reaches: Array, first_row: int, seed: int, odds: Array, out: Array
) -> int:
    """Keep a row with the chance `weight * (a + b * reach)`, where `odds[node]` is (a, b, certain).

    Writes each kept row's number in the block, node, and the weight that it stands for. Returns their number.
    """
    kept = 0
    for row in range(len(places)):
        node, weight = places[row] - 1, weights[row] if len(weights) else 1.0
        flat, far, certain = odds[node, 0], odds[node, 1], odds[node, 2]
        chance = min(max(weight * flat + weight * reaches[row] * far, certain * (weight > 0)), 1.0)
        if uniform(seed, first_row + row) < chance:
            out[kept, 0], out[kept, 1], out[kept, 2] = row, node, weight / chance
            kept += 1
    return kept
