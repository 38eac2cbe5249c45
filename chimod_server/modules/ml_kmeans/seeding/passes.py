"""The passes of seeding. Each names the centres so far, from which a shard can rebuild what it has lost."""

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.cuda import cuda_seeder
from chimod_server.modules.ml_kmeans.kernels.seeder import Outcome, Seeder
from chimod_server.modules.ml_kmeans.kernels.seeding.seeder import CpuSeeder
from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from chimod_server.numerics.csr_view import weights_of
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

WEIGHT_SECONDS = 2e-9  # to look at a row's weight

type Outcomes = dict[int, Outcome]  # by each shard's first row


def _cpu_seeder(shard: Shard, metric: Metric) -> CpuSeeder:
    return CpuSeeder(
        shard, None if metric.is_plain(shard.info) else partial(metric.exact_distances, info=shard.whole)
    )


def _new_seeder(shard: Shard, metric: Metric) -> Seeder:
    on_card = cuda_seeder(shard) if metric.squared else None
    return on_card or _cpu_seeder(shard, metric)


class _Kept:
    def __init__(self, shard: Shard, metric: Metric) -> None:
        self.seeder = _new_seeder(shard, metric)
        self.step: int | None = None  # of the last trial that it finished

    def close(self) -> None:
        self.seeder.close()


@dataclass(frozen=True, slots=True)
class Trial:
    """One pass of a seeding. Its state is kept under `key` until that is forgotten."""

    metric: Metric
    key: tuple[str, int]
    step: int
    centres: Array
    candidates: Array
    scale: float

    def kept(self, shard: Shard) -> _Kept:
        return shard.keep(self.key, lambda: _Kept(shard, self.metric))

    def run(self, shard: Shard) -> Steps[Outcomes]:
        kept = self.kept(shard)
        kept.step = None
        outcome = yield from kept.seeder.trial(self.centres, self.candidates, self.scale)
        kept.step = self.step
        return {shard.first_row: outcome} if shard.info.rows else {}

    def merge(self, first: Outcomes, second: Outcomes) -> Outcomes:
        return first | second


@dataclass(frozen=True, slots=True)
class Locate:
    """The positions of the rows at these running totals of a trial, as a sum over the shards."""

    trial: Trial
    outcomes: Outcomes
    targets: Array

    def run(self, shard: Shard) -> Steps[Array]:
        found = np.zeros_like(self.targets)
        if not shard.info.rows:
            return found
        before = sum(outcome.total for row, outcome in self.outcomes.items() if row < shard.first_row)
        local = self.targets - before
        mine = (local >= 0) & (local < self.outcomes[shard.first_row].total)
        if self.trial.kept(shard).step != self.trial.step:
            yield from self.trial.run(shard)
        found[mine] = shard.first_row + self.trial.kept(shard).seeder.locate(local[mine])
        return found

    def merge(self, first: Array, second: Array) -> Array:
        both: Array = first + second
        return both


@dataclass(frozen=True, slots=True)
class Farthest:
    """The greatest distance from a row to its nearest centre, and minus that row's position."""

    metric: Metric
    key: tuple[str, int]
    centres: Array

    def run(self, shard: Shard) -> Steps[tuple[float, int]]:
        return shard.keep(self.key, lambda: _cpu_seeder(shard, self.metric)).farthest(self.centres)

    def merge(self, first: tuple[float, int], second: tuple[float, int]) -> tuple[float, int]:
        return max(first, second)


@dataclass(frozen=True, slots=True)
class FirstWeighted:
    """The positions of the first `count` rows that have weight."""

    count: int

    def run(self, shard: Shard) -> Steps[Array]:
        found = [np.empty(0, np.int64)] * shard.threads

        def visit(block: Block, start: int, thread: int) -> None:
            positions = shard.first_row + start + np.flatnonzero(weights_of(block))[: self.count]
            found[thread] = self.merge(found[thread], positions)

        yield from shard.scan(visit, WEIGHT_SECONDS)
        return reduce(self.merge, found)

    def merge(self, first: Array, second: Array) -> Array:
        return np.union1d(first, second)[: self.count]
