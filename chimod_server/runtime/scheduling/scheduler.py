"""From queue to end: a job waits for memory and a place, then runs a step at a time in its turns."""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial
from time import monotonic
from typing import Any

from chimod_server.devices.cuda import Gpu
from chimod_server.passes.steps import Checkpoint, Steps
from chimod_server.runtime.objects.ledger import Ledger
from chimod_server.runtime.objects.sizes import bytes_of, clear_variables
from chimod_server.runtime.scheduling.admission import Admission
from chimod_server.runtime.scheduling.job import Job, final_state
from chimod_server.runtime.scheduling.threads import JobThreads
from chimod_server.runtime.scheduling.turns import Turns
from chimod_server.runtime.settings import format_size
from chimod_server.runtime.tenants import Tenant
from clio_client.contract.results import Event
from clio_client.errors import ClioError, JobCancelledError, ResourceError, UnavailableError

type OnEvent = Callable[[Event], None] | None

STUCK_SECONDS = 5.0  # how long a caller waits for memory that only other open calls can free
STOP_SECONDS = 10.0  # how long a drain waits for a job that it has told to stop

log = logging.getLogger(__name__)


class Scheduler:
    def __init__(self, ledger: Ledger, gpu: Gpu) -> None:
        self.ledger, self._gpu = ledger, gpu
        self.turns = Turns()
        self.outcomes: Counter[tuple[str, str]] = Counter()  # of fits, by tenant and final state
        self.on_wait: Callable[[str, float], None] = lambda tenant, seconds: None  # told as each fit starts
        self._lock = threading.RLock()
        self._threads = JobThreads()
        self._admission = Admission(ledger)
        self._running = self._admission.running
        self._queued: dict[Job[Any], Callable[[], None]] = {}  # each with what sets it going
        self._stuck_since: dict[Job[Any], float] = {}
        self._started = self._draining = False
        ledger.on_room = self._admit

    def open(self) -> None:
        """Until now jobs only queue, so that those that resume after a restart get fair turns."""
        self._started = True
        self._admit()

    def check_open(self) -> None:
        if self._draining:
            raise UnavailableError("the runtime is shutting down")

    def check(self, job: Job[Any]) -> None:
        """Refuse a job that can never run, or that the tenant's queue has no room for."""
        self.check_open()
        self.ledger.check(job.tenant, job.need)
        quota = job.tenant.quota
        if not job.counted or quota.queued > len(self._queued) + len(self._running):
            return
        counts = self.counts(job.tenant)
        if sum(counts.values()) >= quota.jobs + quota.queued:
            raise ResourceError(
                f"{counts['running']} jobs are running and {counts['queued']} are queued, and the quota is "
                f"{quota.jobs} running and {quota.queued} queued; try again when one ends"
            )

    def counts(self, tenant: Tenant | None = None) -> dict[str, int]:
        with self._lock:
            return {
                state: sum(job.counted and (not tenant or job.tenant.name == tenant.name) for job in jobs)
                for state, jobs in (("running", self._running), ("queued", self._queued))
            }

    def jobs(self) -> list[Job[Any]]:
        """All that have not ended, the queued ones first."""
        with self._lock:
            return [*self._queued, *self._running]

    def start[J: Job[Any]](self, job: J) -> J:
        """Run a job that passed `check` on a thread of its own, once it is admitted."""
        self._enqueue(job, partial(self._threads.run, partial(self._run_detached, job)))
        return job

    def run[T](self, job: Job[T], on_event: OnEvent = None) -> T:
        """Run it on the caller's thread, which spares a small job two hand-offs."""
        admitted = threading.Event()
        job.subscribe(admitted.set)
        try:
            try:
                self._enqueue(job, admitted.set)
                admitted.wait()
            except BaseException as interrupt:
                self.stop(job, interrupt)
            if job in self._running:
                self._run(job, on_event)
            job.wait()
            return job.result()
        finally:
            self.release(job)

    def _enqueue(self, job: Job[Any], go: Callable[[], None]) -> None:
        with self._lock:
            self._queued[job] = go
            self._admission.add(job)
            self._admit()
        if self._draining:
            self._shut_down(job)

    def _admit(self) -> None:
        with self._lock:
            while self._started and not self._draining and (job := self._admission.admit_next()):
                assert job.account
                job.seat.resources.budget, job.state = job.account, "running"
                self._queued.pop(job)()

    def enforce(self) -> None:
        """Call every so often: stops jobs that are past their time, and turns away callers who are stuck."""
        self._admit()  # a running job may have given back a cache
        now = monotonic()
        with self._lock:
            running = list(self._running)
            stuck = (job for job in self._admission.stuck() if not job.durable)
            self._stuck_since = {job: self._stuck_since.get(job, now) for job in stuck}
        for job in running:
            if (most := job.tenant.quota.job_seconds) and job.seconds > most:
                self.stop(job, ResourceError(f"job {job.id} ran for longer than the quota of {most:g} s"))
        for job, since in self._stuck_since.items():
            if now - since > STUCK_SECONDS and job.account is None:
                message = (
                    f"this needs {format_size(job.need)} of memory, which open calls hold: results that "
                    "are not being read, or requests that wait"
                )
                self.stop(job, ResourceError(message))

    def _run_detached(self, job: Job[Any]) -> None:
        self._run(job, None)
        clear_variables(job.error)
        del job  # which its error's traceback would reach through this frame

    def _run[T](self, job: Job[T], on_event: OnEvent) -> None:
        if job.counted:
            waited = monotonic() - job.queued_at
            self.on_wait(job.tenant.name, waited)
            _log_job("job started", job, waited=round(waited, 6), memory=job.need)
        value, error = None, None
        try:
            value = self._drive(job, on_event)
        except BaseException as raised:
            error = raised
        finally:
            self.turns.leave(job.seat)
        self._end(job, value, error)

    def _drive[T](self, job: Job[T], on_event: OnEvent) -> T:
        quota = job.tenant.quota
        job.seat.resources.device = self._gpu.share(job.tenant.name, quota.device_memory, quota.weight)
        with closing(_explained(job)) as steps:
            next(steps)
            while True:
                self.turns.take(job.seat)
                if job.stopping is not None:
                    raise job.stopping
                try:
                    step = next(steps)
                except StopIteration as stop:
                    value: T = stop.value
                    return value
                if isinstance(step, Event):
                    event = job.record(step)
                    if on_event:
                        on_event(event)
                elif isinstance(step, Checkpoint) and job.note(step):
                    self.turns.leave(job.seat)
                    job.save()

    def _end[T](self, job: Job[T], value: T | None, error: BaseException | None) -> None:
        try:
            value = job.conclude(value, error)
        except BaseException as raised:
            value, error = None, _public(job, raised) if isinstance(raised, Exception) else raised
        with self._lock:
            if job.account:
                job.account.close(keep=0 if job.released else bytes_of(value))
            self._running.discard(job)
            if job.counted and not job.parked:
                self.outcomes[job.tenant.name, final_state(error)] += 1
            self._admit()
        if job.counted:
            state = "parked" if job.parked else final_state(error)
            _log_job("job ended", job, state=state, seconds=round(job.seconds, 6), cause=error)
        job.end(value, error)

    def stop(self, job: Job[Any], error: BaseException, park: bool = False) -> None:
        """End a job with this error: now if it is queued, otherwise at its next step."""
        with self._lock:
            if job.stopping is not None or not (job in self._queued or job in self._running):
                return
            job.parked, job.stopping, job.seat.urgent = park, error, True
            job.seat.resources.deadline = monotonic()
            if self._queued.pop(job, None) is None:
                return
            self._admission.remove(job)
        self._end(job, None, error)

    def cancel(self, job: Job[Any]) -> None:
        self.stop(job, JobCancelledError(f"job {job.id} was cancelled"))

    def release(self, job: Job[Any]) -> None:
        """Its caller has the result, or has gone: free the result's memory, or cancel the job."""
        with self._lock:
            job.released = True
            if job.account and job.memory and job not in self._running:
                job.account.close()
                self._admit()
        if not job.ended:
            self.cancel(job)

    def park(self) -> list[Job[Any]]:
        """Admit no more, and stop the submitted jobs that are not in mid-turn. Returns every job."""
        with self._lock:
            self._draining = True
        jobs = self.jobs()
        for job in jobs:
            if job.durable and job.seat.since is None:
                self._shut_down(job)
        return jobs

    def drain(self, grace: float) -> None:
        """Refuse new work, park the jobs that resume after a restart, and give the others time to end."""
        jobs = self.park()
        for job in jobs:
            if job.durable or job.state == "queued":
                self._shut_down(job)
        _wait_for(jobs, grace)
        for job in jobs:
            self._shut_down(job)
        _wait_for(jobs, STOP_SECONDS)

    def _shut_down(self, job: Job[Any]) -> None:
        later = "it resumes when the server starts again" if job.durable else "run it again"
        error = UnavailableError(f"the runtime shut down before job {job.id} ended; {later}")
        self.stop(job, error, park=job.durable)


def _log_job(message: str, job: Job[Any], **fields: object) -> None:
    log.info(message, extra={"fields": {"job": job.id, "tenant": job.tenant.name, **fields}})


def _wait_for(jobs: list[Job[Any]], seconds: float) -> None:
    deadline = monotonic() + seconds
    for job in jobs:
        job.wait(max(0, deadline - monotonic()))


def _explained[T](job: Job[T]) -> Steps[T]:
    """Its first step is the job's `begin`."""
    try:
        job.begin()
        yield None
        return (yield from job.steps(job.seat.resources))
    except Exception as error:
        raise _public(job, error) from (error.__cause__ if isinstance(error, ClioError) else error)


def _public(job: Job[Any], error: Exception) -> ClioError:
    """The text of an error that is not ours goes to the log alone: it may hold anything."""
    if isinstance(error, ClioError):
        return error
    if isinstance(error, MemoryError):
        return ResourceError(f"the machine ran out of memory in job {job.id}")
    log.error("job failed", exc_info=error, extra={"fields": {"job": job.id, "tenant": job.tenant.name}})
    return ClioError(f"job {job.id} failed with an internal error; the log has the details under that id")
