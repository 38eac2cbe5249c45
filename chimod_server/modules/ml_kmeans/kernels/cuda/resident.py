"""A model's centroids, which the card keeps from one prediction to the next."""

import weakref
from contextlib import closing
from dataclasses import replace
from itertools import count

from chimod_server.devices.cuda.arrays import DeviceArray
from chimod_server.devices.cuda.card import Card
from chimod_server.modules.ml_kmeans.kernels.cuda import frame
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.device_rows import DeviceRows
from chimod_server.passes.resources import Resources
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import finish
from clio_client.contract.blocks import Array

_numbers = count()


class ResidentCentroids:
    """They are cached as a dataset's pages are: within the tenant's quota, and until the room is needed."""

    def __init__(self, centroids: Array) -> None:
        self._source = ArraySource(centroids, None, Resources(threads=1))
        self._name = f"centroids {next(_numbers)}"
        self._source.cache_key = (self._name,)
        self._cards: weakref.WeakSet[Card] = weakref.WeakSet()
        self.placed = frame.place(centroids, self._source.info.values.largest)

    def load(self, beside: DeviceRows, to: DeviceArray) -> None:
        """Queue a copy into a job's own array, as the cached one may be evicted between its turns."""
        card, resources = beside.card, replace(beside.shard.resources, threads=1)
        if card not in self._cards:
            self._cards.add(card)
            weakref.finalize(self, card.arena.unwanted.put, self._name)
        with closing(DeviceRows(Shard(self._source, resources), card)) as rows:
            finish(rows.scan(lambda span: card.compute.copy(to[span.rows], span.values), len(to)))
