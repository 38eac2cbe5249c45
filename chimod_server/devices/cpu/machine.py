"""The memory and the cores that this process may use: the machine's, or less under a control group."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")


def usable_memory(root: Path = ROOT) -> int:
    """In bytes. `root` is where /proc and /sys are."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _groups("memory", root):
        for name in "memory.max", "memory.high", "memory.limit_in_bytes":
            limits += _numbers(group / name)
    return min(limits)


def usable_cores(root: Path = ROOT) -> int:
    """Those that the process may run on, or its quota of CPU time rounded up to whole cores."""
    limits = [os.process_cpu_count() or 1]
    for group in _groups("cpu", root):
        match _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period]:
                limits.append(math.ceil(quota / period))
    return min(limits)


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """The folder of this process's group and of each group above it, since all their limits hold."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 lists none
            # A container may see its own group at the top, under whatever name the line gives it.
            top, below = root / "sys/fs/cgroup" / controllers, Path(group.lstrip("/"))
            yield from (top / folder for folder in (below, *below.parents))


def _numbers(*files: Path) -> list[int]:
    """No limit is written as `max` or -1, which are left out."""
    return [int(word) for file in files for word in _text(file).split() if word.isdigit()]


def _text(file: Path) -> str:
    with suppress(OSError):
        return file.read_text(errors="replace")
    return ""
