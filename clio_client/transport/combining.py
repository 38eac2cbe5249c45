"""Concurrent predictions of a few rows each, sent as one: a call costs both sides far more than a row does.

Nothing waits for company. Requests wait only while several of their kind are in flight, and whichever of
them goes next takes the others with it.
"""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from clio_client import scope
from clio_client.contract.backend import parts_of
from clio_client.contract.blocks import Block
from clio_client.contract.results import Prediction
from clio_client.errors import ClioError
from clio_client.scope import Scope
lazy from clio_client.transport import loop

MOST_IN_FLIGHT = 3  # calls of one kind: enough to keep the client, the network and the server busy
MOST_TOGETHER = 16  # requests in one call


@dataclass(eq=False)
class _Request:
    block: Block
    ended: bool = False  # its combined call has
    answer: Prediction | None = None  # None if that failed
    woken: Future[None] | None = None


@dataclass
class _Line:
    waiting: deque[_Request] = field(default_factory=deque)
    in_flight: int = 0


class Combiner:
    """Threads and event loops may share one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lines: dict[Hashable, _Line] = {}  # by kind, while they are in use

    def predict(
        self, kind: Hashable, block: Block, limits: Scope, call: Callable[[Block], Prediction]
    ) -> Prediction:
        """The same as `call(block)`. Dense blocks of one `kind` must be fit for each other's `call`."""
        request = _Request(block)
        batch: list[_Request] = []
        with self._lock:
            line = self._lines.setdefault(kind, _Line())
            line.waiting.append(request)
        try:
            while woken := self._next_step(line, request, batch):
                _wait(woken, limits)
            if len(batch) == 1:
                return call(block)
            if batch:
                _call_for_all(batch, call)
        finally:
            self._leave(kind, line, request, batch)
        return request.answer or call(block)  # alone, it gets its own error and not another's

    def _next_step(self, line: _Line, request: _Request, batch: list[_Request]) -> Future[None] | None:
        """What to wait for, if anything. If it is this request's turn to make a call, fill `batch`."""
        with self._lock:
            if request.ended:
                return None
            if line.in_flight < MOST_IN_FLIGHT and request in line.waiting:
                line.in_flight += 1
                line.waiting.remove(request)
                batch.append(request)
                while line.waiting and len(batch) < MOST_TOGETHER:
                    batch.append(line.waiting.popleft())
                _wake_next(line)
                return None
            request.woken = Future()
            return request.woken

    def _leave(self, kind: Hashable, line: _Line, request: _Request, batch: list[_Request]) -> None:
        with self._lock:
            if batch:
                line.in_flight -= 1
            elif request in line.waiting:  # it was cancelled, or ran out of time
                line.waiting.remove(request)
            _wake_next(line)
            for other in batch[1:]:
                other.ended = True
                _wake(other)
            if not (line.in_flight or line.waiting) and self._lines.get(kind) is line:
                del self._lines[kind]


def _call_for_all(batch: list[_Request], call: Callable[[Block], Prediction]) -> None:
    rows = np.concatenate([request.block.array for request in batch])
    with suppress(ClioError):
        whole = call(Block(rows, columns=batch[0].block.columns))
        for request, part in zip(batch, parts_of(whole, [len(each.block) for each in batch]), strict=True):
            request.answer = part


def _wake_next(line: _Line) -> None:
    if line.waiting and line.in_flight < MOST_IN_FLIGHT:
        _wake(line.waiting[0])


def _wake(request: _Request) -> None:
    woken, request.woken = request.woken, None
    if woken and woken.set_running_or_notify_cancel():
        woken.set_result(None)


def _wait(woken: Future[None], limits: Scope) -> None:
    seconds = min(limits.remaining, threading.TIMEOUT_MAX)
    with limits.stopping(woken.cancel), suppress(TimeoutError, CancelledError):
        if scope.on_loop.get():
            loop.result_of(woken, seconds)
        else:
            woken.result(seconds)
    limits.check()
