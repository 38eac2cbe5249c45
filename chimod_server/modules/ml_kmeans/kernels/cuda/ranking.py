"""Each row's few nearest centroids, on a card."""

import numpy as np

from chimod_server.devices.cuda.answers import Answers
from chimod_server.modules.ml_kmeans.kernels.cuda.launches import Launches
from chimod_server.modules.ml_kmeans.kernels.cuda.resident import ResidentCentroids
from chimod_server.passes.device_rows import DeviceRows
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array


def ranked(
    rows: DeviceRows, centroids: Array, top: int, resident: ResidentCentroids | None
) -> Steps[tuple[Array, Array]]:
    """Labels and squared distances, (rows, top).

    A first label is -1 where the filter could not tell. The arrays are then NumPy's, for the host to fill.
    """
    with rows.allocating() as space:
        launches = Launches(rows, space, len(centroids), repeated=False, resident=resident, top=top)
    try:
        return (yield from rows.in_turns(_ranked(rows, launches, centroids, top)))
    finally:
        rows.card.release(space)


def _ranked(rows: DeviceRows, launches: Launches, centroids: Array, top: int) -> Steps[tuple[Array, Array]]:
    answers = Answers(rows.card, rows.shard.source.on_card, rows.shard.info.rows, top)
    launches.place_frame(centroids)
    launches.begin(centroids)
    yield from launches.queue_pass(lambda span, *_: answers.put(span.rows, **launches.ranking))
    labels, distances = answers.labels, answers.distances
    if launches.report.fetch()["undecided"][0]:
        return np.asarray(labels), np.asarray(distances)
    return labels, distances
