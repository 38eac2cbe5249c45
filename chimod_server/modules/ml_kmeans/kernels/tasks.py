"""The passes of Lloyd's loop. Each is a pure function of a shard and some centroids."""

from contextlib import closing
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.assigner import (
    NO_FUSION,
    Assigner,
    ClusterSums,
    Evaluation,
    FusedLimits,
)
from chimod_server.modules.ml_kmeans.kernels.choice import Distance, assigner_for
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array

ASSIGNER = "assigner"  # the key that a shard keeps it under


class _Kept:
    """A shard's assigner, and the centroids that its labels belong to."""

    def __init__(self) -> None:
        self.assigner: Assigner | None = None
        self.form: tuple[Distance, int] | None = None
        self.centroids: Array | None = None

    def take(self, shard: Shard, metric: Distance, first: Array) -> Assigner:
        """Until the caller sets `centroids` again, the assigner counts as spoilt by a pass cut short."""
        if self.assigner is None or self.centroids is None or self.form != (metric, len(first)):
            self.close()
            self.assigner, self.form = assigner_for(metric, shard, first, repeated=True), (metric, len(first))
        self.centroids = None
        return self.assigner

    def holds(self, metric: Distance, centroids: Array) -> bool:
        if self.centroids is None or self.form != (metric, len(centroids)):
            return False
        return self.centroids is centroids or np.array_equal(self.centroids, centroids)

    def close(self) -> None:
        if self.assigner is not None:
            self.assigner.close()
        self.assigner = self.centroids = None


def assigned(shard: Shard, metric: Distance, centroids: Array) -> Steps[Assigner]:
    """The shard's assigner, with the labels of these centroids. Free if the last pass was for them."""
    kept = shard.keep(ASSIGNER, _Kept)
    if not kept.holds(metric, centroids):
        yield from kept.take(shard, metric, centroids).assign(centroids)
        kept.centroids = centroids
    assert kept.assigner is not None
    return kept.assigner


@dataclass(frozen=True, slots=True)
class Assign:
    """Sum the clusters of `centroids`. Moves count from the labels of `previous`, or from no labels."""

    metric: Distance
    centroids: Array
    previous: Array | None
    fusion: FusedLimits = NO_FUSION  # for a shard that is alone

    commutes: ClassVar[bool] = True

    def run(self, shard: Shard) -> Steps[ClusterSums]:
        if self.previous is not None:
            yield from assigned(shard, self.metric, self.previous)
        kept = shard.keep(ASSIGNER, _Kept)
        fusion = self.fusion if shard.alone else NO_FUSION
        sums = yield from kept.take(shard, self.metric, self.centroids).assign(self.centroids, fusion)
        kept.centroids = sums.fused.centroids if sums.fused else self.centroids
        if self.previous is None and sums.fused:
            sums.fused.moves[0] = shard.info.rows
        elif self.previous is None:
            return sums._replace(moved=shard.info.rows, changed=np.ones_like(sums.changed))
        return sums

    def merge(self, first: ClusterSums, second: ClusterSums) -> ClusterSums:
        width = min(first.sums.shape[2], second.sums.shape[2])  # devices pad differently
        return ClusterSums(
            first.counts + second.counts,
            first.sums[:, :, :width] + second.sums[:, :, :width],
            None
            if first.mass is None or second.mass is None
            else first.mass[:, :, :1] + second.mass[:, :, :1],
            first.changed | second.changed,
            first.moved + second.moved,
            both_devices(first.device, second.device),
            first.scored + second.scored,
            first.rechecked + second.rechecked,
        )


@dataclass(frozen=True, slots=True)
class Evaluate:
    """Measure `centroids`."""

    metric: Distance
    centroids: Array
    labels: bool = False
    last: bool = False  # no pass follows, so nothing is made for one

    def run(self, shard: Shard) -> Steps[Evaluation]:
        kept = shard.keep(ASSIGNER, _Kept)
        if self.last and kept.assigner is None:
            with closing(assigner_for(self.metric, shard, self.centroids, repeated=False)) as assigner:
                return (yield from assigner.evaluate(self.centroids, self.labels))
        assigner = kept.take(shard, self.metric, self.centroids)
        measure = yield from assigner.evaluate(self.centroids, self.labels)
        kept.centroids = self.centroids
        return measure

    def merge(self, first: Evaluation, second: Evaluation) -> Evaluation:
        return Evaluation(
            first.objective + second.objective,
            first.counts + second.counts,
            _end_to_end(first.labels, second.labels),
            _end_to_end(first.distances, second.distances),
            both_devices(first.device, second.device),
        )


def _end_to_end(first: Array | None, second: Array | None) -> Array | None:
    return None if first is None or second is None else np.concatenate([first, second])


def both_devices(first: str, second: str) -> str:
    return "+".join(sorted({*first.split("+"), *second.split("+")}))
