"""One input, one answer: over shards, after a restart, and through every interface."""

import pickle
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import clio_ml as cm
from chimod_server.engine.modules import Modules
from chimod_server.module import FitContext
from chimod_server.modules.ml_bisecting_kmeans import splits
from chimod_server.modules.ml_kmedoids import matrix, points, search
from chimod_server.passes.steps import Checkpoint
from clio_client import BisectingParams, Event, KMedoidsParams, Model
from clio_client.errors import LimitError
from clio_ml.cli import main
from clio_ml.estimators import KMedoids
from tests.chimod_server.modules.ml_kmeans.cases import rows_of
from tests.chimod_server.modules.scattered import Scattered, together

ROWS = rows_of("blobs", 1100, 5)
WEIGHTS = np.random.default_rng(0).choice([0, 0.3, 1, 7], len(ROWS))
JOBS = {
    "bisecting": (ROWS, None, BisectingParams(9, final_iters=3, seed=3)),
    "bisecting by weight": (ROWS, WEIGHTS, BisectingParams(6, "largest", final_iters=2, seed=3)),
    "medoids": (ROWS[:300], None, KMedoidsParams(7, n_init=3, seed=3)),
    "sampled medoids": (ROWS, WEIGHTS, KMedoidsParams(5, "cosine", sample_rows=70, seed=3)),
    "matrix": (
        cdist(ROWS[:150], ROWS[:150]),
        WEIGHTS[:150],
        KMedoidsParams(6, "precomputed", n_init=2, seed=3),
    ),
}


@pytest.fixture(params=JOBS)
def job(request):
    rows, weights, params = JOBS[request.param]
    return rows, weights, params, bits(cm.fit(rows, params, weights=weights, labels=True))


def bits(result):
    fields = vars(result) | {"stats": None, "seed": None, "arrays": None} | result.arrays
    return type(result), {name: v.tobytes() if isinstance(v, np.ndarray) else v for name, v in fields.items()}


def run(rows, params, resume=()):
    """The result's bits, and all that was yielded on the way."""
    fit = Modules().get(params.module).fit(rows, params, FitContext(params.seed, True, dict(resume)))
    steps = []
    with closing(rows):
        try:
            while True:
                steps.append(next(fit))
        except StopIteration as stop:
            return bits(stop.value), steps


def test_scattered_shards_that_lose_their_state(job):
    rows, weights, params, expected = job
    assert run(Scattered(rows, weights), params)[0] == expected


def test_small_tiles_and_batches_with_nothing_kept(job, monkeypatch):
    rows, weights, params, expected = job
    monkeypatch.setattr(search, "TILE_BYTES", 0)
    monkeypatch.setattr(search, "TURN_BYTES", 0)
    monkeypatch.setattr(points, "SMALL_MATRIX", 0)
    monkeypatch.setattr(points, "SERIAL_ROWS", 0)
    monkeypatch.setattr(matrix, "LARGE_MATRIX", 0)
    monkeypatch.setattr(splits, "BATCH_BYTES", 1)
    assert run(together(rows, weights), params)[0] == expected


def test_every_checkpoint_resumes_to_the_same_answer(job):
    rows, weights, params, expected = job
    steps = run(together(rows, weights), params)[1]
    saved = [step.arrays for step in steps if isinstance(step, Checkpoint)]
    assert len(saved) > 2
    assert any(isinstance(step, Event) for step in steps)
    for arrays in saved:
        found, rest = run(together(rows, weights), params, arrays)
        assert found == expected
        assert len(rest) < len(steps)


@pytest.mark.parametrize("params", [BisectingParams(20, seed=0), KMedoidsParams(20, seed=0)])
def test_threads_never_change_a_result(params):
    rows = rows_of("blobs", 2500, 40)
    assert bits(cm.fit(rows, params, labels=True)) == bits(
        cm.fit(rows, replace(params, threads=1), labels=True)
    )


@pytest.mark.parametrize("params", [BisectingParams(2), KMedoidsParams(2)])
def test_more_rows_than_a_tally_holds_are_refused(params):
    module, info = Modules().get(params.module), together(ROWS).info
    assert module.admit(replace(info, rows=2**31), params) < 1 << 30
    with pytest.raises(LimitError, match="2,147,483,649 rows"):
        module.admit(replace(info, rows=2**31 + 1), params)


def test_a_paged_dataset_on_a_server_and_its_saved_model(job, server, request, tmp_path):
    rows, weights, params, expected = job
    name = request.node.name
    with server.client() as client:
        dataset = client.register(rows, weights=weights, page_rows=64, cache_pages=2)
        submitted = client.submit(dataset, params, labels=True, save_as=name)
        result = submitted.result(timeout=300)
        assert bits(result) == expected
        assert result.stats.evicts > 0
        assert next(iter(submitted.events())).iteration == 1
        assert client.predict(name, dataset).labels.tolist() == result.labels.tolist()
        client.drop_model(name)
    pickle.loads(pickle.dumps(result)).model.save(tmp_path / "model")
    assert cm.predict(Model.load(tmp_path / "model"), rows).distances.tobytes() == result.distances.tobytes()


@pytest.mark.parametrize(("command", "centers"), [("bisecting", [2.0, 103.0]), ("kmedoids", [1.0, 101.0])])
def test_the_command(command, centers, tmp_path):
    (tmp_path / "in.csv").write_text("x\n0\n1\n5\n100\n101\n108\n")
    assert main([command, str(tmp_path / "in.csv"), "--k", "2", "--out", str(tmp_path / "out")]) == 0
    assert sorted(np.loadtxt(tmp_path / "out" / "centers.csv", delimiter=",", skiprows=1)[:, 1]) == centers


def test_the_estimator_of_a_matrix():
    matrix = cdist(ROWS[:90], ROWS[:60])
    fitted, from_rows = (
        KMedoids(3, metric=metric, init=[0, 1, 2], n_init=6, random_state=0).fit(x)
        for metric, x in (("precomputed", matrix[:60]), ("euclidean", ROWS[:60]))
    )
    assert sorted(fitted.medoid_indices_) == sorted(from_rows.medoid_indices_)
    assert fitted.transform(matrix).tolist() == matrix[:, fitted.medoid_indices_].tolist()
    assert fitted.predict(matrix).tolist() == fitted.transform(matrix).argmin(axis=1).tolist()
    assert from_rows.score(ROWS[:60]) == pytest.approx(-fitted.inertia_)
