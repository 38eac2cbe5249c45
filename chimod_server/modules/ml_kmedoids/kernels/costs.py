"""Adding up distances, cluster by cluster."""

from chimod_server.devices.cpu.jit import kernel
from chimod_server.numerics.superaccumulator import accumulate
from clio_client.contract.blocks import Array


@kernel
def add_rows(
    labels: Array, distances: Array, weights: Array, first: int, accumulators: Array, closest: Array
) -> None:
    """`closest` holds the distance and position of each cluster's closest row that has weight.

    Rows must come in ascending order. `weights` may be empty.
    """
    for row in range(len(labels)):
        label = labels[row]
        accumulate(distances[row : row + 1], weights[row : row + 1], accumulators[label])
        if distances[row] < closest[label, 0] and (not len(weights) or weights[row] > 0):
            closest[label, 0], closest[label, 1] = distances[row], first + row
