"""Rows spread over shards that behave as badly as the `Rows` protocol allows."""

import pickle
from functools import reduce
from itertools import pairwise

import numpy as np

from chimod_server.module import FitContext
from chimod_server.modules.ml_kmeans import MODULE
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.resources import FixedBudget, Resources
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Checkpoint, finish
from clio_client.contract.inputs import in_place
from clio_client.contract.params import KMeansParams
from tests.chimod_server.modules.ml_kmeans.cases import shard_of


class SmallBlocks(ArraySource):
    def cut(self, start, want, most):
        return start + min(want, 37)


class Scattered:
    """Uneven shards of small blocks, one with no memory to spare. They lose state and repeat tasks."""

    def __init__(self, rows, weights=None):
        values, weights = in_place(rows, weights)
        self._whole = shard_of(values, weights)
        self.info, self._chance, self._shards = self._whole.info, np.random.default_rng(0), []
        self.resources = Resources(FixedBudget(0), threads=1)
        for start, stop in pairwise([0, len(values) // 5, len(values) // 2, len(values)]):
            resources = Resources(FixedBudget(1 << 30 if start else 0))
            source = SmallBlocks(
                values[start:stop], None if weights is None else weights[start:stop], resources
            )
            self._shards.append(Shard(source, resources, start, self.info))

    def run(self, task):
        task, parts = pickle.loads(pickle.dumps(task)), []
        for shard in self._shards:
            if (luck := self._chance.random()) < 0.1:
                shard.close()
            elif luck < 0.2:
                yield from task.run(shard)
            parts.append(pickle.loads(pickle.dumps((yield from task.run(shard)))))
        return reduce(task.merge, parts)

    def fetch(self, positions):
        return self._whole.fetch(positions)

    def close(self):
        for shard in self._shards:
            shard.close()


def together(rows, weights=None):
    return shard_of(*in_place(rows, weights))


def run(rows, resume=(), seed=0, **options):
    """The result, and the events and checkpoints on the way to it. Closes `rows`."""
    params, steps = KMeansParams(**options).for_array(), []
    MODULE().admit(rows.info, params)

    def recorded():
        fit = MODULE().fit(rows, params, FitContext(seed, labels=True, resume=dict(resume)))
        try:
            while True:
                steps.append(next(fit))
                yield
        except StopIteration as stop:
            return stop.value

    try:
        return finish(recorded()), [step for step in steps if step is not None]
    finally:
        rows.close()


def checkpoints(steps):
    return [step.arrays for step in steps if isinstance(step, Checkpoint)]


def bits(result):
    arrays = result.centers, result.counts, result.labels, result.distances
    return *(array.tobytes() for array in arrays), result.objective, result.iterations, result.stop_reason
