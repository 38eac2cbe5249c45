"""Connections that break, callers that stall or vanish, and servers that stop."""

import asyncio
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from benchmarks import soak
from clio_client import AsyncKMeansClient, ClioError, KMeansClient, KMeansParams, Model, errors
from tests.chimod_server.runtime.toy import ToyParams, ToyResult
from tests.end_to_end.proxy import relaying
from tests.serving import ROOT, eventually

X = np.arange(12, dtype=np.float32).reshape(6, 2)
STUCK = ToyParams(steps=9, pause_at=4)


def running(client):
    return client.status().queue["running"]


@pytest.fixture
def relayed(shared, tenant):
    with relaying(shared.address) as proxy, KMeansClient(proxy.address, shared.tokens[tenant()]) as client:
        yield proxy, client


def test_a_call_whose_reply_is_dropped_happens_once(relayed):
    proxy, client = relayed

    def dropping(replies_to_pass, call, *args, **kwargs):
        cuts, proxy.replies_to_pass = proxy.cuts, replies_to_pass
        outcome = call(*args, **kwargs)
        assert proxy.cuts == cuts + 1
        return outcome

    assert dropping(0, client.register, iter([X]), name="early").rows == 6
    assert dropping(1, client.register, iter([X]), name="late").rows == 6
    job = dropping(0, client.submit, "late", ToyParams(steps=3))
    assert dropping(1, job.result).iterations == 3
    assert dropping(0, client.save_model, Model(X), "saved").k == 6
    drawn = dropping(0, client.fit, X, KMeansParams(2, init="random"), save_as="fitted")
    assert client.model("fitted").centers.tobytes() == drawn.centers.tobytes()
    assert dropping(0, client.predict, "saved", iter([X])).labels.tolist() == [0, 1, 2, 3, 4, 5]
    dropping(0, client.drop, "early")
    dropping(0, client.drop_model, "saved")
    assert [len(found) for found in (client.datasets(), client.models(), client.jobs())] == [1, 1, 1]


def test_a_cut_upload_is_sent_again_if_it_can_be(relayed):
    proxy, client = relayed
    rows = np.ones((3 << 18, 1), np.float32)
    proxy.bytes_to_pass = 2 << 20
    assert client.register(rows, name="array").rows == len(rows)
    proxy.bytes_to_pass = 2 << 20
    with pytest.raises(errors.UnavailableError, match="cannot be read again"):
        client.register(iter([rows, rows]), name="iterator")
    assert (proxy.cuts, len(client.datasets())) == (2, 1)


def test_a_watcher_reattaches_where_it_was(relayed):
    proxy, client = relayed
    job, seen = client.submit(X, ToyParams(steps=40, tag="slow")), []
    proxy.replies_to_pass = 2
    seen += [event.iteration for event in job.events()]
    assert seen == list(range(1, 41))


def test_no_server_is_a_clear_error(tmp_path_factory):
    address = f"unix:{tmp_path_factory.mktemp('s')}/none"
    with KMeansClient(address, retry_seconds=0.1) as client:
        for call in (client.status, lambda: client.register(X), lambda: client.predict("m", X)):
            with pytest.raises(errors.UnavailableError, match=f"no server answers at {address}"):
                call()
    with pytest.raises(ClioError, match="closed"):
        client.status()


def test_stalled_readers_hold_up_nobody(shared, tenant):
    staller, other = shared.client(tenant(streams=3)), shared.client(tenant())
    dataset = staller.register(np.ones((4 << 20, 1), np.float32), name="long")
    stalled = [staller.predict_stream(Model(X[:, :1]), dataset) for _ in range(3)]
    for stream in stalled:
        next(stream)
    with pytest.raises(errors.ResourceError, match="3 streams"):
        staller.fit(X, KMeansParams(2))
    assert other.fit(X, KMeansParams(2)).counts.sum() == 6
    staller.drop(dataset)  # a call that is not a stream still gets in
    assert sum(len(part.labels) for part in stalled.pop()) > 3 << 20
    for stream in stalled:
        stream.close()
    eventually(lambda: staller.status().memory["used"] == 0)


def run_python(code, *arguments):
    return subprocess.Popen([sys.executable, "-c", code, *arguments], cwd=ROOT)


