import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from chimod_server.passes.resources import Resources
from chimod_server.runtime.jobs.fits import Fits
from chimod_server.runtime.objects.store import DAY
from chimod_server.runtime.scheduling import job as job_module
from chimod_server.runtime.scheduling import turns
from chimod_server.runtime.tenants import Quota, Tenant
from clio_client import MAIN_STAGE, KMeansClient, KMeansParams
from clio_client.contract.backend import FitRequest, SaveAs
from clio_client.errors import ClioError, DeadlineError, JobCancelledError, UnavailableError
from tests import oracle
from tests.chimod_server.runtime.toy import ToyParams, ToyResult

X = np.random.default_rng(0).integers(50, size=(3000, 8)).astype(np.float32)


def test_a_third_party_module_is_found_by_its_entry_point(runtime, owner, toy):
    assert {"ml_kmeans", "toy"} <= set(owner.status().modules)
    assert owner.fit(owner.register(X, page_rows=100), ToyParams()).centroids.tolist() == X.sum(0).tolist()
    figures = {(metric.name, *metric.labels.values()): metric.value for metric in runtime.metrics()}
    assert figures["clio_module_figure", "toy", "answer"] == 42
    assert figures["clio_jobs_ended_total", "", "done"] == 1
    assert figures["clio_page_events_total", "faults"] == 30
    runtime.close()
    assert not toy.alive


def test_a_submitted_fit_replays_its_events_and_result_after_a_restart(start, runtime, owner):
    expected = oracle.fit(X, X[:4], 5)
    job = owner.submit(X, KMeansParams(4, 5), labels=True)
    events = list(job.events())
    assert [event.moved for event in events] == expected.moved
    runtime.close()
    job = KMeansClient(backend=start().backend()).job(job.id)
    assert list(job.events()) == events
    assert (job.info().state, job.info().iteration) == ("done", 5)
    assert job.result().labels is not None
    oracle.assert_same(job.result(), expected)


def test_the_log_has_only_iterations_and_replays_from_the_first(start, runtime, owner):
    seen = []
    owner.fit(X, ToyParams(steps=2), progress=seen.append)
    assert [event.stage for event in seen] == ["warming up", MAIN_STAGE, MAIN_STAGE]
    job = owner.submit(X, ToyParams(steps=12_000))
    job.result()
    runtime.close()
    assert [event.iteration for event in start().backend().events(job.id)] == list(range(1, 12_001))


def test_a_full_log_lets_go_of_its_middle(runtime, owner, monkeypatch):
    monkeypatch.setattr("chimod_server.runtime.scheduling.events.FIRST_EVENTS", 3)
    monkeypatch.setattr("chimod_server.runtime.scheduling.events.LATEST_EVENTS", 4)
    submitted = owner.submit(X, ToyParams(steps=25))
    submitted.result()
    job = runtime.backend().find(submitted.id)
    for cursor, kept in (0, [1, 2, 3, *range(20, 26)]), (10, range(20, 26)), (22, [23, 24, 25]), (25, []):
        events, after = job.log.after(cursor)
        assert ([event.iteration for event in events], after) == (list(kept), 25)


def test_one_request_id_makes_one_job_and_one_model(runtime, owner):
    backend, name = runtime.backend(), owner.register(X).name
    request = FitRequest(name, ToyParams(), request_id="first")
    with ThreadPoolExecutor(4) as threads:
        assert len({info.id for info in threads.map(backend.submit, [request] * 4)}) == 1
    request = FitRequest(name, KMeansParams(init="first"), save_as=SaveAs("model"), request_id="second")
    assert backend.fit(request).seed == backend.fit(request).seed
    assert (len(owner.jobs()), len(owner.models())) == (1, 1)


def test_cancelling_frees_everything_and_is_remembered(start, runtime, owner, toy):
    job = owner.submit(X, ToyParams(steps=5, pause_at=3, need=1 << 20), save_as="model")
    assert toy.paused.acquire(timeout=30)
    with pytest.raises(DeadlineError, match="still running"):
        job.result(timeout=0)
    job.cancel()
    assert (owner.status().memory["used"], owner.models()) == (0, [])
    runtime.close()
    job = KMeansClient(backend=start().backend()).job(job.id)
    assert [event.iteration for event in job.events()] == [1, 2]
    with pytest.raises(JobCancelledError):
        job.result()


