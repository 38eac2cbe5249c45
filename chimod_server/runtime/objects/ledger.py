"""The one account of host memory: what jobs need, what they cache, and pages in whatever is left."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Literal

from chimod_server.runtime.objects.store import Store
from chimod_server.runtime.settings import format_size
from chimod_server.runtime.tenants import OWNER, Tenant
from chimod_server.storage.eviction import Pool, Share
from clio_client.errors import ResourceError


class Ledger:
    def __init__(self, limit: int, store: Store) -> None:
        self.pool = Pool(limit)
        self.store = store
        self.cached: Counter[str] = Counter()  # by tenant: what jobs hold beyond their need
        self._places: Counter[tuple[str, str]] = Counter()

    def share(self, tenant: Tenant) -> Share:
        return self.pool.share(tenant.name, tenant.quota.memory, tenant.quota.weight)

    def limit(self, tenant: Tenant) -> int:
        return min(self.pool.limit, tenant.quota.memory)

    def check(self, tenant: Tenant, need: int) -> None:
        """Refuse work that would not fit even alone."""
        limit = self.limit(tenant)
        if need > limit:
            whose = "the runtime's memory" if limit == self.pool.limit else "this tenant's memory quota"
            raise ResourceError(
                f"this needs {format_size(need)} of memory ({need} bytes), and {whose} is "
                f"{format_size(limit)} ({limit} bytes)"
            )

    def within_quota(self, tenant: Tenant, need: int) -> bool:
        return self.share(tenant).charged + need <= tenant.quota.memory

    def open(self, tenant: Tenant, need: int) -> Account | None:
        """Set a job's need aside, evicting pages if that makes room. None if it must wait."""
        with self.pool.lock:
            charged = sum(share.charged for share in self.pool.shares.values())
            if charged + need > self.pool.limit or not self.within_quota(tenant, need):
                return None
            return Account(self, tenant, need)

    @contextmanager
    def place(self, tenant: Tenant, kind: Literal["uploads", "streams"]) -> Iterator[None]:
        """Count an upload or a stream against the tenant's quota of them."""
        most: int = getattr(tenant.quota, kind)
        with self.pool.lock:
            if self._places[tenant.name, kind] >= most:
                raise ResourceError(f"this tenant has {most} {kind} open, which is its quota")
            self._places[tenant.name, kind] += 1
        try:
            yield
        finally:
            with self.pool.lock:
                self._places[tenant.name, kind] -= 1

    def figures(self, tenant: Tenant = OWNER) -> dict[str, int]:
        """A tenant sees only its own use."""
        with self.pool.lock:
            shares = self.pool.shares.values() if tenant is OWNER else [self.share(tenant)]
            cached = self.cached.total() if tenant is OWNER else self.cached[tenant.name]
            pages, charged = sum(each.paged for each in shares), sum(each.charged for each in shares)
        used = {"used": pages + charged, "pages": pages, "jobs": charged - cached, "row_state": cached}
        return {"limit": self.limit(tenant), **used}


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
    def spare(self) -> int:
        with self._pool.lock:
            own = self._ledger.cached[self._tenant.name]
            left = self._pool.limit // 2 - (self._ledger.cached.total() - own)
            allowed = left if self._tenant is OWNER else min(left, self._tenant.quota.memory) // 2
            headroom = self._ledger.limit(self._tenant) // 8
            return max(0, min(allowed - own, self._pool.room(self._share) - headroom))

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

    def spill_file(self, nbytes: int) -> IO[bytes]:
        return self._ledger.store.spill_file(self._tenant, nbytes)

    def close(self, keep: int = 0) -> None:
        """Give everything back, but for a result that has yet to be collected."""
        with self._pool.lock:
            self.give(self._cached)
            keep = min(keep, self._need)
            self._pool.charge(self._share, keep - self._need)
            self._need = keep
