"""Which queued job starts next. Pure bookkeeping, under the scheduler's lock.

Tenants take turns, and each one's jobs start in order. A job that must wait for memory is overtaken by
other tenants' jobs and by small ones, but only for as long as that cannot keep it waiting for ever.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from time import monotonic
from typing import Any
from weakref import WeakSet

from chimod_server.runtime.objects.ledger import Ledger
from chimod_server.runtime.scheduling.job import Job
from chimod_server.runtime.tenants import Tenant

SMALL_SHARE = 1 / 16  # a job that needs less than this part of its tenant's memory is small
# Others wait this long for a blocked job's sake. Overtakers that still run then count as having been there
# first, and the next wait is so many times longer: in the end, longer than such jobs last.
FIRST_WAIT_SECONDS, WAIT_GROWTH = 2.0, 4


@dataclass
class _Blocked:
    """A tenant's first job that lacks memory, and who has overtaken it."""

    job: Job[Any]
    large: WeakSet[Job[Any]] = field(default_factory=WeakSet)
    small: WeakSet[Job[Any]] = field(default_factory=WeakSet)
    tenants: set[tuple[str, bool]] = field(default_factory=set)  # each with whether its job was small
    wait_seconds: float = FIRST_WAIT_SECONDS
    wait_ends: float | None = None  # None until another job waits for its sake

    def may_keep_others_waiting(self) -> bool:
        self.wait_ends = self.wait_ends or monotonic() + self.wait_seconds
        if monotonic() < self.wait_ends:
            return True
        self.large, self.small, self.tenants = WeakSet(), WeakSet(), set()
        self.wait_seconds, self.wait_ends = self.wait_seconds * WAIT_GROWTH, None
        return False


class Admission:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.running: set[Job[Any]] = set()
        self._queues: dict[str, dict[Job[Any], None]] = {}  # by tenant, in the order of their turns
        self._blocked: dict[str, _Blocked] = {}

    def add(self, job: Job[Any]) -> None:
        self._queues.setdefault(job.tenant.name, {})[job] = None

    def remove(self, job: Job[Any]) -> None:
        name = job.tenant.name
        del self._queues[name][job]
        if not self._queues[name]:
            del self._queues[name]
        if name in self._blocked and self._blocked[name].job is job:
            del self._blocked[name]

    def admit_next(self) -> Job[Any] | None:
        """A job that now has its account and counts as running, or None if all must wait."""
        if not self._queues:
            return None
        fits = Counter(job.tenant.name for job in self.running if job.counted)
        ahead: list[_Blocked] = []
        for name, queue in self._queues.items():
            in_order = True  # no earlier job of this tenant lacks memory
            too_large = math.inf  # jobs of this size are passed over
            for job in queue:
                if job.need >= too_large or (job.counted and fits[name] >= job.tenant.quota.jobs):
                    continue
                if not any(
                    self._would_starve(each, job) and each.may_keep_others_waiting() for each in ahead
                ):
                    job.account = self._ledger.open(job.tenant, job.need)
                if job.account:
                    self._start(job, ahead, ends_turn=in_order)
                    return job
                if not in_order:
                    break
                if self._is_stuck(job):  # the calls of the jobs behind it may hold what it waits for
                    too_large = job.need
                    continue
                if name not in self._blocked or self._blocked[name].job is not job:
                    self._blocked[name] = _Blocked(job)
                ahead.append(self._blocked[name])
                fits[name] += job.counted  # its place among the tenant's running fits is kept for it
                in_order, too_large = False, self._large_from(job)
        return None

    def stuck(self) -> Iterator[Job[Any]]:
        for queue in self._queues.values():
            if self._is_stuck(max(queue, key=lambda job: job.need)):
                yield from filter(self._is_stuck, queue)

    def _is_stuck(self, job: Job[Any]) -> bool:
        """Whether it would lack memory even if every running job ended: open calls hold the rest."""
        short = self._ledger.shortfall(job.tenant, job.need)
        return short.server > self._held(self.running) or short.quota > self._held(self.running, job.tenant)

    def _start(self, job: Job[Any], overtaken: list[_Blocked], ends_turn: bool) -> None:
        name, small = job.tenant.name, job.need < self._large_from(job)
        for blocked in overtaken:
            (blocked.small if small else blocked.large).add(job)
            blocked.tenants.add((name, small))
        self.remove(job)
        self.running.add(job)
        if ends_turn and name in self._queues:
            self._queues[name] = self._queues.pop(name)

    def _would_starve(self, blocked: _Blocked, job: Job[Any]) -> bool:
        """Whether only overtaking jobs like this one keep the blocked job waiting, and this one would too.

        So large jobs overtake until the jobs that were there first have ended, small ones until the large
        ones have ended too, and after that only what fits beside the blocked job. Each tenant may once.
        """
        small, own = job.need < self._large_from(job), job.tenant.name == blocked.job.tenant.name
        if (job.tenant.name, small) not in blocked.tenants:
            return False
        if not own and self._ledger.is_light(job.tenant, job.need):  # it takes nothing from others
            return False
        short = self._ledger.shortfall(blocked.job.tenant, blocked.job.need)
        if own and -job.need < short.quota <= self._held(blocked.small, job.tenant):
            return True
        if short.quota > 0:  # it waits for its own tenant's jobs, whatever others do
            return False
        if small:
            return -job.need < short.server <= self._held(blocked.small)
        return -job.need < short.server - self._held(blocked.small) <= self._held(blocked.large)

    def _held(self, jobs: Iterable[Job[Any]], tenant: Tenant | None = None) -> int:
        """The memory of those of the jobs that still run, or only of one tenant's."""
        running = (job for job in jobs if job in self.running)
        return sum(job.memory for job in running if tenant is None or job.tenant.name == tenant.name)

    def _large_from(self, job: Job[Any]) -> float:
        return self._ledger.limit(job.tenant) * SMALL_SHARE
