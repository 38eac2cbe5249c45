"""Adding up distances, cluster by cluster."""

from __future__ import annotations

from chimod_server.devices.cpu.jit import kernel
from chimod_server.modules.ml_kmeans import add_to_tally
from clio_client.contract.blocks import Array


@kernel
def add_rows(
    labels: Array, distances: Array, weights: Array, first: int, tallies: Array, closest: Array
) -> None:
    """`closest` holds the distance and position of each cluster's closest row that has weight.

    Rows must come in ascending order. `weights` may be empty.
    """
    for row in range(len(labels)):
        label = labels[row]
        add_to_tally(distances[row : row + 1], weights[row : row + 1], tallies[label])
        if distances[row] < closest[label, 0] and (not len(weights) or weights[row] > 0):
            closest[label, 0], closest[label, 1] = distances[row], first + row
