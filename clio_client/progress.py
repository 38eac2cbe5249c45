"""A progress bar on standard error."""

import math
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from clio_client.contract.results import MAIN_STAGE, Event

type Listener = Callable[[Event], None]

_WIDTH = 24


def listener(progress: bool | Listener) -> AbstractContextManager[Listener | None]:
    """What a `progress` argument stands for: nothing, a bar, or the caller's own function."""
    if callable(progress):
        return nullcontext(progress)
    return _Bar() if progress else nullcontext()


class _Bar:
    def __init__(self) -> None:
        self._event: Event | None = None
        self._drawn, self._length = -math.inf, 0
        self._period = 0.1 if sys.stderr.isatty() else 1.0  # a log keeps every line

    def __enter__(self) -> Listener:
        return self.update

    def __exit__(self, *_: object) -> None:
        self.draw("\n")

    def update(self, event: Event) -> None:
        self._event = event
        if time.monotonic() - self._drawn >= self._period:
            self.draw()

    def draw(self, end: str = "") -> None:
        if (event := self._event) is None:
            return
        line = f"{event.stage} {event.iteration}"
        if event.total:
            done = "#" * (_WIDTH * min(event.iteration, event.total) // event.total)
            line = f"{event.stage} [{done:-<{_WIDTH}}] {event.iteration}/{event.total}"
        if event.stage == MAIN_STAGE:
            line += f", {event.moved:,} moved"
        line += f", {event.elapsed:.1f} s"
        print(f"\r{line:<{self._length}}", end=end, file=sys.stderr, flush=True)
        self._drawn, self._length = time.monotonic(), len(line)