def test_a_fit_whose_caller_dies_is_cancelled(shared, tenant):
    name = tenant()
    code = """
import sys, clio_client, tests.chimod_server.runtime.toy as toy
clio_client.KMeansClient(*sys.argv[1:]).fit([[1]], toy.ToyParams(pause_at=1))
"""
    client = shared.client(name)
    with run_python(code, shared.address, shared.tokens[name]) as caller:
        try:
            eventually(lambda: running(client))
        finally:
            caller.kill()
    eventually(lambda: not running(client))


def test_a_client_works_on_both_sides_of_a_fork_and_imports_little(shared, tenant):
    code = """
import os, signal, sys
from clio_client import KMeansClient, KMeansParams
assert "grpc" not in sys.modules
client = KMeansClient(*sys.argv[1:])
dataset = client.register([[0], [1], [10]])
fit = lambda: client.fit(dataset, KMeansParams(2, init="first")).objective
assert fit() == 0.5
for _ in range(3):
    if not (child := os.fork()):
        signal.alarm(60)
        client.register([[1]])
        objective = fit()
        client.close()
        os._exit(objective != 0.5)
    assert fit() == 0.5 and os.waitpid(child, 0)[1] == 0
assert client.datasets() == [dataset]
assert not {"numba", "scipy", "pandas", "chimod_server"} & set(sys.modules)
"""
    with run_python(code, shared.address, shared.tokens[tenant()]) as process:
        assert process.wait() == 0


def test_asyncio_calls_overlap_and_cancel(shared, tenant):
    async def blocks():
        for _ in range(3):
            await asyncio.sleep(0)
            yield X

    async def scenario():
        async with AsyncKMeansClient(shared.address, shared.tokens[tenant(jobs=40)]) as client:
            assert (await client.register(blocks())).rows == 18
            fits = [asyncio.create_task(client.fit(X, STUCK)) for _ in range(40)]
            while (await client.status()).queue["running"] < 40:
                await asyncio.sleep(0.01)
            for fit in fits:
                fit.cancel()
            while (await client.status()).queue["running"]:
                await asyncio.sleep(0.01)
            assert all(fit.cancelled() for fit in fits)

    asyncio.run(asyncio.wait_for(scenario(), 120))


def test_sigterm_drains_and_a_watcher_follows_the_job_over_the_restart(serve):
    server = serve("--drain-seconds", "120")
    client, impatient = server.client(retry_seconds=120), server.client(retry_seconds=0)
    job = client.submit(X, STUCK)
    events = job.events()
    assert [next(events).iteration for _ in range(3)] == [1, 2, 3]
    with ThreadPoolExecutor() as pool, grpc.insecure_channel(server.address) as channel:
        health = HealthStub(channel).Watch(HealthCheckRequest())
        assert next(health).status == HealthCheckResponse.SERVING
        result = pool.submit(job.result)

        def blocks():
            yield X
            server.process.terminate()
            assert [reply.status for reply in health] == [HealthCheckResponse.NOT_SERVING]
            with pytest.raises(errors.UnavailableError, match="shutting down"):
                impatient.status()
            yield X

        assert client.register(blocks(), name="in time").rows == 12
        assert server.process.wait(60) == 0
        server.start()
        assert [event.iteration for event in events] == [4, 5, 6, 7, 8, 9]
        assert isinstance(result.result(), ToyResult)
        assert result.result().resumed_at == 3


def test_a_device_fault_stops_the_server(serve):
    server = serve()
    with pytest.raises(ClioError):
        server.client(retry_seconds=0).fit(X, ToyParams(steps=2, pause_at=2, tag="fault"))
    assert server.process.wait(60) == 1
    assert "an illegal address" in server.log().splitlines()[-1]


def test_a_frozen_server_meets_the_deadline(serve):
    server = serve()
    client = server.client(timeout=0.2)
    server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(errors.DeadlineError):
        client.status()


def test_kills_lose_nothing_that_was_acknowledged():
    report = soak.kills(count=5, seed=0)
    assert report.acknowledged > 5
    assert report.faults == []


def test_threads_and_clients_share_a_server(shared, tenant):
    clients = [shared.client(tenant()) for _ in range(2)]
    report = soak.crowd(clients * 4, seconds=1)
    assert report.acknowledged >= 8
    assert report.faults == []
