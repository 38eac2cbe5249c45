"""Medians by selection, for dense rows that one machine can hold. Only what has changed is read again."""

import math

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.devices.cpu.lanes import LANES
from chimod_server.devices.cpu.memory import aligned
from chimod_server.modules.ml_kmeans.kernels.assigner import Assigner
from chimod_server.modules.ml_kmeans.kernels.median.pools import (
    AHEAD,
    Data,
    Members,
    Pools,
    group,
    update_strips,
)
from chimod_server.passes.parallel import parallel_ranges
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import Magnitudes
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

LABEL_SECONDS = 3e-9  # to see whether a row has moved
ITEM_SECONDS, ROW_SECONDS = 3e-7, 6e-9  # for a strip of a cluster's columns, and each row that it reads
POOLED_ROWS = 2048  # a strip of fewer rows stays in cache, and is searched faster than it is pooled
SAMPLE_ROWS = 384, 2048
SAMPLE_ERRORS = 4.4  # a bracket reaches this many standard errors of a sample's median each way
POOL_ROOM = 2.0  # times what a new pool holds
EVERY_ROW = np.empty(0, np.int32)


def selector_bytes(rows: int, k: int, dims: int) -> int:
    """The most that a selector needs, but for the entries of its pools."""
    return 48 * rows + 64 * k * (dims + LANES)


