"""Sharing work among a shard's workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from chimod_server.devices.cpu.workers import together
from chimod_server.passes.shard import SHORTEST_BLOCK, Shard
from chimod_server.passes.steps import Steps


@contextmanager
def affordable_workers(shard: Shard, nbytes: int) -> Iterator[int]:
    """How many can have this much memory each. The job was admitted with the first one's."""
    budget, workers = shard.resources.budget, 1
    while workers < shard.workers and budget.take(nbytes):
        workers += 1
    try:
        yield workers
    finally:
        budget.give(nbytes * (workers - 1))


def spread(shard: Shard, work: Callable[[int, int], None], count: int, item_seconds: float) -> Steps[None]:
    """Call `work(start, stop)` on ranges that cover `count` items, in turns as a scan is."""
    step = max(1, int(SHORTEST_BLOCK / item_seconds))
    if count <= 1.5 * step:
        return work(0, count)
    starts, left = iter(range(0, count, step)), True

    def take_turn(_: int) -> None:
        nonlocal left
        for start in starts:
            work(start, min(start + step, count))
            if monotonic() >= shard.resources.deadline:
                return
        left = False

    while left:
        together(take_turn, min(shard.workers, -(-count // step)))
        yield None
