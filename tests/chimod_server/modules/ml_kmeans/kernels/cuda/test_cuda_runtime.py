"""The card as users meet it: through `clio_ml`, and behind a runtime with tenants."""

import numpy as np
import pytest

import clio_ml as cm
from chimod_server.devices.cuda import gpu as choosing
from chimod_server.engine import plain
from chimod_server.runtime.runtime import Runtime
from chimod_server.runtime.settings import Settings
from chimod_server.runtime.tenants import Quota
from clio_client import KMeansClient, KMeansParams
from clio_client.errors import DeviceError, ResourceError
from tests import oracle
from tests.chimod_server.modules.ml_kmeans.cases import rows_of
from tests.chimod_server.modules.scattered import run, together

ROWS = rows_of("blobs", 900, 40)
OPTIONS = {"k": 9, "iters": 3, "init_centroids": ROWS[:9]}
EXPECTED = oracle.fit(ROWS, ROWS[:9], 3)


@pytest.fixture
def on_card(twin):
    cm.init(device="cuda", device_memory="2MiB")
    yield twin
    cm.finalize()
    assert twin.used == 0


def test_datasets_arrays_and_predictions(on_card):
    dataset = cm.dataset(ROWS, name="rows", page_rows=64, cache_pages=2)
    for data in (dataset, ROWS):
        result = cm.fit_kmeans(data, labels=True, **OPTIONS)
        assert result.device == "cuda"
        oracle.assert_same(result, EXPECTED)
        on_card.calls.clear()
        assert cm.predict(result, data).labels.tolist() == EXPECTED.labels.tolist()
        assert on_card.calls["filter"]
    assert cm.fit_kmeans(dataset, **OPTIONS).stats.faults == 0  # the card's cache is above the host's
    status = cm.client().status()
    assert (status.devices, status.memory["device_pages"] >= ROWS.nbytes) == (("cpu", "cuda"), True)
    assert on_card.used == status.memory["device_pages"] + status.memory["device_idle"]
    del result
    cm.client().drop("rows")
    assert on_card.used == 0


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_model_is_sent_once_and_goes_with_its_last_reference(on_card, metric):
    model, rows = cm.Model(ROWS[:200] * 2, metric=metric), ROWS[300:310]
    units = [each / np.linalg.norm(each, axis=1, keepdims=True) for each in (rows, model.centers)]
    left, right = units if metric == "cosine" else (rows, model.centers)
    known = np.square(left[:, None].astype("f8") - right).sum(axis=2).argsort()
    assert cm.predict(model, rows).labels.tolist() == known[:, 0].tolist()
    on_card.uploaded = 0
    assert cm.predict(model, rows).labels.tolist() == known[:, 0].tolist()
    assert cm.predict(model, rows, top=3).labels.tolist() == known[:, :3].tolist()
    assert 0 < on_card.uploaded < model.centers.nbytes / 4
    assert cm.client().status().memory["device_pages"] >= model.centers.nbytes
    del model
    cm.fit_kmeans(rows, k=2, iters=1)
    assert cm.client().status().memory["device_pages"] == 0


def test_a_replaced_dataset_is_not_served_from_the_old_pages(on_card):
    cm.fit_kmeans(cm.dataset(ROWS[::-1], name="rows"), **OPTIONS)
    oracle.assert_same(cm.fit_kmeans(cm.dataset(ROWS, name="rows", replace=True), **OPTIONS), EXPECTED)


def test_seeding_runs_on_the_card_and_cosine_has_pages_of_its_own(on_card, monkeypatch):
    monkeypatch.setattr("chimod_server.modules.ml_kmeans.seeding.plus_plus.BRIEF_PASS", 0)
    dataset = cm.dataset(ROWS)
    for metric in ("euclidean", "cosine"):
        options = {"k": 5, "iters": 2, "init": "kmeans++", "seed": 0, "metric": metric}
        on_card.calls.clear()
        result = cm.fit_kmeans(dataset, **options)
        assert (result.device, on_card.calls["locate"] >= 4) == ("cuda", True)
        oracle.assert_same(result, run(together(ROWS), **options)[0])


@pytest.mark.usefixtures("on_card")
def test_device_names_the_cpu_if_a_stage_ran_there():
    for options in ({"init": "farthest"}, {"center": "median"}, {"refine": True}):
        assert cm.fit_kmeans(ROWS[:60], k=2, iters=1, **options).device == "cpu+cuda"
    assert cm.fit_bisecting_kmeans(ROWS[:60], k=2).device == "cpu+cuda"


def test_a_plain_fit_takes_the_card_when_it_is_large(twin, monkeypatch):
    monkeypatch.setattr(plain, "_gpu", choosing.Gpu("auto"))
    assert cm.fit_kmeans(ROWS, **OPTIONS).device == "cpu"
    monkeypatch.setattr(choosing, "WORTH_OPENING", 1e6)
    monkeypatch.setattr(choosing, "WORTH_USING", 1e6)
    assert cm.fit_kmeans(ROWS, **OPTIONS).device == "cuda"


def test_init_says_why_there_is_no_card(emulate):
    emulate(major=7)
    with pytest.raises(DeviceError, match="sm_70"):
        cm.init(device="cuda")


def test_a_quota_stops_one_tenant_and_a_fault_stops_the_runtime(twin, tmp_path):
    fatal = []
    with Runtime(Settings(tmp_path, device="cuda"), fatal.append) as runtime:
        small, large = (
            KMeansClient(backend=runtime.backend(runtime.tenants.authenticate(token)))
            for token in (
                runtime.tenants.add("small", Quota(device_memory=10_000)),
                runtime.tenants.add("large", Quota()),
            )
        )
        with pytest.raises(ResourceError, match="the tenant's quota"):
            small.fit(ROWS, KMeansParams(**OPTIONS))
        oracle.assert_same(large.fit(ROWS, KMeansParams(**OPTIONS)), EXPECTED)
        assert (runtime.fault, fatal) == (None, [])
        twin.fault = 700
        with pytest.raises(DeviceError, match="faulted"):
            large.fit(ROWS, KMeansParams(**OPTIONS))
        assert fatal == [runtime.fault]