def test_a_blocking_fit_ends_when_its_caller_goes(runtime, owner, toy):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        owner.fit(X, ToyParams(pause_at=1), progress=interrupt)
    job = runtime.backend().start(FitRequest(owner.register(X).name, ToyParams(pause_at=1), labels=True))
    assert [info.id for info in owner.jobs()] == [job.id]
    runtime.scheduler.release(job)
    assert job.wait(30)
    assert (job.state, owner.jobs(), owner.status().memory["jobs"]) == ("cancelled", [], 0)


def test_an_internal_error_is_logged_and_not_shown(owner, toy, caplog):
    toy.on_step = lambda *_: {}["a secret"]
    job = owner.submit(X, ToyParams())
    with pytest.raises(ClioError, match=job.id) as raised:
        job.result()
    assert "a secret" in caplog.text
    assert "a secret" not in str(raised.value)
    assert job.info().state == "failed"


def test_a_name_taken_during_a_fit_does_not_lose_the_result(owner, toy):
    job = owner.submit(X, ToyParams(pause_at=1), save_as="model")
    owner.fit(X, ToyParams(), save_as="model")
    toy.gate.set()
    with pytest.warns(UserWarning, match="not saved"):
        assert job.result().counts == [3000]


def test_a_drain_parks_submitted_jobs_and_lets_waiting_callers_finish(start, runtime, owner, toy, files):
    submitted = owner.submit(X, ToyParams(steps=6, pause_at=4))
    parked = runtime.backend().find(submitted.id)
    waited_for = runtime.backend().start(FitRequest(owner.register(X, "rows").name, ToyParams(pause_at=1)))
    assert all(toy.paused.acquire(timeout=30) for _ in range(2))
    parked.subscribe(toy.gate.set)
    runtime.scheduler.drain(30)
    assert waited_for.state == "done"
    for call in submitted.result, lambda: owner.fit("rows", ToyParams()), lambda: owner.register(X):
        with pytest.raises(UnavailableError):
            call()
    runtime.close()
    job = KMeansClient(backend=start().backend()).job(submitted.id)
    assert [event.iteration for event in job.events()] == [1, 2, 3, 4, 5, 6]
    assert isinstance(job.result(), ToyResult)
    assert job.result().resumed_at == 3
    assert (len(files("*.values")), files("*.checkpoint")) == (1, [])


@pytest.mark.parametrize("stop_after", [2, 7])
def test_a_parked_fit_with_a_drawn_seed_resumes_to_the_same_bits(
    start, runtime, owner, monkeypatch, stop_after
):
    def record_and_park(job, event):
        if job.log.count == stop_after:
            runtime.scheduler.stop(job, UnavailableError(), park=True)
        return record(job, event)

    record, options = job_module.Job.record, {"k": 6, "iters": 5, "init": "random", "n_init": 3}
    with monkeypatch.context() as patch:
        patch.setattr(job_module.Job, "record", record_and_park)
        job = owner.submit(X, KMeansParams(**options))
        with pytest.raises(UnavailableError):
            job.result()
    runtime.close()
    client = KMeansClient(backend=start().backend())
    resumed, events = client.job(job.id).result(), []
    oracle.assert_same(
        resumed, client.fit(X, KMeansParams(**options, seed=resumed.seed), progress=events.append)
    )
    moved = [event.moved for event in events if event.stage == MAIN_STAGE]
    assert [event.moved for event in client.job(job.id).events()] == moved


def test_a_dataset_whose_time_ran_out_during_an_outage_is_kept_for_its_job(
    start, runtime, owner, monkeypatch
):
    job = owner.submit(owner.register(X, "rows", lifecycle_days=1), ToyParams(steps=2, pause_at=2))
    runtime.close()
    later, resume = time.time() + 2 * DAY, Fits.resume
    monkeypatch.setattr(time, "time", lambda: later)
    monkeypatch.setattr("chimod_server.runtime.upkeep.SERVER_SECONDS", 0.001)
    monkeypatch.setattr(Fits, "resume", lambda *arguments: (time.sleep(0.05), resume(*arguments)))
    again = start()
    again.modules.get("toy").gate.set()
    assert again.backend().result(job.id).counts == [3000]


