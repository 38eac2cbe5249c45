"""A model that takes rows in order. Each joins its nearest cluster, and later moves only with its part."""

import math
from typing import Any, NamedTuple

import numpy as np

from chimod_server.modules.ml_kmeans import Metric
from chimod_server.modules.ml_partial_fit import kernels
from chimod_server.modules.ml_partial_fit.batch import Batch, Labeller
from chimod_server.modules.ml_partial_fit.summary import (
    PARTS,
    RECENT,
    opened,
    seal,
    stored_size,
    summary_in,
)
from chimod_server.numerics.csr_view import csr_view, weights_of
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block, Csr
from clio_client.contract.results import Prediction

GUIDE_AFTER = 1 / 32  # the share of all the weight that comes between two moves of the guides
FORGOTTEN = 1e-100  # a part that has decayed below this weight is empty


class Group(NamedTuple):
    """Some rows."""

    total: Array
    mass: float
    size: float


class Stream:
    def __init__(
        self, metric: Metric, centers: Array, counts: Array, masses: Array, stored: Array | None
    ) -> None:
        """`stored` is the summary that came with these centres, if any. No argument is changed."""
        self.metric, self.means = metric, np.array(centers, order="C")
        k, dims = centers.shape
        kept = opened(stored, self.means)
        self._stored = np.zeros(stored_size(k, dims)) if kept is None else kept
        self._summary = summary = summary_in(self._stored, k, dims)
        self._changed = np.full(k, kept is not None and metric.unit)  # means are shorter than unit centres
        self._lengths = np.empty((k, PARTS))
        self._guides: Labeller | None = None
        if kept is None:
            summary.guides[:] = centers
            summary.sums[:, 0] = summary.sums[:, RECENT] = summary.guides * masses[:, None]
            summary.masses[:, 0] = summary.masses[:, RECENT] = masses
            summary.counts[:, 0] = counts
            kernels.write_guides(summary.sums, summary.masses, summary.counts, summary.guides)

    def __reduce__(self) -> tuple[type[Stream], tuple[Any, ...]]:
        centers = self.centers()
        return Stream, (self.metric, centers, self.counts(), self.masses(), self.sealed(centers))

    def centers(self) -> Array:
        means = self._current_means().copy()
        return self.metric.valid(means, means) if self.metric.unit else means

    def counts(self) -> Array:
        return self._summary.counts.sum(axis=1).astype(np.int64)

    def masses(self) -> Array:
        masses = self._summary.masses
        total: Array = masses[:, 0] + masses[:, 1] + masses[:, 2]
        return total

    def sealed(self, centers: Array) -> Array:
        """The summary to store with these centres: the stream's own array, which its next update changes."""
        seal(self._stored, centers)
        return self._stored

    def _fade(self, decay: float) -> None:
        summary = self._summary
        for array in (summary.sums, summary.masses, summary.gains, summary.floors, summary.unguided):
            array *= decay
        gone = summary.masses < FORGOTTEN
        summary.sums[gone], summary.masses[gone] = 0, 0

    def update(self, batch: Batch, decay: float, threads: int) -> Steps[None]:
        if decay < 1:
            self._fade(decay)
        self._lengths.fill(kernels.UNKNOWN)
        later = np.zeros(len(self.means))  # about the weight that each cluster will gain from later chunks
        for chunk in batch.chunks[1:]:
            block = yield from batch.read(chunk)
            later += np.bincount((yield from self._label(block, threads)).labels, block.weights, len(later))
        for chunk in batch.chunks:
            block = yield from batch.read(chunk)
            found = yield from self._label(block, threads)
            if chunk.start:
                later = np.maximum(later - np.bincount(found.labels, block.weights, len(later)), 0)
            yield from self._absorb(block, found, later)
            self._guide()

    def _guide(self) -> None:
        summary = self._summary
        if summary.unguided[0] > GUIDE_AFTER * math.fsum(self.masses().tolist()):
            kernels.write_guides(summary.sums, summary.masses, summary.counts, summary.guides)
            summary.unguided[0], self._guides = 0, None

    def _label(self, block: Block, threads: int) -> Steps[Prediction]:
        form = block.values.dtype, isinstance(block.values, Csr)
        if self._guides is None or self._guides.form != form:
            self._guides = Labeller(self.metric, self._summary.guides, *form)
        found = Prediction(np.empty(len(block), np.int32), np.empty(len(block)))
        yield from self._guides.label(block.values, found.labels, found.distances, threads)
        return found

    def _absorb(self, block: Block, found: Prediction, later: Array) -> Steps[None]:
        rows, weights, labels, done = csr_view(block.values), weights_of(block), found.labels, 0
        while True:
            row = kernels.absorb(rows, weights, labels, done, self._summary, self._lengths, self._changed)
            if row == len(labels):
                return
            done = row + 1
            coming = later + np.bincount(labels[done:], weights[done:] if len(weights) else None, len(later))
            if changed := (yield from self._split(int(labels[row]), coming)):
                guides = self._summary.guides[changed]
                guides = self.metric.valid(guides, guides)
                kernels.relabel(rows, done, np.array(changed), guides, labels, found.distances)

    def _split(self, cluster: int, coming: Array) -> Steps[list[int]]:
        """Take the lighter half out, and make the cheapest join of all. Returns the clusters that changed.

        `coming` is the weight that each is about to gain: none is merged away because its rows come late.
        """
        summary = self._summary
        light = int(summary.masses[cluster, 1] <= summary.masses[cluster, 0])
        rest, half = self._part(cluster, 1 - light), self._part(cluster, light)
        self._fill(cluster, rest)
        means, masses = self._current_means(), self.masses() + coming
        masses[cluster] = rest.mass
        point = (half.total / half.mass).astype(means.dtype)
        home, cost = kernels.cheapest_partner(point, half.mass, means, masses, -1)
        if pair := (yield from self._cheaper_pair(cost, masses)):
            kept, freed = sorted(pair, key=lambda each: -masses[each])
            self._fill(kept, self._whole(kept), self._whole(freed))
            self._fill(freed, half)
        elif home == cluster:
            self._fill(cluster, rest, half)
            return []
        else:
            self._fill(home, self._whole(home), half)
        changed = sorted({cluster, *(pair or [home])})
        for each in changed:
            self._restart_guide(each)
        return changed

    def _cheaper_pair(self, limit: float, masses: Array) -> Steps[tuple[int, int] | None]:
        """The two clusters that cost least to merge, if that is below `limit`. Costs mostly grow with time,
        so one that is out of date can wait until it is the least."""
        floors, means = self._summary.floors, self.means
        while floors[first := int(floors.argmin())] < limit:
            second, cost = kernels.cheapest_partner(means[first], masses[first], means, masses, first)
            if cost <= floors[first]:
                return first, second
            floors[first] = min(cost, np.finfo(np.float64).max)
            yield None
        return None

    def _part(self, cluster: int, part: int) -> Group:
        summary = self._summary
        return Group(
            summary.sums[cluster, part].copy(), summary.masses[cluster, part], summary.counts[cluster, part]
        )

    def _whole(self, cluster: int) -> Group:
        sums, masses = self._summary.sums[cluster], self._summary.masses[cluster]
        count = self._summary.counts[cluster].sum()
        return Group(sums[0] + sums[1] + sums[2], masses[0] + masses[1] + masses[2], count)

    def _fill(self, cluster: int, *halves: Group) -> None:
        summary = self._summary
        summary.sums[cluster, :PARTS] = summary.masses[cluster, :PARTS] = summary.counts[cluster] = 0
        for part, half in enumerate(halves):
            summary.sums[cluster, part], summary.masses[cluster, part], summary.counts[cluster, part] = half
        self._changed[cluster], self._lengths[cluster], summary.claims[cluster] = True, kernels.UNKNOWN, 0

    def _restart_guide(self, cluster: int) -> None:
        summary, whole, one = self._summary, self._whole(cluster), slice(cluster, cluster + 1)
        summary.sums[cluster, RECENT], summary.masses[cluster, RECENT] = whole.total, whole.mass
        kernels.write_guides(summary.sums[one], summary.masses[one], summary.counts[one], summary.guides[one])
        summary.floors[cluster], self._guides = 0, None

    def _current_means(self) -> Array:
        kernels.write_means(self._summary.sums, self._summary.masses, self._changed, self.means)
        return self.means
