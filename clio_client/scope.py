"""A deadline and a way to cancel, for all the calls that one method of a client makes."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from clio_client.contract.options import Option
from clio_client.errors import DeadlineError, JobCancelledError

SECONDS = Option(float, "a time limit", high=math.inf)


@dataclass(frozen=True)
class Scope:
    deadline: float = math.inf  # on `time.monotonic`'s clock
    cancelled: threading.Event = field(default_factory=threading.Event)
    stoppers: set[Callable[[], object]] = field(default_factory=set)  # one for each call in flight

    @property
    def remaining(self) -> float:
        return self.deadline - time.monotonic()

    def cancel(self) -> None:
        """Safe from any thread."""
        self.cancelled.set()
        for stop in self.stoppers.copy():
            stop()

    @contextmanager
    def stopping(self, stop: Callable[[], object]) -> Iterator[None]:
        """Within this context, a cancellation calls `stop`."""
        self.stoppers.add(stop)
        try:
            if self.cancelled.is_set():
                stop()
            yield
        finally:
            self.stoppers.discard(stop)

    def check(self) -> None:
        if self.cancelled.is_set():
            raise JobCancelledError("the call was cancelled")
        if self.remaining <= 0:
            raise DeadlineError("the call did not finish within its timeout")


_current: ContextVar[Scope | None] = ContextVar("scope", default=None)
on_loop = ContextVar("on_loop", default=False)  # whether this code runs on an event loop, and may not block


class NeedsThread(BaseException):
    """A method cannot go on without blocking. It has changed nothing, and may start again on a thread."""


def current() -> Scope | None:
    return _current.get()


@contextmanager
def entered(scope: Scope | None) -> Iterator[None]:
    token = _current.set(scope)
    try:
        yield
    finally:
        _current.reset(token)


def shortened(timeout: float | None) -> Scope | None:
    """The current scope, ending no later than this many seconds from now."""
    if timeout is None:
        return current()
    scope = current() or Scope()
    deadline = time.monotonic() + SECONDS.accept("timeout", timeout)
    return replace(scope, deadline=min(scope.deadline, deadline))


def limited(timeout: float | None) -> AbstractContextManager[None]:
    """Calls within this context end no later than this many seconds from now."""
    return entered(shortened(timeout))
