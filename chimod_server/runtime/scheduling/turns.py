"""Who has the cores now. Jobs take turns of a few milliseconds, each using every core while it lasts."""

import math
import threading
from collections import defaultdict
from time import monotonic

from chimod_server.passes.resources import Resources
from chimod_server.runtime.tenants import Tenant

SLICE = 0.005  # seconds in a turn while a job that may be short waits
LONG_SLICE = 0.015  # while only long ones wait: every switch empties the processor's caches
SHORTEST = 0.001  # a turn is not cut shorter than this for a newcomer
OVERRUN = 0.025  # after this long past its end (say, in the compiler) a turn no longer holds others up
CREDIT = 0.012  # how far behind the others a tenant that was idle may start
FEW_TENANTS = 2  # among more busy tenants, a job's first slice counts for less, in proportion
LONGEST_CHARGE = 0.2  # one overrun must not cost a tenant its turns for seconds


class Seat:
    """One job's place in the rota."""

    def __init__(self, tenant: Tenant, resources: Resources) -> None:
        self.tenant, self.resources = tenant, resources
        self.urgent = False  # it has been told to stop, and needs a turn only to clean up
        self.since: float | None = None  # when its time was last charged; None outside its turn
        self.granted = 0.0  # when its latest turn began
        self.used = 0.0  # seconds
        self.called = threading.Lock()  # released to tell it that its turn has come
        self.called.acquire()


class Turns:
    """The tenant with the least time used, for its weight, goes next. Its own jobs go round in order."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)  # by tenant
        self._lock = threading.Lock()
        self._holder: Seat | None = None
        self._displaced: Seat | None = None  # a long job that may still be finishing its step
        self._waiting: list[Seat] = []
        self._clocks: dict[str, float] = {}
        self._now = 0.0  # the clock of the tenant that is furthest behind, among those with work

    def take(self, seat: Seat) -> None:
        """Return when it is this job's turn: at once, if its turn has time left."""
        if seat is self._holder and monotonic() < seat.resources.deadline:
            return
        with self._lock:
            self._end_turn(seat)
            if self._holder:
                self._charge(self._holder)
            self._catch_up(seat.tenant)
            self._waiting.append(seat)
            if not self._holder:
                self._pass_on()
            elif self._may_cut_in(seat, self._holder):
                self._displaced = self._holder
                self._displaced.resources.deadline = monotonic()
                self._grant(seat)
            else:
                self._hurry(self._holder, seat)
        while not seat.called.acquire(timeout=OVERRUN * (1 + len(self._waiting) // 8)):
            with self._lock:
                if self._holder and self._waiting and monotonic() > self._holder.resources.deadline + OVERRUN:
                    self._pass_on()

    def leave(self, seat: Seat) -> None:
        with self._lock:
            self._end_turn(seat)
            if seat in self._waiting:  # its wait was interrupted
                self._waiting.remove(seat)
            if not self._holder:
                self._pass_on()

    def charge(self, tenant: Tenant, seconds: float) -> None:
        """Count work that took no turn, in seconds of all the cores."""
        with self._lock:
            self._catch_up(tenant)
            self.seconds[tenant.name] += seconds
            self._clocks[tenant.name] += min(seconds, LONGEST_CHARGE) / tenant.quota.weight

    def is_ahead(self, tenant: Tenant) -> bool:
        """Whether it has had more than its share, while another tenant's job wants the cores."""
        with self._lock:
            if self._holder:
                self._charge(self._holder)
            own = self._clocks.get(tenant.name, 0.0)
            return any(own > self._clock(seat) + CREDIT for seat in self._active())

    def _catch_up(self, tenant: Tenant) -> None:
        """Time spent idle earns little credit, and time spent alone leaves no debt."""
        own = self._clocks.get(tenant.name, 0.0)
        self._now = max(self._now, min(map(self._clock, self._active()), default=own))
        self._clocks[tenant.name] = max(own, self._now - CREDIT)

    def _active(self) -> list[Seat]:
        return [*self._waiting, *filter(None, [self._holder])]

    def _may_cut_in(self, newcomer: Seat, holder: Seat) -> bool:
        """A small job would spend longer waiting for a long one's step to end than working beside it."""
        is_next = all(self._clock(newcomer) <= self._clock(other) for other in self._waiting)
        is_owed = self._clock(newcomer) < self._clock(holder)
        return not newcomer.used and holder.used > LONG_SLICE and is_next and is_owed

    def _hurry(self, holder: Seat, newcomer: Seat) -> None:
        length = SHORTEST if self._clock(newcomer) < self._clock(holder) else SLICE
        end = max(holder.granted + length, monotonic())
        holder.resources.deadline = min(holder.resources.deadline, end)

    def _pass_on(self) -> None:
        displaced, self._displaced = self._displaced, None
        if displaced and displaced.since is not None:
            self._holder = displaced
        elif self._waiting:
            self._grant(min(self._waiting, key=lambda each: (not each.urgent, self._clock(each))))

    def _grant(self, seat: Seat) -> None:
        self._holder = seat
        self._waiting.remove(seat)
        seat.since = seat.granted = monotonic()
        lengths = (SLICE if other.used < LONG_SLICE else LONG_SLICE for other in self._waiting)
        seat.resources.deadline = seat.granted + min(lengths, default=math.inf)
        seat.called.release()

    def _end_turn(self, seat: Seat) -> None:
        self._charge(seat)
        seat.since = None
        if seat is self._holder:
            self._holder = None

    def _charge(self, seat: Seat) -> None:
        if seat.since is not None:
            now = monotonic()
            used, seat.since = now - seat.since, now
            cost = min(used, LONGEST_CHARGE) - self._discount(seat, used)
            seat.used += used
            self.seconds[seat.tenant.name] += used
            self._clocks[seat.tenant.name] += cost / seat.tenant.quota.weight

    def _discount(self, seat: Seat, used: float) -> float:
        """In a crowd a job's first slice is cheap, or one small job after another would each wait a round."""
        if seat.used >= SLICE:
            return 0.0
        tenants = len({each.tenant.name for each in (seat, *self._waiting)})
        return min(used, SLICE - seat.used) * max(0.0, 1 - FEW_TENANTS / tenants)

    def _clock(self, seat: Seat) -> float:
        return self._clocks.get(seat.tenant.name, 0.0)
