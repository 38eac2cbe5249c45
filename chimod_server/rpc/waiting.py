"""Waiting on the event loop for a job that runs on another thread."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from chimod_server.runtime.scheduling.job import Job


@contextmanager
def changes(job: Job[Any], events: bool) -> Iterator[asyncio.Event]:
    """A flag that is set when the job ends and, if asked, on each of its events."""
    loop, changed = asyncio.get_running_loop(), asyncio.Event()
    with job.watched(partial(loop.call_soon_threadsafe, changed.set), events):
        yield changed


async def until_ended(job: Job[Any]) -> None:
    with changes(job, events=False) as changed:
        if not job.ended:
            await changed.wait()


async def ended_within(job: Job[Any], seconds: float | None) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await until_ended(job)
    return job.ended
