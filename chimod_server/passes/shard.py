"""The rows that one machine holds for one job, with that job's caches.

A job reaches the cores in two ways. A *team* shares one call of a kernel, and its helpers run no Python:
`Shard.team` and `scan_in_team`. Or each thread of a pool runs Python on pieces of its own: `scan`, and
`parallel_ranges` for things other than rows.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from time import monotonic
from typing import Any, Protocol, runtime_checkable

import numpy as np

from chimod_server.devices.cpu.team import Team
from chimod_server.devices.cpu.thread_pool import thread_limit, together
from chimod_server.passes.resources import Resources
from chimod_server.passes.source import RowsInfo, Source
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block, Csr

# Seconds of work in a block: enough to hide the Python around it, little enough to stop soon when asked.
SHORTEST_BLOCK = 4e-4
LONGEST_BLOCK = 8e-3
MOST_ROWS = 1 << 18  # in a block, which bounds what a visit allocates for it
SHORTEST_SHARE = 6e-5  # less than this is not worth waking a thread for
LINE_ROWS = 16  # a block of a multiple of these keeps per-row state on cache lines
NO_SCRAP = 1.25  # a block grows by up to this factor if it then takes all the rows that are left


class Closeable(Protocol):
    def close(self) -> None: ...


# Called with a block, the shard's row at which it starts, and the number of the thread.
Visit = Callable[[Block, int, int], None]
TeamVisit = Callable[[Block, int, Team], None]


class Shard:
    """The `Rows` of a job on one machine, and what a `Task` runs on."""

    def __init__(
        self, source: Source, resources: Resources, first_row: int = 0, whole: RowsInfo | None = None
    ) -> None:
        self.source = source
        self.resources = resources
        self.info = source.info
        self.first_row = first_row  # the position of this shard among all the job's rows
        self.whole = whole or source.info
        self.threads = max(1, min(resources.threads, thread_limit.get()))
        self.workers = self.threads  # its name in release 0.1.0, which other packages' modules use
        self._kept: dict[Hashable, Any] = {}

    def run[R](self, task: Task[R]) -> Steps[R]:
        return task.run(self)

    @property
    def alone(self) -> bool:
        """Whether the job has no other shard."""
        return self.whole is self.info

    @property
    def at_hand(self) -> bool:
        """Whether all the rows can be pinned as one block, with nothing to read or convert."""
        rows = self.info.rows
        return self.source.cut(0, rows, rows) == rows

    @property
    def block_seconds(self) -> float:
        """How long a kernel that starts now may run."""
        return min(max(self.resources.deadline - monotonic(), SHORTEST_BLOCK), LONGEST_BLOCK)

    def team(self, seconds: float, threads: int | None = None) -> Team:
        return self.resources.team(seconds, threads)

    def scan_in_team(
        self, visit: TeamVisit, row_seconds: float, threads: int | None = None, spilled: bool = False
    ) -> Steps[None]:
        """A `scan` for a kernel that takes a team. `spilled`: its visits read per-row state from a file."""
        # Reading is Python's work, so each thread takes blocks of its own, if there is room for them.
        if spilled or not (self.at_hand or self.source.max_pins == 1):
            yield from self.scan(
                lambda block, start, thread: visit(block, start, Team(thread)), row_seconds, threads
            )
            return
        rows, start = self.info.rows, 0
        team = self.team(rows * row_seconds, threads)
        row_seconds /= team.size
        while start < rows:
            want = (int(self.block_seconds / row_seconds) // LINE_ROWS + team.size) * LINE_ROWS
            if rows - start < NO_SCRAP * want:
                want = rows - start
            stop = self.source.cut(start, want, want)
            with self.source.pin(start, stop) as block:
                visit(block, start, team)
            start = stop
            if monotonic() >= self.resources.deadline:
                yield None

    def scan(self, visit: Visit, row_seconds: float, threads: int | None = None) -> Steps[None]:
        """Visit every row once, in blocks of any size and in any order.

        `row_seconds` estimates the most that one row costs one core.
        """
        cursor = _Cursor(self, row_seconds, min(threads or self.threads, self.source.max_pins))

        def work(thread: int) -> None:
            try:
                while span := cursor.advance():
                    with self.source.pin(*span) as block:
                        visit(block, span[0], thread)
                    if monotonic() >= self.resources.deadline:
                        break
            except BaseException:
                cursor.abandon()
                raise

        while cursor.at < self.info.rows:
            together(work, cursor.threads)
            yield None

    def fetch(self, positions: Array) -> Steps[Array]:
        if (taken := self.source.take(positions)) is not None:
            return taken
        order = np.argsort(positions, kind="stable")
        wanted = positions[order]
        out = np.zeros((len(wanted), self.info.dims), self.info.dtype)
        for run, start, stop in self.runs_of(wanted):
            with self.source.pin(start, stop) as block:
                values, picks = block.values, wanted[run] - start
                if isinstance(values, Csr):
                    for slot, low, high in zip(
                        order[run], values.indptr[picks], values.indptr[picks + 1], strict=True
                    ):
                        out[slot, values.indices[low:high]] = values.data[low:high]
                else:
                    out[order[run]] = values[picks]
            if monotonic() >= self.resources.deadline:
                yield None
        return out

    def runs_of(self, positions: Array) -> Iterator[tuple[slice, int, int]]:
        """Ascending positions in runs that can be pinned together, each with the rows to pin."""
        done = 0
        while done < len(positions):
            start = int(positions[done])
            span = int(positions[-1]) + 1 - start
            reach = int(positions.searchsorted(self.source.cut(start, span, span)))
            yield slice(done, reach), start, int(positions[reach - 1]) + 1
            done = reach

    def keep[C: Closeable](self, key: Hashable, make: Callable[[], C]) -> C:
        """State that lasts from pass to pass. It is only a cache: a task must be able to rebuild it."""
        if key not in self._kept:
            self._kept[key] = make()
        kept: C = self._kept[key]
        return kept

    def forget(self, key: Hashable) -> None:
        if key in self._kept:
            self._kept.pop(key).close()

    def close(self) -> None:
        for key in reversed(list(self._kept)):
            self.forget(key)


class _Cursor:
    """Hands out blocks that shrink towards the end of the rows or of the turn, so threads finish together."""

    def __init__(self, shard: Shard, row_seconds: float, threads: int) -> None:
        self._shard, self._row_seconds = shard, row_seconds
        rows = shard.info.rows
        self.threads = max(1, min(threads, int(rows * row_seconds / SHORTEST_SHARE)))
        self._least = max(16, min(int(SHORTEST_BLOCK / row_seconds), -(-rows // self.threads)))
        self._most = max(64, min(int(LONGEST_BLOCK / row_seconds), MOST_ROWS))
        self._lock = threading.Lock()
        self.at = 0

    def advance(self) -> tuple[int, int] | None:
        with self._lock:
            start, left = self.at, self._shard.info.rows - self.at
            if not left:
                return None
            share = left if self.threads == 1 else left / (1.5 * self.threads)
            in_turn = (self._shard.resources.deadline - monotonic()) / self._row_seconds
            want = int(max(self._least, min(share, in_turn, self._most)))
            if left < NO_SCRAP * want:
                want = left
            self.at = self._shard.source.cut(start, min(want, self._most), min(self._most, left))
            return start, self.at

    def abandon(self) -> None:
        with self._lock:
            self.at = self._shard.info.rows


class Task[R](Protocol):
    """One pass: a picklable, pure function of a shard's rows, whose partial results can be merged."""

    def run(self, shard: Shard) -> Steps[R]: ...

    def merge(self, first: R, second: R) -> R:
        """Join the results of two neighbouring runs of rows, without changing either."""


@runtime_checkable
class MayCommute(Protocol):
    """A task may say that its results merge in any order, and so send less between workers."""

    @property
    def commutes(self) -> bool: ...


def commutes(task: Task[Any]) -> bool:
    return isinstance(task, MayCommute) and task.commutes
