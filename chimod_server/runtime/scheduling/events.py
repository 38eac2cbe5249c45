"""A job's log of iterations."""

import sys
import threading
from array import array
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import batched
from typing import Any, Self

import numpy as np

from clio_client.contract.results import Event

# A log keeps at least its first events and its latest ones. Only those between them are ever let go.
FIRST_EVENTS, LATEST_EVENTS = 15_000, 5_000

_FIELDS = 5  # an event's position among all that were logged, its iteration, moved, elapsed and total


@dataclass
class EventLog:
    """Safe to read while the job appends."""

    _numbers: array[float] = field(default_factory=lambda: array("d"))  # a tenth of the size of `Event`s
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def count(self) -> int:
        """Of all events, kept or not."""
        return int(self._numbers[-_FIELDS]) + 1 if self._numbers else 0

    @property
    def last(self) -> Event:
        """Iteration 0, if there has been none."""
        return _event(*self._numbers[-_FIELDS:]) if self._numbers else Event(0, 0)

    def append(self, event: Event) -> None:
        with self._lock:
            if len(self._numbers) == (FIRST_EVENTS + 2 * LATEST_EVENTS) * _FIELDS:
                del self._numbers[FIRST_EVENTS * _FIELDS : -LATEST_EVENTS * _FIELDS]
            self._numbers.fromlist([self.count, event.iteration, event.moved, event.elapsed, event.total])

    def after(self, cursor: int, most: int = sys.maxsize) -> tuple[list[Event], int]:
        """The kept events that follow the first `cursor`, and the cursor for the next ones."""
        with self._lock:
            start = self._start_of(cursor)
            numbers = self._numbers[start : start + most * _FIELDS]
        events = [_event(*row) for row in batched(numbers, _FIELDS, strict=True)]
        return events, int(numbers[-_FIELDS]) + 1 if numbers else cursor

    def stored(self, count: int) -> dict[str, Any]:
        """For a record: the log as it was when it had `count` events."""
        with self._lock:
            numbers = self._numbers[: self._start_of(count)]
        return {"events": np.array(numbers).reshape(-1, _FIELDS), "logged": count}

    @classmethod
    def from_stored(cls, kept: Mapping[str, Any]) -> Self:
        rows = kept["events"]
        if isinstance(rows, tuple):  # format 1 lists only the latest events, without their positions
            numbered = enumerate(rows, kept["logged"] - len(rows))
            rows = np.array([(position, *event[:3], event[4]) for position, event in numbered], float)
        return cls(array("d", rows.tobytes()))

    def _start_of(self, position: int) -> int:
        starts = range(0, len(self._numbers), _FIELDS)
        return _FIELDS * bisect_left(starts, position, key=lambda start: int(self._numbers[start]))


def _event(_position: float, iteration: float, moved: float, elapsed: float, total: float) -> Event:
    return Event(int(iteration), int(moved), elapsed, total=int(total))
