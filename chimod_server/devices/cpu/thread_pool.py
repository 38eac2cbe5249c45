"""The host's cores, as one pool of threads for kernels that release the GIL."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from chimod_server.devices.cpu.machine import usable_cores

CORES = usable_cores()
thread_limit = ContextVar("thread_limit", default=CORES)


@contextmanager
def limited_to(threads: int) -> Iterator[None]:
    """Passes that this thread starts meanwhile use at most this many threads."""
    token = thread_limit.set(min(threads, thread_limit.get()))
    try:
        yield
    finally:
        thread_limit.reset(token)


@cache
def _pool() -> ThreadPoolExecutor:
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child has none of its parent's threads
    return ThreadPoolExecutor(max(CORES - 1, 1), thread_name_prefix="chimod-cpu")


def together(work: Callable[[int], None], threads: int) -> None:
    """Call `work(0)` here and `work(1)`, `work(2)`, ... on the pool; return when none is running.

    The calls must draw on one shared queue, for those that have not begun when `work(0)` ends never will.
    """
    if threads == 1:
        return work(0)
    helpers = [_pool().submit(work, thread) for thread in range(1, threads)]
    try:
        work(0)
    finally:
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in filter(None, errors):
        raise error
