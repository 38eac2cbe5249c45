"""Drawing rows by what they cost."""

import sys

from chimod_server.devices.cpu.jit import kernel
from chimod_server.modules.ml_kmeans.kernels.search.partition import weight_of
from chimod_server.numerics.random import uniform
from clio_client.contract.blocks import Array

# The columns of a drawn row. Its chance is a uniform random number, and its priority its cost over that.
POSITION, LABEL, WEIGHT, CHANCE, PRIORITY = COLUMNS = range(5)
HIGHEST = sys.float_info.max
SPLITTER, LARGEST_SPLIT = 2.0**33 + 1, 1e290  # leaves 20 bits
LENIENCE = 0.999  # so that rounding loses no row whose priority reaches the bar


@kernel
def draw_by_priority(
    seed: int,
    first: int,
    share: float,
    bar: float,
    floor: float,
    weights: Array,
    labels: Array,
    distances: Array,
    found: Array,
) -> int:
    """Write the rows with weight whose chance is under `share`, or whose priority is about `bar` or more.

    `floor` is added to each distance. Returns how many rows it wrote.
    """
    count = 0
    for row in range(len(distances)):
        weight, chance, distance = weight_of(weights, row), uniform(seed, first + row), distances[row] + floor
        if (chance < share and weight) or distance * weight > LENIENCE * bar * chance:
            # Veltkamp's splitting drops the last bits, in which a row's sparse and dense forms may differ.
            split, out = min(distance, LARGEST_SPLIT) * SPLITTER, found[count]
            out[POSITION], out[LABEL], out[WEIGHT], out[CHANCE] = first + row, labels[row], weight, chance
            out[PRIORITY] = min((split - (split - distance)) * weight / chance, HIGHEST)
            count += 1
    return count
