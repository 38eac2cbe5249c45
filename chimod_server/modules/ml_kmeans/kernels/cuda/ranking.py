"""Each row's few nearest centroids, on a card."""

import numpy as np

from chimod_server.devices.cuda.arrays import DeviceArray
from chimod_server.devices.cuda.program import Record
from chimod_server.modules.ml_kmeans.kernels.cuda.launches import Launches
from chimod_server.passes.device_rows import DeviceRows
from chimod_server.passes.device_uploads import Span
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array


def ranked(rows: DeviceRows, centroids: Array, top: int) -> Steps[tuple[Array, Array]]:
    """Labels and squared distances, (rows, top). A first label is -1 where the filter could not tell."""
    with rows.allocating() as space:
        launches = Launches(rows, space, len(centroids), repeated=False, top=top)
    try:
        return (yield from rows.in_turns(_ranked(rows, launches, centroids, top)))
    finally:
        rows.card.release(space)


def _ranked(rows: DeviceRows, launches: Launches, centroids: Array, top: int) -> Steps[tuple[Array, Array]]:
    stream, shape = rows.card.compute, (rows.shard.info.rows, top)
    labels, distances = np.empty(shape, np.int32), np.empty(shape)

    def fetch(span: Span, _: DeviceArray, __: list[Record]) -> None:
        count = len(span.values)
        stream.download(launches.ranking["labels"][:count], labels[span.rows])
        stream.download(launches.ranking["distances"][:count], distances[span.rows])

    launches.place_frame(centroids)
    launches.begin(centroids)
    yield from launches.queue_pass(fetch)
    return labels, distances
