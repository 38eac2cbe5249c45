"""What a job may use of each worker."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from chimod_server.devices.cuda import GpuShare


@dataclass(frozen=True)
class WorkerLimits:
    probe: Callable[[GpuShare], None]  # checks a card as it is opened; picklable
    device: str = "auto"
    device_memory: int | None = None  # the most of the card for all jobs together
    threads: int = sys.maxsize
    need: int = 0  # the least bytes that a pass needs for one shard
    # All of a tenant's jobs on one worker share these.
    tenant: str = ""
    memory: int = sys.maxsize
    memory_share: float = 1.0  # of the worker's budget
    disk: int = sys.maxsize
    device_quota: int | None = None
    weight: float = 1.0
