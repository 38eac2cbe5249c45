"""What calls share: all of them, and those of one tenant. Only the event loop touches either."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

from chimod_server.rpc.batching import Batcher
from chimod_server.rpc.memory import Kept
from chimod_server.rpc.pacing import Line
from chimod_server.runtime.runtime import Runtime
from chimod_server.runtime.tenants import OWNER, Tenant
from clio_client.contract.options import Params

THREADS, THREADS_PER_TENANT = 24, 8  # for disk work; fits run on the runtime's own
# A message's size is known only once it has been read, so few calls may read their first at the same time.
FIRST_READS, OWNERS_FIRST_READS = 8, 64  # for a tenant, and where there are no tenants


class Shared:
    def __init__(self, runtime: Runtime, params: Mapping[str, type[Params]]) -> None:
        self.runtime, self.params = runtime, params
        self.compiled: set[object] = set()  # the kinds of fit that can start without a new kernel
        self._usage: dict[str, Usage] = {}
        self.pool = ThreadPoolExecutor(THREADS, "chimod-io")
        # All start now, so that the count of threads is one that an operator can watch for leaks.
        together = threading.Barrier(THREADS)
        for _ in range(THREADS):
            self.pool.submit(together.wait)

    def usage(self, tenant: Tenant) -> Usage:
        if tenant.name not in self._usage:
            self._usage[tenant.name] = Usage(tenant, self.pool)
        return self._usage[tenant.name]


class Usage:
    """What one tenant's calls hold of the server."""

    def __init__(self, tenant: Tenant, pool: ThreadPoolExecutor) -> None:
        self.first_reads = asyncio.Semaphore(OWNERS_FIRST_READS if tenant is OWNER else FIRST_READS)
        self.line, self.batcher = Line(), Batcher(self.work)
        self.kept: dict[int, Kept] = {}  # what calls hold, by its identity
        self.drops: OrderedDict[str, asyncio.Future[None]] = OrderedDict()  # by request id
        self.loading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by a model's name
        self._pool, self._threads = pool, asyncio.Semaphore(THREADS_PER_TENANT)

    async def work[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Run on a thread. Cancelling a call cannot stop that, so it waits for the thread to return."""
        async with self._threads:
            running = asyncio.get_running_loop().run_in_executor(self._pool, function, *arguments)
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                await asyncio.gather(running, return_exceptions=True)
                raise
