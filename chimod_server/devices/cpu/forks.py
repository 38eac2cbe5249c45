"""A fork waits while another thread imports or compiles for us.

The child has none of its parent's threads, so a lock that one of them held would never be free. Import this
before anything that is slow to import.

A fork calls the latest hook first. This one must come before those of `concurrent.futures` and `logging`,
which take locks that the other thread needs, so they are imported here.
"""

import concurrent.futures.thread  # noqa: F401
import os
import threading
import time
from importlib import _bootstrap
from typing import Any

PACKAGES = "chimod_server", "clio_client", "clio_ml", "llvmlite", "numba"
POLL_SECONDS = 0.005
LONGEST_WAIT = 30.0  # seconds; the other thread may be waiting for a lock that some later hook has taken

_locks: list[Any] = []
_held = threading.local()  # by a thread that is forking


def held_across_forks[L](lock: L) -> L:
    """Make a fork wait until no other thread holds this `threading.RLock`."""
    _locks.append(lock)
    return lock


def _another_thread_imports() -> bool:
    module_locks = vars(_bootstrap)["_module_locks"].copy()  # Python has no public way to ask
    ours = (reference() for name, reference in module_locks.items() if name.startswith(PACKAGES))
    return any(lock and lock.owner not in (None, threading.get_ident()) for lock in ours)


def _acquire_all() -> None:
    """It lets go between tries, so the order in which other threads take the locks does not matter."""
    deadline = time.monotonic() + LONGEST_WAIT
    while time.monotonic() < deadline:
        _held.locks = [lock for lock in _locks if lock.acquire(timeout=POLL_SECONDS)]
        if not _another_thread_imports() and len(_held.locks) == len(_locks):
            return
        _release_all()
        time.sleep(POLL_SECONDS)


def _release_all() -> None:
    for lock in vars(_held).pop("locks", ()):
        lock.release()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)
