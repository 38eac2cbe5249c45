"""The one account of host memory: what jobs need and cache, what calls hold, and pages in what is left."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Literal, NamedTuple

from chimod_server.runtime.objects.store import Store
from chimod_server.runtime.settings import format_size
from chimod_server.runtime.tenants import DEFAULT_MEMORY_SHARE, OWNER, Tenant
from chimod_server.storage.eviction import Pool, Share
from clio_client.errors import ResourceError

# Long jobs may fill the memory. So that a small one need not wait for them, the memory of a few light tenants
# lies beyond the limit. A tenant is light if it holds no more than these bytes, and this part of the limit.
LIGHT_BYTES, LIGHT_SHARE, LIGHT_TENANTS = 4 << 20, 1 / 16, 8

# Calls must get through while jobs fill the memory, so they first use some bytes beyond its limit.
CALL_BYTES = 48 << 20  # for all tenants' calls together
LEAST_CALL_BYTES = 4 << 20  # for a tenant that finds them all in use
CALLS_SHARE = 1 / 3  # the most that several calls then get of a tenant's memory, and of the runtime's

type Place = Literal["uploads", "streams", "calls"]


class Shortfall(NamedTuple):
    """The bytes that are lacking. A negative number is room to spare."""

    server: int
    quota: int


class Ledger:
    def __init__(self, limit: int, store: Store) -> None:
        self.pool = Pool(limit)
        self.store = store
        self._light_bytes = int(min(LIGHT_BYTES, limit * LIGHT_SHARE))
        self.on_room: Callable[[], None] = lambda: None  # called when a lease has made room for jobs
        # These are by tenant, and change under the pool's lock.
        self.cached: Counter[str] = Counter()  # what jobs hold beyond their need
        self.leased: Counter[str] = Counter()  # what calls hold within the limit
        self.leased_beyond: Counter[str] = Counter()
        self.places: Counter[tuple[str, Place]] = Counter()

    def share(self, tenant: Tenant) -> Share:
        return self.pool.share(tenant.name, self.limit(tenant), tenant.quota.weight)

    def limit(self, tenant: Tenant) -> int:
        """The tenant's memory quota on this runtime."""
        return min(self.pool.limit, tenant.quota.memory or int(self.pool.limit * DEFAULT_MEMORY_SHARE))

    def check(self, tenant: Tenant, need: int) -> None:
        """Refuse work that would not fit even alone."""
        limit = self.limit(tenant)
        if need > limit:
            whose = "the runtime's memory" if limit == self.pool.limit else "this tenant's memory quota"
            raise ResourceError(
                f"this needs {format_size(need)} of memory ({need} bytes), and {whose} is "
                f"{format_size(limit)} ({limit} bytes)"
            )

    def shortfall(self, tenant: Tenant, need: int) -> Shortfall:
        """What keeps the tenant from having `need` more bytes now. Pages do not, as they can be evicted."""
        with self.pool.lock:
            own = self.share(tenant)
            others = [share.charged for share in self.pool.shares.values() if share is not own]
            light = sum(each for each in others if each <= self._light_bytes)
            light_room = LIGHT_TENANTS * self._light_bytes
            total = own.charged + need
            server = total + sum(others) - min(light, light_room) - self.pool.limit
            if self.is_light(tenant, need):
                server = min(server, total + light - light_room)
            return Shortfall(server, total - self.limit(tenant))

    def is_light(self, tenant: Tenant, need: int) -> bool:
        """Whether the tenant would still hold little with `need` more bytes."""
        return self.share(tenant).charged + need <= self._light_bytes

    def open(self, tenant: Tenant, need: int) -> Account | None:
        """Set a job's need aside, evicting pages if that makes room. None if it must wait."""
        with self.pool.lock:
            return None if max(self.shortfall(tenant, need)) > 0 else Account(self, tenant, need)

    @contextmanager
    def place(self, tenant: Tenant, kind: Place, most: int) -> Iterator[None]:
        """Count one more of a kind of which the tenant may have only so many at once."""
        with self.pool.lock:
            if self.places[tenant.name, kind] >= most:
                raise ResourceError(f"this tenant has {most} {kind} open, which is its quota")
            self.places[tenant.name, kind] += 1
        try:
            yield
        finally:
            with self.pool.lock:
                self.places[tenant.name, kind] -= 1

    def figures(self, tenant: Tenant = OWNER) -> dict[str, int]:
        """A tenant sees only its own use."""
        with self.pool.lock:
            shares = self.pool.shares.values() if tenant is OWNER else [self.share(tenant)]
            pages, charged = sum(each.paged for each in shares), sum(each.charged for each in shares)
            cached, calls = (
                table.total() if tenant is OWNER else table[tenant.name]
                for table in (self.cached, self.leased)
            )
        parts = {"pages": pages, "jobs": charged - cached - calls, "row_state": cached, "calls": calls}
        return {"limit": self.limit(tenant), "used": pages + charged, **parts}


