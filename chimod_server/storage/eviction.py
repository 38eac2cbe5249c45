"""Which pages stay in a pool of memory. Pure policy: it serves the host and a device alike.

Every pass reads a dataset from first page to last, and on such a loop least-recently-used keeps
nothing. So each dataset keeps a fixed prefix of its pages, and the rest stream past without displacing it.
Between datasets, idle ones give way, oldest first. Between tenants, each is sure of its weighted share.
"""

import math
import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(eq=False)
class Share:
    """One tenant's part of a pool, in bytes."""

    limit: float = math.inf
    weight: float = 1.0
    charged: int = 0  # what is not pages, and cannot be evicted
    paged: int = 0

    @property
    def used(self) -> int:
        return self.charged + self.paged


@dataclass(eq=False)
class Prefix:
    """The first `pages` of one dataset, for which room is set aside."""

    share: Share
    sizes: Sequence[int]  # sizes[n] is the bytes of the first n pages, up to the most that may be kept
    on_shrink: Callable[[], None]  # called under the pool's lock; must free what lies past `pages`
    pages: int = 0
    busy: bool = False

    @property
    def nbytes(self) -> int:
        return self.sizes[self.pages]


class Pool:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.lock = threading.RLock()
        self.shares: dict[str, Share] = {}
        self._kept: dict[Prefix, None] = {}  # those that hold pages, least recently used first

    def share(self, name: str, limit: float = math.inf, weight: float = 1.0) -> Share:
        with self.lock:
            share = self.shares.setdefault(name, Share())
            share.limit, share.weight = limit, weight
            return share

    @property
    def free(self) -> int:
        return self.limit - sum(share.used for share in self.shares.values())

    def room(self, share: Share) -> int:
        """The most that can be charged to a tenant without cutting into another's fair share."""
        with self.lock:
            others = (other for other in self.shares.values() if other is not share and other.paged)
            excess = sum(min(other.paged, max(0, self._excess(other, share))) for other in others)
            return int(min(share.limit - share.charged, self.free + share.paged + excess))

    def charge(self, share: Share, nbytes: int) -> None:
        """Count bytes that are not pages, and evict pages to make room. Negative bytes are given back."""
        with self.lock:
            share.charged += nbytes
            if share.used <= share.limit and self.free >= 0:
                return
            # Idle datasets go first, then other tenants' busy ones, then this tenant's.
            victims = sorted(self._kept, key=lambda p: (p.busy, p.busy and p.share is share))
            self._evict([p for p in victims if p.share is share], share.used - share.limit)
            self._evict(victims, -self.free, share)
            self._evict(victims, -self.free)  # last, even what is within a fair share

    def grow(self, prefix: Prefix) -> int:
        """Let a busy dataset keep as many pages as it fairly can. Returns how many others were evicted."""
        with self.lock:
            share, evicted = prefix.share, 0
            if want := prefix.sizes[-1] - prefix.nbytes:
                idle = [p for p in self._kept if not p.busy]
                evicted += self._evict([p for p in idle if p.share is share], share.used + want - share.limit)
                want = int(min(want, share.limit - share.used))
                evicted += self._evict(idle, want - self.free, share)
                owed = min(want, -self._excess(share, share))  # what it lacks of its fair share
                others = [p for p in self._kept if p.share is not share]
                evicted += self._evict(others, owed - self.free, share)
                self._resize(prefix, prefix.nbytes + max(0, min(want, self.free)))
            if prefix in self._kept:
                self._kept[prefix] = self._kept.pop(prefix)
            return evicted

    def remove(self, prefix: Prefix) -> None:
        with self.lock:
            self._resize(prefix, 0)

    def _excess(self, share: Share, claimant: Share) -> int:
        """How far a tenant is above its part of the pool, among those that use it or now ask to."""
        weights = sum(each.weight for each in self.shares.values() if each.used or each is claimant)
        return share.used - int(self.limit * share.weight / max(weights, share.weight))

    def _evict(self, victims: list[Prefix], nbytes: float, claimant: Share | None = None) -> int:
        """Free up to `nbytes`. Tenants other than the claimant, if there is one, keep their fair share."""
        evicted = 0
        for victim in victims:
            if nbytes <= 0:
                break
            most = nbytes
            if claimant is not None and victim.share is not claimant:
                most = min(nbytes, self._excess(victim.share, claimant))
            if most > 0:
                pages, held = victim.pages, victim.nbytes
                self._resize(victim, max(0, held - most))
                evicted, nbytes = evicted + pages - victim.pages, nbytes - (held - victim.nbytes)
        return evicted

    def _resize(self, prefix: Prefix, nbytes: float) -> None:
        pages, held = prefix.pages, prefix.nbytes
        prefix.pages = bisect_right(prefix.sizes, nbytes) - 1
        prefix.share.paged += prefix.nbytes - held
        if prefix.pages:
            self._kept.setdefault(prefix)
        else:
            self._kept.pop(prefix, None)
        if prefix.pages < pages:
            prefix.on_shrink()
