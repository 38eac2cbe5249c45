"""How a server's process treats freed memory. These are glibc's controls; elsewhere nothing is done."""

import asyncio
import ctypes

from chimod_server.devices.cpu.memory import KEPT_SECONDS

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from malloc.h


def recycle_memory(loop: asyncio.AbstractEventLoop) -> None:
    """Keep freed memory for the next call, and hand what is still free back to the system every so often.

    Left alone, glibc does the worst of both. It unmaps a fit's per-row state at once, and faulting that in
    again can cost the next fit a fifth of its time; yet each thread's arena keeps freed messages for good.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):
        return
    libc.mallopt(_ARENA_MAX, 1)
    libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_TRIM_THRESHOLD, 128 << 20)

    def trim() -> None:
        libc.malloc_trim(0)
        loop.call_later(KEPT_SECONDS, trim)

    loop.call_later(KEPT_SECONDS, trim)