class Account:
    """One job's `Budget`.

    A cache cannot be taken back from a running job. So all caches together stay within half of the memory,
    a tenant's within half of what the others leave, and none is granted from the last eighth.
    """

    def __init__(self, ledger: Ledger, tenant: Tenant, need: int) -> None:
        self._ledger, self._tenant, self._pool = ledger, tenant, ledger.pool
        self._share = ledger.share(tenant)
        self._need, self._cached = need, 0
        self._pool.charge(self._share, need)

    @property
    def nbytes(self) -> int:
        return self._need + self._cached

    @property
    def spare(self) -> int:
        with self._pool.lock:
            own, limit = self._ledger.cached[self._tenant.name], self._ledger.limit(self._tenant)
            left = self._pool.limit // 2 - (self._ledger.cached.total() - own)
            allowed = left if self._tenant is OWNER else min(left, limit) // 2
            return max(0, min(allowed - own, self._pool.room(self._share) - limit // 8))

    def take(self, nbytes: int) -> bool:
        with self._pool.lock:
            if granted := nbytes <= self.spare:
                self.give(-nbytes)
            return granted

    def give(self, nbytes: int) -> None:
        with self._pool.lock:
            self._cached -= nbytes
            self._ledger.cached[self._tenant.name] -= nbytes
            self._pool.charge(self._share, -nbytes)

    def add_need(self, nbytes: int) -> None:
        """Count more, even if there is no room. Other jobs then wait until there is."""
        with self._pool.lock:
            self._need += nbytes
            self._pool.charge(self._share, nbytes)

    def spill_file(self, nbytes: int) -> IO[bytes]:
        return self._ledger.store.spill_file(self._tenant, nbytes)

    def close(self, keep: int = 0) -> None:
        """Give everything back, but for a result that has yet to be collected."""
        with self._pool.lock:
            self.give(self._cached)
            keep = min(keep, self._need)
            self._pool.charge(self._share, keep - self._need)
            self._need = keep


class Lease:
    """The memory that one call holds: what it has received, and what it has yet to send."""

    def __init__(self, ledger: Ledger, tenant: Tenant) -> None:
        self._ledger, self._tenant = ledger, tenant
        self._within = self._beyond = 0  # bytes within the runtime's limit, and beyond it

    def resize(self, nbytes: int, force: bool = False) -> None:
        """Refuses to grow if there is no room. `force` is for what belongs to an admitted job."""
        more = nbytes - self._within - self._beyond
        if not more:
            return
        ledger, name = self._ledger, self._tenant.name
        with ledger.pool.lock:
            within = max(more - self._room_beyond(), 0) if more > 0 else max(more, -self._within)
            if within > 0 and not force:
                self._check(within, nbytes)
            self._within += within
            self._beyond += more - within
            ledger.leased[name] += within
            ledger.leased_beyond[name] += more - within
            if within:
                ledger.pool.charge(ledger.share(self._tenant), within)
        if within < 0:
            ledger.on_room()

    def _room_beyond(self) -> int:
        leased = self._ledger.leased_beyond
        own = leased[self._tenant.name]
        most = self._ledger.limit(self._tenant) + LEAST_CALL_BYTES
        return max(min(most - own, CALL_BYTES - leased.total()), LEAST_CALL_BYTES - own, 0)

    def _check(self, more: int, nbytes: int) -> None:
        """So that jobs can still start, several calls together get only a part of the memory."""
        ledger, limit = self._ledger, self._ledger.limit(self._tenant)
        scopes = (ledger.leased[self._tenant.name], limit), (ledger.leased.total(), ledger.pool.limit)
        light = ledger.is_light(self._tenant, more)
        too_many = not light and any(
            leased > self._within and leased + more > most * CALLS_SHARE for leased, most in scopes
        )
        if too_many or max(self._ledger.shortfall(self._tenant, more)) > 0:
            raise ResourceError(
                f"this call needs at least {format_size(nbytes)} of memory, and jobs and other open calls "
                f"leave less than that of the {format_size(limit)} allowed"
            )
