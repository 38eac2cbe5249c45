"""Blocking code on an event loop: it runs in a greenlet, and awaits wherever it would wait for the network.

So the retries, deadlines and errors of a call are written once, for both clients.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any

import grpc
from greenlet import getcurrent, greenlet  # type: ignore[import-untyped]

from clio_client import scope
from clio_client.errors import InputError

_users: set[int] = set()  # the process that has used grpc.aio; its children cannot


def is_usable() -> bool:
    return _users <= {os.getpid()}


async def run[T](function: Callable[[], T]) -> T:
    def marked() -> T:
        scope.on_loop.set(True)
        return function()

    caller = greenlet(marked)
    caller.gr_context = copy_context()
    outcome = caller.switch()
    while not caller.dead:
        try:
            value = await outcome
        except BaseException as error:
            outcome = caller.throw(error)
        else:
            outcome = caller.switch(value)
    result: T = outcome
    return result


def wait[T](awaitable: Awaitable[T]) -> T:
    """`await`, from anywhere within `run`."""
    parent = getcurrent().parent
    assert parent is not None
    try:
        value: T = parent.switch(awaitable)
    except asyncio.CancelledError:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise InputError("this client is closed") from None  # which is how grpc.aio ends its calls then
    return value


def sleep(seconds: float) -> None:
    wait(asyncio.sleep(seconds))


def result_of[T](future: Future[T], timeout: float) -> T:
    return wait(asyncio.wait_for(asyncio.wrap_future(future), timeout))


class LoopChannels:
    """Makes calls as a `grpc.Channel` does, on a grpc.aio channel that belongs to the running loop."""

    def __init__(self, open_channel: Callable[[], grpc.aio.Channel]) -> None:
        self._open_channel = open_channel
        self._channels: dict[asyncio.AbstractEventLoop, grpc.aio.Channel] = {}

    def unary_unary(self, path: str) -> Callable[..., bytes]:
        start: Any = self._channel().unary_unary(path)
        return lambda request, **options: wait(start(request, **options))

    def unary_stream(self, path: str) -> Callable[..., _Replies]:
        start: Any = self._channel().unary_stream(path)
        return lambda request, **options: _Replies(start(request, **options))

    def stream_stream(self, path: str) -> Callable[..., _Replies]:
        start: Any = self._channel().stream_stream(path)
        return lambda requests, **options: _Replies(start(requests, **options))

    def close(self) -> None:
        self._close([*self._channels])

    def _channel(self) -> grpc.aio.Channel:
        if (loop := asyncio.get_running_loop()) not in self._channels:
            _users.add(os.getpid())
            self._channels[loop] = self._open_channel()
            self._close([other for other in list(self._channels) if other.is_closed()])
        return self._channels[loop]

    def _close(self, loops: list[asyncio.AbstractEventLoop]) -> None:
        for loop in loops:
            if channel := self._channels.pop(loop, None):
                wait(channel.close(None))


class _Replies:
    def __init__(self, call: Any) -> None:
        self._call, self.cancel = call, call.cancel

    def __iter__(self) -> Iterator[bytes]:
        while (raw := wait(self._call.read())) is not grpc.aio.EOF:
            yield raw
