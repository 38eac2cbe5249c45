"""The same client for asyncio.

Each method runs the blocking one, so no logic is written twice. It does so on the event loop itself, unless
it has many rows to convert or send: then it takes a thread. Cancelling a task cancels its calls.
"""

import asyncio
import functools
import math
import os
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from numbers import Integral, Number
from typing import Any, Concatenate, Self, Unpack

import numpy as np

from clio_client.client import Job, KMeansClient
from clio_client.contract.backend import Backend, Dataset, ModelInfo
from clio_client.contract.options import Params
from clio_client.contract.results import KMeansResult, Model
from clio_client.scope import NeedsThread, Scope, entered
lazy from clio_client.transport import loop as on_loop
lazy from clio_client.transport.settings import ConnectionOptions

_END: Any = sentinel("_END")
_LIGHT_VALUES = 1 << 15  # as float64, they fit in one request
_MOST_THREADS = 4096  # they start on demand; with few, calls that wait would hold up the one that cancels


class _Runner:
    """Where one client's methods run."""

    def __init__(self, remote: bool) -> None:
        self._remote = remote
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by process id: a child of `fork` has no threads

    async def run[T](self, scope: Scope, function: Callable[[], T], light: bool) -> T:
        """`light`: it has so little to do between its calls that it may run on the event loop."""

        def within_scope() -> T:
            with entered(scope):
                return function()

        if light and self._remote and on_loop.is_usable():
            with suppress(NeedsThread):
                return await on_loop.run(within_scope)
        if os.getpid() not in self._pools:
            self._pools[os.getpid()] = ThreadPoolExecutor(_MOST_THREADS, "clio-client")
        try:
            return await asyncio.get_running_loop().run_in_executor(self._pools[os.getpid()], within_scope)
        except asyncio.CancelledError:
            scope.cancel()
            raise

    def close(self) -> None:
        if pool := self._pools.pop(os.getpid(), None):
            pool.shutdown(wait=False)


def _size(value: Any) -> float:
    """How many numbers it holds; infinite if reading them may block, or if it is the caller's code."""
    match value:
        case None | str() | Number() | Dataset() | ModelInfo():
            return 0
        case np.memmap():
            return math.inf
        case np.ndarray():
            return value.size
        case Params() | Model():
            return sum(part.size for part in vars(value).values() if isinstance(part, np.ndarray))
        case KMeansResult():
            return value.centers.size
        case [Number(), *_]:
            return len(value)
        case [[Number(), *_] | np.ndarray(ndim=1) as row, *_]:
            return len(value) * len(row)
    if hasattr(value, "tocsr"):
        return int(value.nnz + value.shape[0])
    # A frame of plain numbers. A lazy one does not know its size.
    if hasattr(value, "iloc") and value.ndim == 2 and isinstance(value.size, Integral):
        return int(value.size) if all(dtype.kind in "fiub" for dtype in value.dtypes) else math.inf
    return math.inf


class _Front[B]:
    """A blocking object whose methods are awaited."""

    def __init__(self, blocking: B, runner: _Runner) -> None:
        self._blocking, self._runner = blocking, runner

    async def _call[T](self, scope: Scope, method: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        def bridged(value: Any) -> Any:
            return _pulled(value, loop, scope) if isinstance(value, AsyncIterable) else value

        loop, light = asyncio.get_running_loop(), sum(map(_size, (*args, *kwargs.values()))) <= _LIGHT_VALUES
        given = {name: bridged(value) for name, value in kwargs.items()}
        return await self._runner.run(
            scope, lambda: method(self._blocking, *map(bridged, args), **given), light
        )


def _pulled[T](source: AsyncIterable[T], loop: asyncio.AbstractEventLoop, scope: Scope) -> Iterator[T]:
    """An asynchronous iterator of the caller's, for a thread to read."""
    items = aiter(source)

    async def pull() -> T:
        return await anext(items, _END)

    while True:
        pulling: Future[T] = asyncio.run_coroutine_threadsafe(pull(), loop)
        with scope.stopping(pulling.cancel):
            item = pulling.result()
        if item is _END:
            return
        yield item


def _awaited[B, **P, T](
    method: Callable[Concatenate[B, P], T],
) -> Callable[Concatenate[_Front[B], P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: _Front[B], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._call(Scope(), method, *args, **kwargs)

    return call


def _as_job[B, **P](
    method: Callable[Concatenate[B, P], Job],
) -> Callable[Concatenate[_Front[B], P], Coroutine[Any, Any, AsyncJob]]:
    @functools.wraps(method)
    async def call(self: _Front[B], /, *args: P.args, **kwargs: P.kwargs) -> AsyncJob:
        return AsyncJob(await self._call(Scope(), method, *args, **kwargs), self._runner)

    return call


def _streamed[B, **P, T](
    method: Callable[Concatenate[B, P], Iterator[T]],
) -> Callable[Concatenate[_Front[B], P], AsyncGenerator[T]]:
    @functools.wraps(method)
    async def call(self: _Front[B], /, *args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[T]:
        # An iterator cannot start again on a thread, so only one that is given no rows runs on the loop.
        scope, light = Scope(), not any(map(_size, (*args, *kwargs.values())))
        items = await self._call(scope, method, *args, **kwargs)
        try:
            while (item := await self._runner.run(scope, lambda: next(items, _END), light)) is not _END:
                yield item
        finally:
            scope.cancel()

    return call


class AsyncJob(_Front[Job]):
    """A submitted fit."""

    @property
    def id(self) -> str:
        return self._blocking.id

    info = _awaited(Job.info)
    events = _streamed(Job.events)
    result = _awaited(Job.result)
    cancel = _awaited(Job.cancel)


class AsyncKMeansClient(_Front[KMeansClient]):
    """KMeansClient's methods, to await. Rows may also come from an asynchronous iterator of blocks."""

    def __init__(
        self,
        address: str | None = None,
        token: str | None = None,
        *,
        backend: Backend | None = None,
        **options: Unpack[ConnectionOptions],
    ) -> None:
        super().__init__(KMeansClient(address, token, backend=backend, **options), _Runner(backend is None))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        try:
            await self._call(Scope(), KMeansClient.close)
        finally:
            self._runner.close()

    status = _awaited(KMeansClient.status)
    register = _awaited(KMeansClient.register)
    datasets = _awaited(KMeansClient.datasets)
    dataset = _awaited(KMeansClient.dataset)
    drop = _awaited(KMeansClient.drop)
    fit = _awaited(KMeansClient.fit)
    submit = _as_job(KMeansClient.submit)
    job = _as_job(KMeansClient.job)
    jobs = _awaited(KMeansClient.jobs)
    predict = _awaited(KMeansClient.predict)
    predict_stream = _streamed(KMeansClient.predict_stream)
    partial_fit = _awaited(KMeansClient.partial_fit)
    silhouette = _awaited(KMeansClient.silhouette)
    save_model = _awaited(KMeansClient.save_model)
    models = _awaited(KMeansClient.models)
    model = _awaited(KMeansClient.model)
    drop_model = _awaited(KMeansClient.drop_model)
