"""What an algorithm sees of its data."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol

from chimod_server.passes.resources import Resources
from chimod_server.passes.shard import Shard, Task
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array


class Rows(Protocol):
    """All the rows of a job, on one machine or many."""

    @property
    def info(self) -> RowsInfo: ...

    @property
    def resources(self) -> Resources:
        """Those of the machine that runs the fit itself."""

    def run[R](self, task: Task[R]) -> Steps[R]: ...

    def fetch(self, positions: Array) -> Steps[Array]:
        """The rows at these positions, dense, in the order given."""


def once[R](rows: Rows, work: Callable[[Shard], Steps[R]]) -> Steps[R]:
    """Run picklable work that needs a shard's threads but not its rows. The first shard does it all."""
    (result,) = yield from rows.run(_Once(work))
    return result


@dataclass(frozen=True, slots=True)
class _Once[R]:
    work: Callable[[Shard], Steps[R]]

    def run(self, shard: Shard) -> Steps[list[R]]:
        if shard.first_row:
            return []
        return [(yield from self.work(shard))]

    def merge(self, first: list[R], second: list[R]) -> list[R]:
        return first + second


@dataclass(frozen=True, slots=True)
class Forget:
    """Give back the memory of what the shards keep under `key`."""

    key: Hashable

    def run(self, shard: Shard) -> Steps[None]:
        yield from ()
        shard.forget(self.key)

    def merge(self, first: None, second: None) -> None:
        return None
