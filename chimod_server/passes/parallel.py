"""Sharing work among a shard's threads."""

from collections.abc import Callable
from time import monotonic

from chimod_server.devices.cpu.thread_pool import together
from chimod_server.passes.shard import SHORTEST_BLOCK, Shard
from chimod_server.passes.steps import Steps


class ThreadMemory:
    """Memory for as many threads as can have `nbytes` each. The job was admitted with the first one's."""

    def __init__(self, shard: Shard, nbytes: int) -> None:
        self._budget, self._nbytes, self.threads = shard.resources.budget, nbytes, 1
        while self.threads < shard.threads and self._budget.take(nbytes):
            self.threads += 1

    def close(self) -> None:
        self._budget.give(self._nbytes * (self.threads - 1))
        self.threads = 1


def parallel_ranges(
    shard: Shard, work: Callable[[int, int], None], count: int, item_seconds: float
) -> Steps[None]:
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
        together(take_turn, min(shard.threads, -(-count // step)))
        yield None
