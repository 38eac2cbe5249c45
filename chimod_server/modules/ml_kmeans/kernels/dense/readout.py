"""A tile's labels, exact distances and share of the objective."""

from typing import Any

from chimod_server.devices.cpu.vector import Buffer, Code, vector_code
from chimod_server.numerics.distances import write_distances
from chimod_server.numerics.norms import Norm
from chimod_server.numerics.superaccumulator import emit_accumulate


@vector_code(separate=True)
def read_out(
    code: Code,
    norm: Norm,
    rows: Buffer,
    weights: Buffer,
    centroids: Any,
    slots: Buffer,
    answers: Any,
    accumulator: Buffer,
) -> None:
    """Write the labels and distances of a tile, and add up what they cost."""
    count = rows.shape[0]
    with code.loop(0, count) as row:
        answers.labels.store(row, centroids.ids.load(slots.load(row)))
    write_distances(code, norm, rows, centroids.exact, answers.labels, answers.distances)
    emit_accumulate(code, answers.distances, count, weights, accumulator)
