"""What calls keep in memory, counted in the runtime's ledger."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Literal

from chimod_server.runtime.objects.ledger import Lease, Ledger
from chimod_server.runtime.objects.sizes import bytes_of
from chimod_server.runtime.tenants import Tenant
from clio_client.errors import ResourceError

UNCOUNTED_BYTES = 16 << 10  # a call that holds no more is never refused, so a tenant can always cancel
RETRY_SECONDS = 0.01

# A handler may well keep its first message to the end, and any other until the next has come.
type Part = Literal["first", "previous", "latest", "decoded", "reply"]


@dataclass
class Kept:
    """A value that some of a tenant's calls share."""

    value: object
    lease: Lease
    calls: int = 0


class CallMemory:
    """Each method but `close` raises a ResourceError if there is no room. For the event loop alone."""

    def __init__(self, ledger: Ledger, tenant: Tenant, shared: dict[int, Kept]) -> None:
        """`shared` is the tenant's table of kept values, by their identity."""
        self._ledger, self._tenant, self._shared = ledger, tenant, shared
        self._lease = Lease(ledger, tenant)
        self._parts: dict[Part, int] = {}
        self._kept: list[Kept] = []

    def __getitem__(self, part: Part) -> int:
        return self._parts.get(part, 0)

    def count(self, part: Part, nbytes: int, force: bool = False) -> None:
        """In place of what that part had."""
        self._lease.resize(_counted(sum(self._parts.values()) - self[part] + nbytes), force)
        self._parts[part] = nbytes

    async def count_in_time(self, part: Part, nbytes: int, seconds: float) -> None:
        """The same, but it waits this long for room."""
        deadline = monotonic() + seconds
        while monotonic() < deadline:
            with suppress(ResourceError):
                return self.count(part, nbytes)
            await asyncio.sleep(RETRY_SECONDS)
        self.count(part, nbytes)

    def begin_message(self) -> None:
        self._parts["previous"], self._parts["latest"] = self["latest"], 0

    def keep(self, value: object) -> None:
        """Until `close`. Calls that share a value pay for it once."""
        if id(value) not in self._shared:
            lease = Lease(self._ledger, self._tenant)
            lease.resize(_counted(bytes_of(value)))
            self._shared[id(value)] = Kept(value, lease)
        self._kept.append(self._shared[id(value)])
        self._kept[-1].calls += 1

    def close(self) -> None:
        self._lease.resize(0)
        while self._kept:
            kept = self._kept.pop()
            kept.calls -= 1
            if not kept.calls:
                self._shared.pop(id(kept.value)).lease.resize(0)


def _counted(nbytes: int) -> int:
    return nbytes if nbytes > UNCOUNTED_BYTES else 0
