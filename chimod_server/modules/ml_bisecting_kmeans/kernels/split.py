"""Two-means on a few rows. One thread takes them in the order of their positions, so no sum can vary."""

import math
from typing import Any, NamedTuple

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.modules.ml_bisecting_kmeans.kernels.rows import (
    add_to_float_sum,
    copy_to,
    is_sparse,
    squares,
    write_squared_norms,
)
from chimod_server.numerics.random import derived, uniform
from clio_client.contract.blocks import Array

MOST_ITERS = 16
STOP_RATIO = 64  # a trial ends when no more than one row in this many changes side


class Samples(NamedTuple):
    """Leaf i has the rows `picks[starts[i] : starts[i + 1]]`."""

    rows: Any
    picks: Array
    weights: Array  # of each pick
    starts: Array
    seeds: Array  # one for each leaf


class Scratch(NamedTuple):
    sums: Array  # (2, dims padded to 8) float64
    masses: Array  # (2,) float64
    norms: Array  # (2,) float64: the pivots' squared norms
    sides: Array  # an int8 for each row
    shares: Array  # a float64 for each row


@part
def _choose(rows: Any, picks: Array, shares: Array, quantile: float, pivot: Array) -> None:
    """Copy a row, drawn by its share, to `pivot`."""
    total = 0.0
    for share in shares:
        total += share
    at, running = 0, shares[0]
    while running <= total * quantile and at + 1 < len(shares):
        at += 1
        running += shares[at]
    copy_to(rows, picks[at], pivot)


@part
def _trial(rows: Any, picks: Array, weights: Array, seed: int, scratch: Scratch, pivots: Array) -> float:
    """Split `rows[picks]` from a k-means++ start. Returns the SSE, or infinity if a side has no row."""
    (left, right), count = (pivots[0], pivots[1]), len(picks)
    _choose(rows, picks, weights, uniform(seed, 0), left)
    if is_sparse(rows):
        write_squared_norms(pivots[:1], scratch.norms)
    for at in range(count):
        scratch.shares[at] = weights[at] * squares(rows, picks[at], pivots, scratch.norms, 0, 0)[0]
        scratch.sides[at] = -1
    _choose(rows, picks, scratch.shares[:count], uniform(seed, 1), right)
    for side in range(2):
        scratch.masses[side] = 0
        for column in range(scratch.sums.shape[1]):
            scratch.sums[side, column] = 0
    iteration = 0
    while True:
        cost, moved, on_right, iteration = 0.0, 0, 0, iteration + 1
        if is_sparse(rows):
            write_squared_norms(pivots, scratch.norms)
        for at in range(count):
            row, weight, before = picks[at], weights[at], scratch.sides[at]
            to_left, to_right = squares(rows, row, pivots, scratch.norms, 0, 1)
            side = int(to_right < to_left)
            cost, on_right = cost + weight * min(to_left, to_right), on_right + side
            if side != before:
                scratch.sides[at], moved = side, moved + 1
                add_to_float_sum(rows, row, weight, scratch.sums[side])
                scratch.masses[side] += weight
                if before >= 0:
                    add_to_float_sum(rows, row, -weight, scratch.sums[before])
                    scratch.masses[before] -= weight
        if not 0 < on_right < count:
            return math.inf
        if (
            moved <= count // STOP_RATIO
            or iteration == MOST_ITERS
            or min(scratch.masses[0], scratch.masses[1]) <= 0
        ):
            return cost
        for side in range(2):
            for column in range(len(left)):
                pivots[side, column] = scratch.sums[side, column] / scratch.masses[side]


@kernel
def run_trials(
    samples: Samples, start: int, stop: int, scratch: Scratch, costs: Array, pivots: Array
) -> None:
    """Fill these items of `costs`, which is (leaves, trials), and the two `pivots` of each."""
    for item in range(start, stop):
        leaf, number = divmod(item, costs.shape[1])
        first, last = samples.starts[leaf], samples.starts[leaf + 1]
        if last - first > 1:
            picks, weights = samples.picks[first:last], samples.weights[first:last]
            seed = derived(samples.seeds[leaf], number)
            costs[leaf, number] = _trial(samples.rows, picks, weights, seed, scratch, pivots[leaf, number])
