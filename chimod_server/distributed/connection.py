"""A job's waits for Dask. Each can be cancelled, and ends if the scheduler or a needed worker is lost."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from time import monotonic
from typing import Any

from distributed import Client
from distributed.comm import CommClosedError

from chimod_server.distributed.tree import WorkerLostError
from chimod_server.passes.steps import Steps
from clio_client.errors import ClioError, UnavailableError

type Failure = Callable[[Exception], ClioError]

POLL_SECONDS = 0.02  # between yields
WATCH_SECONDS = 0.25  # between asking the scheduler for its workers
MOST_LOSSES = 5  # in a row; past this the work itself is probably what kills the workers
SCHEDULER_LOST = "the connection to the Dask scheduler was lost or closed"


class Connection:
    def __init__(self, client: Client, timeout: float, free_cores: Callable[[], None]) -> None:
        """`free_cores` is called before each wait: until its next yield, the job has no use for the cores."""
        self.client, self._timeout, self._free_cores = client, timeout, free_cores
        self._workers: list[str] | None = None
        self._silence = 0.0  # seconds of waiting since the scheduler last answered
        self._without_workers = 0.0  # and since it last had a worker
        self._watcher = self.start(self._watch)

    def start[T](self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        """Run on the client's event loop, where the client's methods return awaitables."""

        async def run() -> T:
            try:
                return await work()
            except CommClosedError as error:
                raise UnavailableError(SCHEDULER_LOST) from error

        self._check_scheduler()
        return asyncio.run_coroutine_threadsafe(run(), self.client.loop.asyncio_loop)

    def wait[T](self, future: Future[T], needs: Collection[str] = ()) -> Steps[T]:
        """`needs` are the workers without which it may never end."""
        try:
            while not (yield from self.pause(future)):
                if lost := set(needs).difference(self._workers or ()):
                    raise WorkerLostError(min(lost))
            return future.result()
        finally:
            future.cancel()

    def gather(self, futures: Iterable[Any], needs: Collection[str], failure: Failure) -> Steps[list[Any]]:
        """The small results of Dask tasks. `failure` translates any error that is not ours."""
        futures = list(futures)

        async def results() -> list[Any]:
            try:
                found: list[Any] = await self.client.gather(futures)
            except ClioError:
                raise
            except Exception as error:
                raise failure(error) from error
            return found

        return self.wait(self.start(results), needs)

    def workers(self, fresh: bool = False) -> Steps[list[str]]:
        """Those that the scheduler last named or, if `fresh`, names now. Waits for there to be one."""
        if fresh or self._workers is None:
            yield from self.wait(self.start(self._ask))
        while not (workers := self._workers):
            yield from self.pause()
        return workers

    def retried[T](self, attempt: Callable[[], Steps[T]], forget: Callable[[str], None]) -> Steps[T]:
        """Attempt again whenever a worker is lost, after telling `forget` which."""
        for _ in range(MOST_LOSSES):
            try:
                return (yield from attempt())
            except WorkerLostError as lost:
                forget(lost.args[0])
            yield from self.workers(fresh=True)
        raise UnavailableError(
            f"Dask workers were lost {MOST_LOSSES} times in a row: they may be running out of memory, "
            "or cannot be reached directly from this machine and from each other"
        )

    def close(self) -> None:
        self._watcher.cancel()

    def pause[T](self, future: Future[T] | None = None) -> Steps[bool]:
        """Wait a moment, or until the future is done. Returns whether it is."""
        self._free_cores()
        began = monotonic()
        done = bool(wait([future or Future()], POLL_SECONDS).done)
        # Time for which this process was stopped is not silence.
        waited = min(monotonic() - began, POLL_SECONDS)
        self._silence += waited
        self._without_workers = self._without_workers + waited if self._workers == [] else 0.0
        yield None
        self._check_scheduler()
        return done

    def _check_scheduler(self) -> None:
        if self.client.status != "running":
            raise UnavailableError(SCHEDULER_LOST)
        if self._silence > self._timeout:
            raise UnavailableError(f"the Dask scheduler has not answered for {self._timeout:g} s")
        if self._without_workers > self._timeout:
            raise UnavailableError(f"the Dask scheduler has had no workers for {self._timeout:g} s")

    async def _ask(self) -> None:
        with suppress(OSError):  # the client's status, or the silence, will tell
            self._workers = sorted(await self.client.nthreads())
            self._silence = 0.0

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            await self._ask()
