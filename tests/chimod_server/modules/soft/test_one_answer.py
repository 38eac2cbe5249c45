"""One input, one answer: over shards, pages, threads and CPUs, and after a restart."""

import hashlib
import os
import platform
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import clio_ml as cm
from chimod_server.engine.modules import Modules
from chimod_server.module import FitContext
from chimod_server.modules.soft import loop
from chimod_server.passes.steps import Checkpoint
from clio_client import Event, Model
from clio_client.contract.soft import FuzzyParams, GaussianMixtureParams
from tests.chimod_server.modules.scattered import Scattered, together
from tests.chimod_server.modules.soft.definitions import blobs
from tests.serving import ROOT

ROWS = blobs(2700, 9, 4, apart=1)
WEIGHTS = np.random.default_rng(0).choice([0, 0.3, 1, 7], len(ROWS))
JOBS = {
    "full": (ROWS, WEIGHTS, GaussianMixtureParams(5, iters=3, init="random", n_init=3, seed=3)),
    "diag": (ROWS.astype(np.float32), None, GaussianMixtureParams(4, covariance="diag", seed=3)),
    "spherical": (ROWS, None, GaussianMixtureParams(3, iters=3, covariance="spherical", seed=3)),
    "warm": (ROWS, None, GaussianMixtureParams(3, iters=3, init_centroids=ROWS[:1], n_init=2, seed=3)),
    "tied": (ROWS, WEIGHTS, GaussianMixtureParams(4, iters=3, covariance="tied", seed=3)),
    "fuzzy": (ROWS, None, FuzzyParams(4, iters=3, n_init=2, seed=3)),
    "very fuzzy": (ROWS, WEIGHTS, FuzzyParams(4, iters=3, m=900, seed=3)),
}


@pytest.fixture(scope="module", params=JOBS)
def job(request):
    rows, weights, params = JOBS[request.param]
    return rows, weights, params, bits(cm.fit(rows, params, weights=weights, labels=True))


def bits(record):
    fields = vars(record) | getattr(record, "arrays", {}) | {"stats": None, "arrays": None}
    return {
        name: value.tobytes() if isinstance(value, np.ndarray) else value for name, value in fields.items()
    }


def run(rows, params, resume=()):
    """The result's bits, and the events and checkpoints on the way."""
    fit = Modules().get(params.module).fit(rows, params, FitContext(params.seed, True, dict(resume)))
    steps = []
    with closing(rows):
        try:
            while True:
                steps.append(next(fit))
        except StopIteration as stop:
            return bits(stop.value), [step for step in steps if step]


def test_scattered_shards_of_small_blocks(job):
    rows, weights, params, expected = job
    assert run(Scattered(rows, weights), params)[0] == expected


def test_every_checkpoint_resumes_to_the_same_answer_and_events(job):
    rows, weights, params, expected = job
    steps = run(together(rows, weights), params)[1]
    assert (steps[0].iteration, steps[0].moved, len(steps) > 5) == (1, len(rows), True)
    for done, step in enumerate(steps):
        if isinstance(step, Checkpoint):
            found, rest = run(together(rows, weights), params, step.arrays)
            assert found == expected
            assert rest[::2] == [later for later in steps[done:] if isinstance(later, Event)]


@pytest.mark.parametrize("kind", [GaussianMixtureParams, FuzzyParams])
def test_threads_and_batches_never_change_a_result(kind):
    rows = blobs(40_000, 20, 6)
    params = kind(6, iters=2, init_centroids=rows[:6], seed=0)
    both, one = (cm.fit(rows, replace(params, threads=threads), labels=True) for threads in (2, 1))
    assert bits(both) == bits(one)
    assert (
        cm.predict(one, rows).memberships[-3:].tobytes() == cm.predict(one, rows[-3:]).memberships.tobytes()
    )


@pytest.mark.parametrize("kind", [GaussianMixtureParams, FuzzyParams])
def test_iterations_that_only_repeat_are_skipped_to_the_same_answer(kind, monkeypatch):
    rows, events = blobs(100, 2, 3, apart=50), []
    assert cm.fit(rows, kind(3, iters=10**9)).iterations == 10**9
    computed = cm.fit(rows, kind(3, iters=201))
    monkeypatch.setattr(loop, "MOST_ITERS", 10)
    assert bits(cm.fit(rows, kind(3, iters=201), progress=events.append)) == bits(computed)
    assert (len(events) < 100, events[-1].iteration) == (True, 201)


def test_a_paged_dataset_on_a_server_and_its_saved_model(job, server, tmp_path):
    rows, weights, params, expected = job
    with server.client() as client:
        dataset = client.register(rows, weights=weights, page_rows=200, cache_pages=2)
        submitted = client.submit(dataset, params, labels=True, save_as="soft")
        result = submitted.result(timeout=300)
        assert bits(result) == expected
        assert result.stats.evicts > 0
        assert next(iter(submitted.events())).iteration == 1
        there = client.predict("soft", dataset)
        client.drop_model("soft")
    result.model.save(tmp_path / "model")
    assert bits(cm.predict(Model.load(tmp_path / "model"), rows)) == bits(there)
    assert there.distances.tobytes() == result.distances.tobytes()


def digest():
    found = (
        cm.fit(rows, replace(params, init=None, init_centroids=ROWS[: params.k] + 0.1), weights=weights)
        for rows, weights, params in JOBS.values()
    )
    return hashlib.sha256(repr([bits(result) for result in found]).encode()).hexdigest()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 CPU")
def test_a_cpu_with_no_avx_and_no_fused_multiply_add():
    code = "from tests.chimod_server.modules.soft.test_one_answer import digest; print(digest())"
    old = {"NUMBA_CPU_NAME": "nehalem", "NUMBA_CPU_FEATURES": "+sse4.2", "PYTHONPATH": str(ROOT)}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | old, text=True).strip()
        == digest()
    )
