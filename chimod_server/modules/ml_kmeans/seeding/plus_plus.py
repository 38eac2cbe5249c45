"""Greedy k-means++: draw a few rows by their distance from the centres, and keep the one that helps most."""

import math
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.modules.ml_kmeans.kernels.cuda import cuda_seeder
from chimod_server.modules.ml_kmeans.kernels.seeder import measuring_type
from chimod_server.modules.ml_kmeans.kernels.seeding.greedy import FINISHED, decide, scale_for
from chimod_server.modules.ml_kmeans.kernels.seeding.growth import ROW_BYTES, grow, new_growth
from chimod_server.modules.ml_kmeans.kernels.seeding.panels import panel_seconds
from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from chimod_server.modules.ml_kmeans.seeding.passes import Locate, Trial
from chimod_server.numerics.csr_view import weights_of
from chimod_server.numerics.random import derived, draw_targets, reservoir_sample
from chimod_server.numerics.sampling import Sample
from chimod_server.passes.rows import Forget, Rows
from chimod_server.passes.shard import LONGEST_BLOCK, Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array
from clio_client.contract.results import Event

STAGE = "seeding"
BRIEF_PASS = 4e-4  # seconds on one core: up to here, a card would only add delay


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


def plus_plus(rows: Rows, metric: Metric, k: int, seed: int, given: Array | None = None) -> Steps[Array]:
    """The `given` centres come first. There are fewer than k if there are no more distinct rows."""
    info = rows.info
    if given is None:
        if metric.is_plain(info) and (found := (yield from rows.run(_AllAtOnce(k, seed)))) is not None:
            return found
        given = yield from first_centre(rows, seed)
    centres, count = np.empty((k, info.dims), info.dtype), len(given)
    centres[:count] = given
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
    """The same centres from a loop on the card, or a compiled one if a pass is one block. Otherwise None."""

    k: int
    seed: int

    def run(self, shard: Shard) -> Steps[Array | None]:
        n, budget = shard.whole.rows, shard.resources.budget
        seconds = n * panel_seconds(shard.info.dims)
        if shard.info.rows < n:
            return None
        if (seconds > BRIEF_PASS or shard.source.on_card) and (seeder := cuda_seeder(shard)):
            with closing(seeder):
                first = yield from first_centre(shard, self.seed)
                return (yield from seeder.grow(first, self.k, self.seed, self._progress))
        if seconds > LONGEST_BLOCK * shard.threads or not shard.at_hand or not budget.take(n * ROW_BYTES):
            return None
        try:
            return (yield from self._grown(shard, seconds))
        finally:
            budget.give(n * ROW_BYTES)

    def merge(self, first: Array | None, second: Array | None) -> Array | None:
        return second if first is None else first

    def _progress(self, count: int) -> Event:
        return Event(count, 0, stage=STAGE, total=self.k)

    def _grown(self, shard: Shard, seconds: float) -> Steps[Array]:
        n, team = shard.info.rows, shard.team(seconds)
        step, count, drawn, scale = 0, 0, 0, 0.0
        while count < self.k and drawn != FINISHED:
            with shard.source.pin(0, n) as block:
                rows, weights = frozen(block.array), weights_of(block)
                if not count:
                    room = new_growth(rows, self.k, measuring_type(shard.whole), team.size)
                    reservoir_sample(derived(self.seed, 0), 0, n, weights, first := np.full((1, 3), math.inf))
                    room.centres[0], count = rows[int(first[0, 1])], 1
                goal = min(count + 1 + int(shard.block_seconds * team.size / 2 / seconds), self.k)
                step, count, drawn, scale = grow(
                    team, rows, weights, self.seed, goal, (step, count, drawn, scale), room
                )
            yield self._progress(count)
        return room.centres[:count]
