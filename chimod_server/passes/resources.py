"""What one job may use of this machine."""

import math
import tempfile
from dataclasses import dataclass, field
from typing import IO, Protocol

from chimod_server.devices.cpu.machine import usable_memory
from chimod_server.devices.cpu.team import Team, team_for
from chimod_server.devices.cpu.thread_pool import CORES
from chimod_server.devices.cuda import GpuShare


class Budget(Protocol):
    """Room for a job's caches, beyond the least memory that it was admitted with."""

    @property
    def spare(self) -> int:
        """The most bytes that `take` would grant now."""

    def take(self, nbytes: int) -> bool: ...

    def give(self, nbytes: int) -> None: ...

    def spill_file(self, nbytes: int) -> IO[bytes]:
        """A nameless, unbuffered file that may grow to this size. Closing it returns the space."""


@dataclass
class FixedBudget:
    """For work outside a runtime: by default a quarter of the machine's memory."""

    spare: int = usable_memory() // 4

    def take(self, nbytes: int) -> bool:
        if nbytes > self.spare:
            return False
        self.spare -= nbytes
        return True

    def give(self, nbytes: int) -> None:
        self.spare += nbytes

    def spill_file(self, nbytes: int) -> IO[bytes]:
        return tempfile.TemporaryFile(buffering=0)


@dataclass
class Resources:
    budget: Budget = field(default_factory=FixedBudget)
    threads: int = CORES
    # On `time.monotonic`'s clock: when the job should next yield. Another thread may bring it forward.
    deadline: float = math.inf
    device: GpuShare | None = None  # None: the CPU does everything

    def team(self, seconds: float, threads: int | None = None) -> Team:
        """For a call of a kernel that would take one core this long. `threads` bounds it further."""
        return team_for(seconds, min(self.threads, threads or self.threads))
