"""Drawing rows by what they cost."""

from chimod_server.devices.cpu.jit import kernel
from chimod_server.modules.ml_kmeans.kernels.search.partition import weight_of
from chimod_server.numerics.random import uniform
from clio_client.contract.blocks import Array

SPLITTER, LARGEST_SPLIT = 2.0**33 + 1, 1e290  # leaves 20 bits
LENIENCE = 0.999  # so that rounding here loses no row whose priority reaches the bar


@kernel
def coarsen(distances: Array, floor: float) -> None:
    """Add `floor`, and round away the last bits, in which a row's sparse and dense forms may differ."""
    for row in range(len(distances)):
        distance = distances[row] + floor
        split = min(distance, LARGEST_SPLIT) * SPLITTER  # Veltkamp's splitting
        distances[row] = split - (split - distance)


@kernel
def draw_by_priority(
    seed: int,
    first: int,
    share: float,
    bar: float,
    weights: Array,
    distances: Array,
    kept: Array,
    chances: Array,
) -> int:
    """Write the rows whose chance is under `share`, or whose cost over their chance is about `bar` or more.

    Rows without weight are left out. Returns how many items of `kept` and `chances` are in use.
    """
    count = 0
    for row in range(len(distances)):
        weight, chance = weight_of(weights, row), uniform(seed, first + row)
        if (chance < share and weight) or distances[row] * weight > LENIENCE * bar * chance:
            kept[count], chances[count] = row, chance
            count += 1
    return count
