"""A model that takes rows in order. Each joins its nearest cluster, and later moves only with its part."""

from typing import Any

import numpy as np

from chimod_server.modules.ml_kmeans import Metric
from chimod_server.modules.ml_partial_fit import kernels
from chimod_server.modules.ml_partial_fit.batch import Batch, Labeller
from chimod_server.modules.ml_partial_fit.summary import (
    PARTS,
    RECENT,
    UNKNOWN,
    Chunk,
    Workspace,
    opened,
    seal,
    stored_size,
    summary_in,
)
from chimod_server.numerics.csr_view import csr_view, weights_of
from chimod_server.passes.resources import Resources
from chimod_server.passes.steps import Steps
from chimod_server.passes.validation import validate
from clio_client.contract.blocks import Array, Block, Csr

FORGOTTEN = 1e-100  # a part that has decayed below this weight is empty
STEP_VALUES = 1 << 22  # that splits may read between two chances to yield
BYTE_SECONDS = 4e-11  # to check one of a batch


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
        self._work = Workspace(
            means=self.means,
            changed=np.full(k, kept is not None and metric.unit),  # means are shorter than unit centres
            lengths=np.empty((k, PARTS)),
            later=np.empty(k),
            expected=np.empty(k),
            point=np.empty(dims, centers.dtype),
            stale=np.zeros(1, np.bool_),
            unit=np.array(int(metric.unit)),
        )
        self._guides: Labeller | None = None
        if kept is None:
            summary.guides[:] = centers
            summary.sums[:, 0] = summary.sums[:, RECENT] = summary.guides * masses[:, None]
            summary.masses[:, 0] = summary.masses[:, RECENT] = masses
            summary.counts[:, 0] = counts
            kernels.write_guides(summary)

    def __reduce__(self) -> tuple[type[Stream], tuple[Any, ...]]:
        centers = self.centers()
        return Stream, (self.metric, centers, self.counts(), self.masses(), self.sealed(centers))

    def centers(self) -> Array:
        kernels.write_means(self._summary, self._work)
        means = self.means.copy()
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

    def batch_of(self, block: Block, threads: int) -> Batch:
        team = Resources(threads=threads).team(block.nbytes * BYTE_SECONDS)
        return Batch(block, validate(block, team=team), self.metric, self.means)

    def _fade(self, decay: float) -> None:
        summary = self._summary
        for array in (summary.sums, summary.masses, summary.gains, summary.floors, summary.unguided):
            array *= decay
        gone = summary.masses < FORGOTTEN
        summary.sums[gone], summary.masses[gone] = 0, 0

    def update(self, batch: Batch, decay: float, threads: int) -> Steps[None]:
        if decay < 1:
            self._fade(decay)
        later = self._work.later
        later.fill(0)
        self._work.lengths.fill(UNKNOWN)
        for span in batch.chunks[1:]:
            block = yield from batch.read(span)
            labels, _ = yield from self._label(block, threads)
            later += np.bincount(labels, block.weights, len(later))
        for span in batch.chunks:
            block = yield from batch.read(span)
            labels, squares = yield from self._label(block, threads)
            if span.start:
                np.maximum(later - np.bincount(labels, block.weights, len(later)), 0, out=later)
            data, columns, starts, sparse = csr_view(block.values)
            chunk = Chunk(data, columns, starts, np.array(sparse), weights_of(block), labels, squares)
            yield from self._absorb(chunk)

    def _label(self, block: Block, threads: int) -> Steps[tuple[Array, Array]]:
        form, stale = (block.values.dtype, isinstance(block.values, Csr)), self._work.stale
        if self._guides is None or self._guides.form != form or stale[0]:
            self._guides, stale[0] = Labeller(self.metric, self._summary.guides, *form), False
        labels, squares = np.empty(len(block), np.int32), np.empty(len(block))
        yield from self._guides.label(block.values, labels, squares, threads)
        return labels, squares

    def _absorb(self, chunk: Chunk) -> Steps[None]:
        done, splitting = 0, False
        while splitting or done < len(chunk.labels):
            done, splitting = kernels.absorb(self._summary, self._work, chunk, done, splitting, STEP_VALUES)
            yield None
