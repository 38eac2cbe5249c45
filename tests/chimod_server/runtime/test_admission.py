"""Who gets memory next, on a runtime of 64 MiB. A tenant's default quota there is 48 MiB."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from chimod_server.runtime.objects.ledger import Lease, Ledger
from chimod_server.runtime.scheduling import scheduler
from chimod_server.runtime.scheduling.admission import Admission
from chimod_server.runtime.scheduling.job import Job
from chimod_server.runtime.tenants import OWNER, Quota, Tenant
from clio_client.contract.backend import FitRequest
from clio_client.errors import ResourceError
from tests.chimod_server.runtime.toy import ToyParams

X = np.ones((1024, 8), np.float32)
MIB = 1 << 20


class Idle(Job):
    counted = True

    def steps(self, resources):
        raise AssertionError("these jobs are only counted")


@pytest.fixture
def queue():
    """Admission alone, with no threads: the test says when each job ends."""
    admission, running = Admission(Ledger(64 * MIB, None)), []

    def admit():
        while job := admission.admit_next():
            job.state = "running"
            running.append(job)

    def add(name, mebibytes, **quota):
        admission.add(job := Idle(Tenant(name, Quota(**quota)), int(mebibytes * MIB)))
        admit()
        return job

    def end(job):
        job.account.close()
        admission.running.remove(job)
        running.remove(job)
        job.state = "done"
        admit()

    return SimpleNamespace(add=add, end=end, running=running)


def states(*jobs):
    return [job.state for job in jobs]


def test_a_waiting_job_holds_up_only_its_own_tenants_large_jobs(queue):
    first, second, third, small = (queue.add("ada", need, memory=64 * MIB) for need in (33, 33, 10, 1))
    assert states(first, second, third, small) == ["running", "queued", "queued", "running"]
    for _ in range(5):
        other = queue.add("bob", 20)
        assert other.state == "running"
        queue.end(other)
    queue.end(first)
    assert states(second, third) == ["running", "running"]


def test_tenants_take_turns_however_many_jobs_they_queue(queue):
    jobs, order = [queue.add(name, 40) for name in "aaaaabbcc"], ""
    while queue.running:
        (job,) = queue.running
        order += job.tenant.name
        queue.end(job)
    assert (order, set(states(*jobs))) == ("aabcabcaa", {"done"})


def test_a_tenant_with_nothing_can_start_a_small_job_beside_tenants_who_want_everything(queue):
    for name in "ada", "bob", "cy":
        for _ in range(40):
            queue.add(name, 2, jobs=40)
    assert sum(job.need for job in queue.running) >= 64 * MIB
    assert queue.add("dee", 3).state == "running"


@pytest.mark.parametrize("seed", range(20))
def test_no_stream_of_overlapping_jobs_starves_a_large_one(queue, seed):
    """Three tenants and the large job's own keep their queues full, and the oldest running job ends."""
    chance = random.Random(seed)
    sizes = {name: chance.choice([0.5, 2, 5, 14]) for name in ("ada", "bob", "cy", "dee")}
    for name, need in sizes.items():
        queue.add(name, need)
    large = queue.add("ada", chance.choice([30, 47.9, 48]))
    for _ in range(100):
        if large.state == "running":
            return
        for name, need in sizes.items():
            queue.add(name, need)
        queue.end(queue.running[0])
        assert sum(job.need for job in queue.running) <= (64 + 4 * 4) * MIB
    pytest.fail("the large job never started")


def test_an_overtaker_that_never_ends_holds_others_up_only_for_a_while(queue, monkeypatch):
    now = [1.0]
    monkeypatch.setattr("chimod_server.runtime.scheduling.admission.monotonic", lambda: now[0])
    first, blocked = queue.add("ada", 30), queue.add("ada", 40)
    queue.add("bob", 30)
    queue.end(first)
    queue.end(queue.add("cy", 10))
    waiting, light = queue.add("cy", 10), queue.add("dee", 2)
    assert states(blocked, waiting, light) == ["queued", "queued", "running"]
    now[0] += 2
    queue.end(light)
    assert states(blocked, waiting) == ["queued", "running"]


def test_a_tenants_default_quota_is_a_share_of_the_memory(tenant):
    assert tenant("ada").status().memory["limit"] == 48 * MIB


def test_a_caller_is_turned_away_when_only_unread_results_hold_the_memory(runtime, owner, monkeypatch):
    monkeypatch.setattr(scheduler, "STUCK_SECONDS", 0.2)
    name, unread = owner.register(X).name, Lease(runtime.ledger, OWNER)
    unread.resize((48 + 40) * MIB)
    assert owner.status().memory["calls"] == 40 * MIB
    submitted = owner.submit(name, ToyParams(need=30 * MIB))
    assert owner.fit(name, ToyParams(need=20 * MIB)).counts == [1024]
    with pytest.raises(ResourceError, match="results that are not being read"):
        runtime.backend().fit(FitRequest(name, ToyParams(need=30 * MIB)))
    assert submitted.info().state == "queued"
    unread.resize(0)
    assert submitted.result().counts == [1024]


def test_calls_get_through_when_jobs_and_other_tenants_calls_hold_everything():
    ledger = Ledger(64 * MIB, None)
    ada, bob, cy = (Tenant(name, Quota()) for name in ("ada", "bob", "cy"))
    assert ledger.open(OWNER, 64 * MIB)
    for tenant, most in (ada, 48), (bob, 4), (cy, 4):
        Lease(ledger, tenant).resize((most + 4) * MIB)  # 4 as a tenant that holds little
        with pytest.raises(ResourceError, match="of the 48 MiB allowed"):
            Lease(ledger, tenant).resize(1)
