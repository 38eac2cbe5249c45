"""A job on one worker: it holds the job's shards there, and runs passes on them."""

import asyncio
import pickle
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from copy import deepcopy
from time import monotonic
from typing import Any

from distributed import get_worker

from chimod_server.distributed.host import HostBudget, host_of
from chimod_server.distributed.limits import WorkerLimits
from chimod_server.distributed.stored_shard import StoredShard
from chimod_server.distributed.tree import Branch, Part, ask, merged, merged_replies, packed
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Block
from clio_client.errors import JobCancelledError

TURN_SECONDS = 0.05


class Agent:
    """A Dask actor, which Dask drops if the job's process goes away. Its coroutines are called remotely."""

    def __init__(self, limits: WorkerLimits, whole: RowsInfo) -> None:
        worker = get_worker()
        host = host_of(worker)
        self._rpc, self._turns = worker.rpc, host.turns
        self._shards = _Shards(HostBudget(host, limits), whole)
        self._passing = asyncio.Lock()
        self._serial = 0
        ending = weakref.finalize(self, worker.loop.add_callback, host.turns.submit, self._shards.close)
        ending.atexit = False

    def receive(self, rows: range, first_row: int, block: Block) -> None:
        """Add a block to a shard. For a task on this worker."""
        self._turns.submit(self._shards.append, rows, first_row, block).result()

    async def append(self, rows: range, first_row: int, block: Block) -> None:
        """The block is copied, because Dask's frames may not be aligned as kernels need."""
        await self._in_turn(lambda: self._shards.append(rows, first_row, deepcopy(block)))

    async def drop(self, rows: range) -> None:
        async with self._passing:
            await self._in_turn(lambda: self._shards.drop(rows))

    async def run(self, serial: int, task: bytes, branch: Branch) -> bytes:
        below = ask(self._rpc, branch.below, serial, task)
        own, others = await asyncio.gather(self._run_here(serial, task, branch.shards), below)
        if not others:
            return own
        return await self._in_turn(lambda: packed(merged_replies(pickle.loads(task), [own, *others])))

    async def close(self) -> None:
        await self._in_turn(self._shards.close)

    async def _run_here(self, serial: int, task: bytes, shards: list[range]) -> bytes:
        async with self._passing:  # a pass that is tried again may find its first try still running
            if serial < self._serial:
                raise JobCancelledError("a later pass has overtaken this one")
            self._serial = serial
            reply: Future[bytes] = Future()
            self._turns.submit(self._shards.advance, self._shards.steps(task, shards), reply)
            return await asyncio.wrap_future(reply)

    def _in_turn[T](self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._turns.submit(work))


class _Shards:
    """The part of an agent that runs in the host's turns."""

    def __init__(self, budget: HostBudget, whole: RowsInfo) -> None:
        self._budget, self._whole = budget, whole
        self._stored: dict[range, StoredShard] = {}
        self._pass: Steps[bytes] | None = None
        self._closed = False

    def append(self, rows: range, first_row: int, block: Block) -> None:
        self._check_open()
        if rows not in self._stored:
            self._stored[rows] = StoredShard(rows, self._whole, self._budget)
        self._stored[rows].append(first_row, block)

    def drop(self, rows: range) -> None:
        if stored := self._stored.pop(rows, None):
            stored.close()

    def advance(self, steps: Steps[bytes], reply: Future[bytes]) -> None:
        """One turn of a pass. It queues the next itself, so the thread does not sleep between them."""
        self._pass = steps
        self._budget.resources.deadline = deadline = monotonic() + TURN_SECONDS
        try:
            self._check_open()
            while monotonic() < deadline:
                next(steps)
        except StopIteration as stop:
            reply.set_result(stop.value)
        except Exception as error:
            reply.set_exception(error)
        else:
            self._budget.host.turns.submit(self.advance, steps, reply)

    def close(self) -> None:
        self._closed = True
        with closing(self._budget), ExitStack() as drops:
            for rows in self._stored:
                drops.callback(self.drop, rows)
            if self._pass:
                self._pass.close()

    def steps(self, packed_task: bytes, shards: list[range]) -> Steps[bytes]:
        task = pickle.loads(packed_task)
        parts: list[Part[Any]] = []
        for rows in shards:
            parts.append(Part(rows, (yield from task.run(self._stored[rows].shard))))
        return packed(merged(task, parts))

    def _check_open(self) -> None:
        if self._closed:
            raise JobCancelledError("the job has ended")