def test_a_device_fault_fails_the_job_that_met_it_and_parks_the_others(start, runtime, owner, toy):
    def fault(tag, _):
        if tag:
            runtime._faulted("a bad address")
            raise runtime.fault

    reported = []
    runtime._on_fatal, toy.on_step = reported.append, fault
    bystander = owner.submit(X, ToyParams(steps=3, pause_at=2))
    assert toy.paused.acquire(timeout=30)
    culprit = owner.submit(X, ToyParams(tag="culprit"))
    with pytest.raises(ClioError, match="a bad address"):
        culprit.result()
    assert reported == [runtime.fault]
    runtime.close()
    backend = start().backend()
    assert (backend.result(bystander.id).resumed_at, backend.job(culprit.id).state) == (1, "failed")


def test_a_job_that_no_longer_fits_fails_at_the_restart(start, runtime, owner, files):
    job = owner.submit(X, ToyParams(pause_at=1, need=30 << 20))
    runtime.close()
    with pytest.raises(ClioError, match="memory is 8 MiB"):
        start(memory=8 << 20).backend().result(job.id)
    assert not files("*.values")


@pytest.mark.parametrize("weight", [1, 3])
def test_turns_follow_weights_and_not_the_number_of_jobs(tenant, toy, monkeypatch, weight):
    """Time passes only as steps are taken, so a loaded machine cannot change the shares."""
    steps, enough = [], threading.Event()
    ada, bob = tenant("ada", jobs=10), tenant("bob", weight=weight)
    toy.on_step = lambda tag, _: (steps.append(tag), len(steps) > 3000 and enough.set())
    for client, tag in [(ada, "ada")] * 10 + [(bob, "bob")]:
        client.submit(X, ToyParams(steps=10**6, pause_at=1, tag=tag))
        assert toy.paused.acquire(timeout=30)
    now = turns.monotonic()
    monkeypatch.setattr(turns, "monotonic", lambda: now + 0.001 * len(steps))
    toy.gate.set()
    assert enough.wait(60)
    counts = Counter(steps[1000:3000])
    assert counts["bob"] / counts["ada"] == pytest.approx(weight, rel=0.05)


def test_a_step_that_never_yields_does_not_hold_others_up(owner, toy):
    stuck, free = threading.Event(), threading.Event()
    toy.on_step = lambda tag, _: tag and (stuck.set(), free.wait(60))
    job = owner.submit(X, ToyParams(tag="stuck"))
    assert stuck.wait(30)
    assert owner.fit(X, ToyParams()).counts == [3000]
    assert job.info().iteration == 0
    free.set()


def test_concurrent_fits_under_tight_memory_get_the_right_answers(start):
    runtime, rows = start(memory=12 << 20), np.tile(X, (40, 1))
    client, expected = KMeansClient(backend=runtime.backend()), oracle.fit(X, X[:4], 5)
    datasets = [client.register(rows, cache_pages=pages) for pages in (None, None, 1, 3)]
    with ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda rows: client.fit(rows, KMeansParams(4, 5, init="first")), datasets * 6)
        assert {result.centers.tobytes() for result in results} == {expected.centers.tobytes()}
    memory = client.status().memory
    assert memory["used"] == memory["pages"] <= memory["limit"]


def test_a_new_job_works_beside_a_long_ones_step_and_then_hands_the_cores_back(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(turns, "monotonic", lambda: now[0])
    rota = turns.Turns()
    long, small = (turns.Seat(Tenant(name, Quota()), Resources()) for name in ("ada", "bob"))
    rota.take(long)
    now[0] = 1.0
    rota.take(small)  # the clock stands still, so this would never return if it waited
    assert (long.resources.deadline, small.since) == (1.0, 1.0)
    rota.leave(small)
    assert rota._holder is long


def test_time_on_an_idle_runtime_leaves_a_tenant_no_debt(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(turns, "monotonic", lambda: now[0])
    rota, ada = turns.Turns(), Tenant("ada", Quota())
    for _ in range(30):
        rota.take(seat := turns.Seat(ada, Resources()))
        now[0] += 0.1
        rota.leave(seat)
    rota.take(turns.Seat(Tenant("bob", Quota()), Resources()))
    now[0] += 0.15
    assert not rota.is_ahead(ada)
