"""A piece of work in a runtime, and what its watchers see. Watching holds no thread."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from chimod_server.passes.resources import Resources
from chimod_server.passes.steps import Checkpoint, Steps
from chimod_server.runtime.objects.ledger import Account
from chimod_server.runtime.scheduling.events import EventLog
from chimod_server.runtime.scheduling.turns import Seat
from chimod_server.runtime.tenants import Tenant
from chimod_server.storage.directory import new_id
from clio_client.contract.results import MAIN_STAGE, Event
from clio_client.errors import JobCancelledError


class Job[T](ABC):
    counted = False  # against the tenant's quotas of running and queued jobs
    durable = False

    def __init__(self, tenant: Tenant, need: int, job_id: str = "") -> None:
        self.id = job_id or new_id()
        self.tenant, self.need = tenant, need
        self.state = "queued"
        self.progress: Event | None = None  # the latest event of a stage that is not logged
        self.stopping: BaseException | None = None  # what it has been told to end with
        self.error: BaseException | None = None
        self.seat = Seat(tenant, Resources())
        self.account: Account | None = None
        self.parked = False  # stopped by a shutdown, to resume after it
        self.released = False  # its caller has its result, or has gone
        self.log = EventLog()
        self.queued_at = monotonic()
        self._started: float | None = None
        self._value: T | None = None
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._watchers: dict[Callable[[], object], bool] = {}

    @abstractmethod
    def steps(self, resources: Resources) -> Steps[T]: ...

    def note(self, checkpoint: Checkpoint) -> bool:
        """Returns whether `save` should be called now, outside the job's turn."""
        return False

    def save(self) -> None:
        """Store the last checkpoint."""

    def conclude(self, value: T | None, error: BaseException | None) -> T | None:
        """The last work before watchers hear of the end, outside the job's turn. Returns the result."""
        return value

    @property
    def ended(self) -> bool:
        return self._ended.is_set()

    @property
    def memory(self) -> int:
        return self.account.nbytes if self.account else 0

    @property
    def seconds(self) -> float:
        """For which it has been running, before any restart too."""
        return self.log.last.elapsed if self._started is None else monotonic() - self._started

    def begin(self) -> None:
        """The first work after admission, outside the job's turn."""
        self._started = monotonic() - self.seconds

    def record(self, event: Event) -> Event:
        event = Event(event.iteration, event.moved, self.seconds, event.stage, event.total)
        with self._lock:
            if event.stage == MAIN_STAGE:
                self.log.append(event)
            else:
                self.progress = event
            watchers = [watcher for watcher, wants_events in self._watchers.items() if wants_events]
        for watcher in watchers:
            watcher()
        return event

    def end(self, value: T | None, error: BaseException | None) -> None:
        with self._lock:
            self._value, self.error, self.state = value, error, final_state(error)
            self._ended.set()
            watchers = list(self._watchers)
        for watcher in watchers:
            watcher()

    def subscribe(self, callback: Callable[[], object], events: bool = False) -> None:
        """Call back, from any thread, at the end and, if asked, on each event."""
        with self._lock:
            self._watchers[callback] = events

    @contextmanager
    def watched(self, callback: Callable[[], object], events: bool) -> Iterator[None]:
        """A subscription that ends with the context."""
        self.subscribe(callback, events)
        try:
            yield
        finally:
            with self._lock:
                del self._watchers[callback]

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether the job has ended."""
        return self._ended.wait(timeout and min(timeout, threading.TIMEOUT_MAX))

    def result(self) -> T:
        """Once the job has ended."""
        if self.error is not None:
            raise self.error
        assert self._value is not None
        return self._value


def final_state(error: BaseException | None) -> str:
    if error is None:
        return "done"
    return "cancelled" if isinstance(error, JobCancelledError | KeyboardInterrupt) else "failed"
