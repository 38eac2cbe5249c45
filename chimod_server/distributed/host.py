"""What all the jobs on one worker share: its memory, its disk, its cores and its GPU."""

import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import IO
from weakref import WeakKeyDictionary

from distributed import Worker

from chimod_server.devices.cpu.machine import usable_memory
from chimod_server.devices.cuda import Gpu, GpuShare
from chimod_server.distributed.limits import WorkerLimits
from chimod_server.passes.resources import Resources
from chimod_server.storage.eviction import Pool
from chimod_server.storage.faults import storing
from clio_client.errors import ResourceError


class Host:
    def __init__(self, worker: Worker) -> None:
        # Dask spills from 60% of its limit and pauses the worker at 80%.
        self.pool = Pool(min(worker.memory_manager.memory_limit or sys.maxsize, usable_memory()) // 2)
        self.threads: int = worker.state.nthreads
        self.folder: str = worker.local_directory
        # All work on shards queues here, so jobs take turns, each with every thread of the worker.
        self.turns = ThreadPoolExecutor(1, thread_name_prefix="chimod-turns")
        self.on_disk: dict[str, WeakKeyDictionary[object, int]] = defaultdict(WeakKeyDictionary)  # by tenant


_hosts: WeakKeyDictionary[Worker, Host] = WeakKeyDictionary()
_lock = threading.Lock()


def host_of(worker: Worker) -> Host:
    with _lock:
        if worker not in _hosts:
            _hosts[worker] = Host(worker)
        return _hosts[worker]


@cache
def _gpu(choice: str, memory: int | None, probe: Callable[[GpuShare], None]) -> Gpu:
    return Gpu(choice, memory, [probe])


class HostBudget:
    """One job's use of a host, and its `Budget` there. Only the host's `turns` may use it."""

    def __init__(self, host: Host, limits: WorkerLimits) -> None:
        self.host, self.limits = host, limits
        self.limit = min(int(host.pool.limit * limits.memory_share), limits.memory)
        self.share = host.pool.share(f"{limits.tenant}:{self.limit}", self.limit, limits.weight)
        gpu = _gpu(limits.device, limits.device_memory, limits.probe)
        device = gpu.share(limits.tenant, limits.device_quota, limits.weight)
        self.resources = Resources(self, min(limits.threads, host.threads), device=device)
        self._charged = 0

    @property
    def spare(self) -> int:
        """A cache cannot be taken back, so the last quarter is left for pages and for other jobs' needs."""
        return max(0, self.host.pool.room(self.share) - self.limit // 4)

    def take(self, nbytes: int) -> bool:
        if granted := nbytes <= self.spare:
            self.give(-nbytes)
        return granted

    def give(self, nbytes: int) -> None:
        self._charged -= nbytes
        self.host.pool.charge(self.share, -nbytes)

    def require(self, nbytes: int) -> None:
        """Take memory that the job cannot do without."""
        if nbytes > (room := self.host.pool.room(self.share)):
            raise ResourceError(
                f"a shard needs {nbytes:,} more bytes of memory, and its worker has {room:,} left "
                f"of a budget of {self.limit:,}"
            )
        self.give(-nbytes)

    def spill_file(self, nbytes: int) -> IO[bytes]:
        with storing("make a file on a worker"):
            file = tempfile.TemporaryFile(buffering=0, dir=self.host.folder)  # noqa: SIM115
        try:
            self.count_disk(file, nbytes)
        except ResourceError:
            file.close()
            raise
        return file

    def count_disk(self, owner: object, nbytes: int) -> None:
        """Count more bytes against the tenant's quota, for as long as `owner` exists."""
        counted = self.host.on_disk[self.limits.tenant]
        if sum(counted.values()) + nbytes > self.limits.disk:
            raise ResourceError(f"a worker needs more disk than this tenant's {self.limits.disk:,} bytes")
        counted[owner] = counted.get(owner, 0) + nbytes

    def close(self) -> None:
        self.give(self._charged)
