"""How a server's process treats freed memory. These are glibc's controls; elsewhere nothing is done."""

import asyncio
import ctypes
import mmap
from pathlib import Path

from chimod_server.devices.cpu.memory import KEPT_SECONDS

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from malloc.h

SLACK_BYTES = 200 << 20  # about what the process holds besides the runtime's memory
GROWTH_BYTES = 16 << 20
CHECK_SECONDS = 0.05


def recycle_memory(loop: asyncio.AbstractEventLoop, limit: int) -> None:
    """Keep freed memory for the next call. Hand it back every so often, and whenever `limit` is passed.

    Left alone, glibc does the worst of both. It unmaps a fit's per-row state at once, and faulting that in
    again can cost the next fit a fifth of its time; yet each thread's arena keeps freed messages for good.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):
        return
    libc.mallopt(_ARENA_MAX, 1)
    libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_TRIM_THRESHOLD, 128 << 20)

    def trim(due: float, left: int) -> None:
        """`left` is what the last trim left. Trimming is slow, so it waits for the process to grow again."""
        resident = _resident_bytes()
        if loop.time() >= due or resident > max(limit + SLACK_BYTES, left + GROWTH_BYTES):
            libc.malloc_trim(0)
            due, left = loop.time() + KEPT_SECONDS, _resident_bytes()
        loop.call_later(CHECK_SECONDS, trim, due, min(left, resident))

    trim(0, 0)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
