"""Whatever the module, the start and the call, a job allocates no more than the ledger counts for it."""

import gc
import itertools
import tracemalloc
import weakref
from dataclasses import replace

import numpy as np
import pytest

from chimod_server.engine.modules import Modules
from chimod_server.runtime.objects.ledger import Account
from clio_client import KMeansParams
from clio_client.contract.backend import FitRequest
from clio_client.contract.blocks import Block
from tests.chimod_server.runtime import awkward
from tests.chimod_server.runtime.toy import ToyParams
from tests.serving import eventually

SECONDS = 0.1  # after which a job is cancelled; `scripts/bench soak admitted` waits longer, and draws more
LEAST_REQUESTS, MOST_DRAWS = 4, 30  # for a module, and for one request that it accepts


def under_admitted(measured):
    return [each for each in measured if not each.is_within]


@pytest.mark.parametrize("name", Modules().names())
def test_a_module_allocates_no_more_than_it_was_admitted(start, monkeypatch, name):
    runtime = start(memory=256 << 20, data_dir=None)
    params, caches = runtime.modules.get(name).params, itertools.cycle([0, Account.spare])
    variants, measured = awkward.variants(params), []
    for number in range(max(len(variants), LEAST_REQUESTS)):
        monkeypatch.setattr(Account, "spare", next(caches))
        rng = np.random.default_rng([number, *name.encode()])
        draws = (
            awkward.draw(rng, params, variants[number % len(variants)], ["float32"])
            for _ in range(MOST_DRAWS)
        )
        tries = (awkward.measure_calls(runtime, request, SECONDS) for request in draws if request)
        measured += next(filter(None, tries), [])
    assert len(measured) >= LEAST_REQUESTS
    assert under_admitted(measured) == []


def test_a_module_that_asks_for_too_little_is_caught(runtime, toy, monkeypatch):
    nbytes = 2 * awkward.UNCOUNTED_BYTES
    toy.on_step = lambda *_: np.empty(nbytes, np.uint8)
    monkeypatch.setattr(toy, "admit_model", lambda model: 1 << 40)  # it cannot predict
    request = awkward.Request(np.ones((3, 2)), None, None, ToyParams(), False)
    assert [each.call for each in under_admitted(awkward.measure_calls(runtime, request, 60))] == ["fit"]


def test_queued_and_ended_jobs_keep_their_arrays_on_disk(start, runtime, tenant, toy):
    def allocated():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    rows, client = np.random.default_rng(0).random((250, 1000), np.float32), tenant("ada", jobs=1)
    client.fit(client.register(rows, "rows"), params := KMeansParams(250, 1, init_centroids=rows))
    client.submit("rows", ToyParams(pause_at=1))
    tracemalloc.start()
    try:
        jobs = [client.submit("rows", replace(params)) for _ in range(8)]
        assert allocated() < rows.nbytes
        runtime.close()
        again = start()
        backend = again.backend(again.tenants.get("ada"))
        watched = [backend.find(job.id) for job in jobs]
        assert allocated() < rows.nbytes
        again.modules.get("toy").gate.set()
        assert all(job.wait(60) for job in watched)
        assert allocated() < 4 * rows.nbytes  # the pool of buffers keeps a few
    finally:
        tracemalloc.stop()
    assert np.array_equal(watched[-1].result().centers, rows)


@pytest.mark.parametrize("pause_at", [None, 1])
def test_a_fit_that_ends_or_is_cancelled_frees_its_rows_without_a_garbage_collection(runtime, toy, pause_at):
    rows = np.ones((4, 2))
    job = runtime.backend().start(FitRequest("", ToyParams(pause_at=pause_at), rows=Block(rows)))
    rows = weakref.ref(rows)
    gc.disable()
    try:
        assert toy.paused.acquire(timeout=30) if pause_at else job.wait(30)
        runtime.scheduler.release(job)
        del job
        eventually(lambda: rows() is None, 10)
    finally:
        gc.enable()
