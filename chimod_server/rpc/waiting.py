"""Waiting on the event loop for a job that runs on another thread."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from chimod_server.runtime.scheduling.job import Job


@contextmanager
def changes(job: Job[Any], events: bool) -> Iterator[asyncio.Event]:
    """A flag that is set when the job ends and, if asked, on each of its events."""
    loop, changed = asyncio.get_running_loop(), asyncio.Event()

    def notify() -> None:
        loop.call_soon_threadsafe(changed.set)

    unsubscribe = job.subscribe(notify, events)
    try:
        yield changed
    finally:
        unsubscribe()


async def until_ended(job: Job[Any]) -> None:
    with changes(job, events=False) as changed:
        if not job.ended:
            await changed.wait()


@contextmanager
def released[J: Job[Any]](job: J) -> Iterator[J]:
    """However the call ends, a job that it started is cancelled and its result's memory freed."""
    try:
        yield job
    finally:
        job.release()
