"""Greedy k-means++: draw a few rows by their distance from the centres, and keep the one that helps most."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.modules.ml_kmeans.kernels.runs import weights_of
from chimod_server.modules.ml_kmeans.kernels.seeder import measuring_type
from chimod_server.modules.ml_kmeans.kernels.seeding.chance import derived, draw_targets, race
from chimod_server.modules.ml_kmeans.kernels.seeding.greedy import (
    FINISHED,
    GAINS,
    MANY,
    decide,
    grow,
    new_contest,
    new_picks,
    scale_for,
)
from chimod_server.modules.ml_kmeans.kernels.seeding.panels import panel_seconds
from chimod_server.modules.ml_kmeans.metrics import Metric
from chimod_server.modules.ml_kmeans.seeding.passes import Locate, Sample, Trial
from chimod_server.modules.ml_kmeans.tasks import Forget
from chimod_server.passes.rows import Rows
from chimod_server.passes.shard import LONGEST_BLOCK, Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array
from clio_client.contract.results import Event

STAGE = "seeding"
BRIEF_PASS = 4e-4  # seconds: up to here, one thread with no Python between passes is the fastest
STATE_BYTES = 20  # of a row


def first_centre(rows: Rows, seed: int) -> Steps[Array]:
    drawn = yield from rows.run(Sample(derived(seed, 0), 1))
    return (yield from rows.fetch(drawn[:, 1].astype(np.int64)))


class Draws:
    """Passes that keep up with the centres, and draws of rows by their distance from them."""

    def __init__(self, rows: Rows, metric: Metric, seed: int) -> None:
        self._rows, self._metric, self._seed = rows, metric, seed
        self._key, self._step, self._scale = (STAGE, seed), 0, 0.0

    def trial(self, centres: Array, candidates: Array) -> Steps[tuple[int, int]]:
        """Returns what `decide` does."""
        self._step += 1
        self._trial = Trial(self._metric, self._key, self._step, centres, candidates, self._scale)
        self._outcomes = yield from self._rows.run(self._trial)
        totals, peaks, gains = zip(*self._outcomes.values(), strict=True)
        self._total, self._scale = sum(totals), scale_for(max(peaks), self._rows.info.rows)
        return decide(self._total, sum(gains[1:], gains[0]), self._trial.scale, self._scale, len(centres))

    def positions(self, count: int) -> Steps[Array]:
        targets = np.empty(count, np.int64)
        draw_targets(derived(self._seed, self._step), self._total, targets)
        return self._rows.run(Locate(self._trial, self._outcomes, targets))

    def end(self) -> Steps[None]:
        return self._rows.run(Forget(self._key))


def plus_plus(rows: Rows, metric: Metric, k: int, seed: int) -> Steps[Array]:
    """Fewer than k centres if there are no more distinct rows."""
    info = rows.info
    brief = metric.is_plain(info) and info.rows * panel_seconds(info.dims) <= BRIEF_PASS
    if brief and (found := (yield from rows.run(_AllAtOnce(k, seed)))) is not None:
        return found
    centres, count = np.empty((k, info.dims), info.dtype), 1
    centres[:1] = yield from first_centre(rows, seed)
    draws, candidates = Draws(rows, metric, seed), centres[:0]
    while count < k:
        best, wanted = yield from draws.trial(centres[:count], candidates)
        if best >= 0:
            centres[count] = candidates[best]
            count += 1
            yield Event(count, 0, stage=STAGE, total=k)
        if wanted == FINISHED or count == k:
            break
        candidates = (yield from rows.fetch((yield from draws.positions(wanted)))) if wanted else centres[:0]
    yield from draws.end()
    return centres[:count]


@dataclass(frozen=True, slots=True)
class _AllAtOnce:
    """The same centres from one compiled loop, or None unless all the rows are in one block."""

    k: int
    seed: int

    def run(self, shard: Shard) -> Steps[Array | None]:
        n, budget = shard.whole.rows, shard.resources.budget
        if shard.info.rows < n or shard.source.cut(0, n, n) < n or not budget.take(n * STATE_BYTES):
            return None
        try:
            return (yield from self._grown(shard))
        finally:
            budget.give(n * STATE_BYTES)

    def merge(self, first: Array | None, second: Array | None) -> Array | None:
        return second if first is None else first

    def _grown(self, shard: Shard) -> Steps[Array]:
        n, dims, dtype = shard.info.rows, shard.info.dims, measuring_type(shard.whole)
        centres, candidates = (np.empty((size, dims), shard.info.dtype) for size in (self.k, MANY))
        room = (
            new_contest(dims, dtype, MANY, self.k),
            np.full(n, math.inf, dtype),
            np.zeros(n, np.int32),
            np.empty(n, np.int64),
            new_picks(centres[0].nbytes),
            np.empty((2, GAINS), np.int64),
        )
        stride = int(LONGEST_BLOCK / 2 / (n * panel_seconds(dims)))
        step, count, drawn, scale = 0, 0, 0, 0.0
        while count < self.k and drawn != FINISHED:
            with shard.source.pin(0, n) as block:
                rows, weights = frozen(block.array), weights_of(block)
                if not count:
                    race(derived(self.seed, 0), 0, n, weights, first := np.full((1, 3), math.inf))
                    centres[0], count = rows[int(first[0, 1])], 1
                goal, at = min(count + stride, self.k), (step, count, drawn, scale)
                step, count, drawn, scale = grow(
                    rows, weights, self.seed, goal, at, centres, candidates, *room
                )
            yield Event(count, 0, stage=STAGE, total=self.k)
        return centres[:count]
