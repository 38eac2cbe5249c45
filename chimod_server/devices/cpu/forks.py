"""A forked child has none of its parent's threads, so a lock that one held would never be free."""

import os
from contextlib import suppress
from typing import Any


def held_across_forks[L](lock: L) -> L:
    """Make a fork wait until no other thread holds this `threading.RLock`."""
    held: Any = lock

    def release() -> None:
        with suppress(RuntimeError):  # the fork began before this lock was known
            held.release()

    os.register_at_fork(before=held.acquire, after_in_parent=release, after_in_child=held._at_fork_reinit)
    return lock