class Selector:
    def __init__(self, shard: Shard, rows: Block, first: Array) -> None:
        self._shard, self._taken = shard, 0
        self.k = k = len(first)
        self._strips = -(-first.shape[1] // LANES)
        weights, self._rounded = _whole_weights(rows.weights, shard.info.weights)
        self._data = Data(frozen(rows.array), weights, np.zeros(k, np.int64), np.zeros(k, np.int64))
        self._labels, self._order = np.zeros(len(rows), np.int32), np.zeros(len(rows) + AHEAD + 1, np.int32)
        self._counts = np.zeros(k, np.int64)
        self._medians = first.copy()
        self._pools: Pools | None = None
        self._planned = self._counts  # the sizes that the pools were laid out for
        self.sound = True  # False while an update is under way, and so after one that was cut short

    def update(self, assigner: Assigner) -> Steps[Array]:
        """The medians under the assigner's labels, to read only; NaN where rounded weights cannot decide."""
        self.sound = False
        rows, old = yield from self._relabel(assigner)
        new = self._labels[rows]
        gained, lost = (np.bincount(labels, minlength=self.k) for labels in (new, old))
        self._reweigh(rows, old, new, gained - lost)
        pending = np.repeat((gained + lost > 0) | (self._pools is None), self._strips)
        pools = self._lay_out()

        ready = pools.ready.reshape(self.k, -1)
        ready[4 * (gained + lost) > self._counts] = False  # a new pool is as quick, and better centred
        if (pending & pools.ready).any():
            joined, left = _grouped(new, rows, gained), _grouped(old, rows, lost)
            yield from self._run(pending & pools.ready, joined, left, gained + lost + self._counts // 8)
        pending &= ~pools.ready & np.repeat(self._counts > 0, self._strips)
        if pending.any():
            sizes = self._counts * pending.reshape(self.k, -1).any(axis=1)
            members = _grouped(self._labels, EVERY_ROW, sizes, self._order)
            yield from self._run(pending, members, members, sizes)
        self.sound = True
        return self._medians

    def close(self) -> None:
        self._shard.resources.budget.give(self._taken)
        self._pools, self._taken = None, 0

    def _relabel(self, assigner: Assigner) -> Steps[tuple[Array, Array]]:
        """Take the new labels. Return the rows that have moved and their old labels: none the first time."""
        moves = {-1: (EVERY_ROW, EVERY_ROW)}

        def compare(start: int, stop: int) -> None:
            old, new = self._labels[start:stop], assigner.labels(start, stop)
            if self._pools is not None:
                moved = np.flatnonzero(old != new)
                moves[start] = (moved + start).astype(np.int32), old[moved]
            old[:] = new

        yield from parallel_ranges(self._shard, compare, len(self._labels), LABEL_SECONDS)
        rows, old = zip(*(moves[start] for start in sorted(moves)), strict=True)
        return np.concatenate(rows), np.concatenate(old)

    def _reweigh(self, rows: Array, old: Array, new: Array, growth: Array) -> None:
        first, (_, weights, masses, slacks) = self._pools is None, self._data
        self._counts = np.bincount(self._labels, minlength=self.k) if first else self._counts + growth
        if not len(weights):
            masses[:] = self._counts
        elif first:
            np.add.at(masses, self._labels, weights)
        else:
            np.add.at(masses, new, weights[rows])
            np.subtract.at(masses, old, weights[rows])
        slacks[:] = self._counts * self._rounded

    def _lay_out(self) -> Pools:
        """Share out the pools' entries anew if a cluster has outgrown its part, which empties them all."""
        counts, pools, (rows, weights, _, _) = self._counts, self._pools, self._data
        if pools is not None and (counts <= 1.3 * np.maximum(self._planned, POOLED_ROWS)).all():
            return pools
        samples = np.clip(counts // 16, *SAMPLE_ROWS)
        shares = SAMPLE_ERRORS * 0.5 / np.sqrt(samples)
        sizes = (counts >= POOLED_ROWS) * (POOL_ROOM * 2 * shares * counts).astype(np.int64)
        if pools is not None and sizes.sum() <= pools.values.shape[1]:
            entries = pools.values, pools.weights
        else:
            self.close()
            room = int(sizes.sum() * 1.25)
            nbytes = self._strips * room * LANES * (rows.itemsize + weights.itemsize)
            granted = self._shard.resources.budget.take(nbytes)
            self._taken, sizes = nbytes * granted, sizes * granted
            shape = self._strips, room * granted, LANES
            entries = aligned(shape, rows.dtype), aligned(shape, weights.dtype)
        items = self.k * self._strips
        ends = np.zeros((items, 2, LANES), rows.dtype)
        totals = np.zeros((items, 4, LANES), np.int64 if len(weights) else np.int32)
        self._planned = counts
        self._pools = Pools(
            *entries, _starts(sizes), samples, shares, ends, totals, np.zeros(items, np.bool_)
        )
        return self._pools

    def _run(self, wanted: Array, joined: Members, left: Members, rows_read: Array) -> Steps[None]:
        items, pools = np.flatnonzero(wanted), self._pools
        assert pools is not None

        def work(start: int, stop: int) -> None:
            scratch, found = np.empty(4 + LANES, np.int64), np.zeros((2, LANES), self._medians.dtype)
            update_strips(
                self._data,
                pools,
                items[start:stop],
                joined,
                left,
                joined is left,
                scratch,
                found,
                self._medians,
            )

        return parallel_ranges(
            self._shard,
            work,
            len(items),
            ITEM_SECONDS + ROW_SECONDS * float(rows_read[items // self._strips].mean()),
        )


def _starts(sizes: Array) -> Array:
    return np.concatenate([[0], np.cumsum(sizes)])


def _grouped(labels: Array, rows: Array, sizes: Array, out: Array | None = None) -> Members:
    """Clusters whose size is given as zero are left out: their rows all land on one spare place."""
    starts = _starts(sizes)
    out = np.zeros(starts[-1] + AHEAD + 1, np.int32) if out is None else out
    group(labels, rows, np.where(sizes > 0, starts[:-1], starts[-1]), np.sign(sizes), out)
    return Members(out, starts)


def _whole_weights(weights: Array | None, magnitudes: Magnitudes | None) -> tuple[Array, bool]:
    """Whole numbers in the weights' proportions, whose sum fits int64; and whether they had to be rounded."""
    if weights is None or magnitudes is None:
        return np.empty(0, np.int8), False
    if magnitudes.smallest == magnitudes.largest:
        return (weights > 0).astype(np.int64), False
    shift = 61 - len(weights).bit_length() - math.frexp(magnitudes.largest)[1]
    whole = np.rint(np.ldexp(weights, shift))
    return whole.astype(np.int64), not np.array_equal(np.ldexp(whole, -shift), weights)
