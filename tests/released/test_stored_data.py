"""What release 0.1.0 stored still opens, whole. It wrote every file in `0.1.0/`: never rewrite one."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import clio_ml as cm
from chimod_server.runtime.runtime import Runtime
from chimod_server.runtime.settings import Settings
from clio_client import KMeansClient, KMeansParams, Model
from clio_client.errors import DataError

STORED = Path(__file__).with_name("0.1.0")
JOBS = json.loads((STORED / "jobs.json").read_text())
with np.load(STORED / "expected.npz") as archive:
    EXPECTED = dict(archive)


@pytest.fixture
def runtime(tmp_path):
    data_dir = shutil.copytree(STORED / "data", tmp_path / "data")
    data_dir.chmod(0o700)
    with Runtime(Settings(data_dir, device="cpu")) as opened:
        yield opened


@pytest.fixture
def client(runtime):
    return KMeansClient(backend=runtime.backend())


@pytest.mark.parametrize(
    ("name", "rows", "weights"),
    [
        ("dense", EXPECTED["dense"], None),
        ("weighted", EXPECTED["dense"].astype(float), EXPECTED["weights"]),
        ("sparse", EXPECTED["sparse"], None),
    ],
    ids=["dense", "weighted", "sparse"],
)
def test_datasets_hold_their_rows(client, name, rows, weights):
    params = KMeansParams(3, 4, init="first")
    stored, given = client.fit(name, params), cm.fit(rows, params, weights=weights)
    assert np.array_equal(stored.centers, given.centers)
    assert stored.objective == pytest.approx(given.objective, rel=1e-12)


@pytest.mark.parametrize("job", [job for job in JOBS if job != "failed"])
def test_finished_and_interrupted_jobs_give_their_results(client, job):
    name, result = job.split()[1], client.job(JOBS[job]).result(timeout=200)
    assert np.array_equal(result.centers, EXPECTED[f"{name} centers"])
    assert np.array_equal(result.labels, EXPECTED[f"{name} labels"])
    assert result.objective == EXPECTED[f"{name} objective"]


def test_a_job_keeps_its_events_and_its_error(client):
    assert [event.iteration for event in client.job(JOBS["done lloyd"]).events()] == list(range(1, 13))
    with pytest.raises(DataError, match="needs positive values"):
        client.job(JOBS["failed"]).result()


@pytest.mark.parametrize("name", ["lloyd", "bisecting", "kmedoids"])
def test_saved_models_predict(client, name):
    assert np.array_equal(client.predict(name, "dense").labels, EXPECTED[f"{name} labels"])


def test_a_tenant_keeps_its_quota_and_data(runtime):
    alice = runtime.tenants.get("alice")
    assert alice.quota.jobs == 2
    datasets = KMeansClient(backend=runtime.backend(alice)).datasets()
    assert [(dataset.name, dataset.rows) for dataset in datasets] == [("private", 10)]


def test_a_model_file_opens():
    model = Model.load(STORED / "plain.model")
    assert np.array_equal(model.centers, EXPECTED["lloyd centers"])
    assert model.notes == {"owner": "sales"}


def test_a_table_model_keeps_its_columns_and_scaling(client):
    a, b, c = EXPECTED["table"].T
    for model in Model.load(STORED / "table.model"), client.model("table"):
        found = cm.predict_table(model, {"c": c, "a": a, "b": b})
        assert np.array_equal(found.assignments["cluster_index"], EXPECTED["table labels"])


def test_predict_applies_a_table_models_columns_and_scaling(client):
    frame = pd.DataFrame(EXPECTED["table"], columns=["a", "b", "c"])[["c", "a", "b"]]
    assert np.array_equal(
        cm.predict(Model.load(STORED / "table.model"), frame).labels, EXPECTED["table labels"]
    )
    for rows in frame, client.register(frame), EXPECTED["table"]:
        assert np.array_equal(client.predict("table", rows).labels, EXPECTED["table labels"])


def test_pickled_results_and_models_predict():
    result, table_model = pickle.loads((STORED / "pickled").read_bytes())
    assert np.array_equal(cm.predict(result, EXPECTED["dense"]).labels, result.labels)
    assert np.array_equal(cm.predict(table_model, EXPECTED["table"]).labels, EXPECTED["table labels"])
