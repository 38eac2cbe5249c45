"""Numbering new centroids after the old ones whose rows they have taken."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.choice import assigner_for
from chimod_server.modules.ml_kmeans.kernels.tasks import assigned
from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from chimod_server.passes.rows import Rows
from chimod_server.passes.shard import MOST_ROWS, Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array


def renumbered(rows: Rows, metric: Metric, old: Array, new: Array) -> Steps[Array]:
    """`new` in another order. The pairs of clusters that share most rows are matched first."""
    k, shared = len(new), (yield from rows.run(_SharedRows(metric, old, new)))
    successors, free = np.full(k, -1), np.ones(k, np.bool_)
    for pair in sorted(shared, key=lambda pair: (-shared[pair], pair)):
        before, after = divmod(pair, k)
        if successors[before] < 0 and free[after]:
            successors[before], free[after] = after, False
    successors[successors < 0] = np.flatnonzero(free)
    return new.take(successors, axis=0)


@dataclass(frozen=True, slots=True)
class _SharedRows:
    """How many rows have each pair of labels, by `old label * k + new label`."""

    metric: Metric
    old: Array
    new: Array

    def run(self, shard: Shard) -> Steps[Counter[int]]:
        shared: Counter[int] = Counter()
        after = yield from assigned(shard, self.metric, self.new)
        with closing(assigner_for(self.metric, shard, self.old, repeated=False)) as before:
            yield from before.assign(self.old)
            for start in range(0, shard.info.rows, MOST_ROWS):
                span = start, min(start + MOST_ROWS, shard.info.rows)
                pairs = before.labels(*span).astype(np.int64) * len(self.new) + after.labels(*span)
                distinct, counts = np.unique(pairs, return_counts=True)
                shared.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))
                yield None
        return shared

    def merge(self, first: Counter[int], second: Counter[int]) -> Counter[int]:
        return first + second
