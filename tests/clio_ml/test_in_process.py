import os
import pickle
import subprocess
import sys
import tempfile

import dask.dataframe
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import clio_ml as cm
from tests import oracle
from tests.chimod_server.modules.ml_kmeans.cases import KINDS, rows_of

X = np.random.default_rng(0).normal(size=(4096, 8)).astype(np.float32)
EXPECTED = oracle.fit(X, X[:4], 5)


@pytest.fixture
def runtime():
    cm.init(memory="64MiB", device="cpu")
    yield
    cm.finalize()


def run_python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_plain_paged_and_reference_fits_give_the_oracles_bytes(runtime):
    plain = cm.fit_kmeans(X, k=4, iters=5, labels=True)
    paged = cm.fit_kmeans(cm.dataset(X, cache_pages=8), k=4, iters=5, init_centroids=X[:4], labels=True)
    for result in plain, paged, cm.fit_kmeans_reference(X, X[:4], 5):
        oracle.assert_same(result, EXPECTED)
    assert (plain.stats.faults, paged.stats.faults) == (0, 1)
    assert cm.COLUMNS["kmeans"] == 0


@pytest.mark.usefixtures("runtime")
@pytest.mark.filterwarnings("ignore:only")
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    kind=st.sampled_from(KINDS),
    n=st.integers(5, 300),
    dims=st.sampled_from([1, 3, 8]),
    page_rows=st.integers(1, 120),
    cache_pages=st.none() | st.integers(1, 6),
    threads=st.integers(1, 3),
    weighted=st.booleans(),
)
def test_pages_cache_and_threads_never_change_a_result(
    kind, n, dims, page_rows, cache_pages, threads, weighted
):
    rows = rows_of(kind, n, dims)
    weights = np.random.default_rng(n).uniform(0, 2, n) if weighted else None
    dataset = cm.dataset(rows, cache_pages=cache_pages, page_rows=page_rows, weights=weights)
    result = cm.fit_kmeans(dataset, rows[:5], k=5, iters=3, threads=threads, labels=True)
    oracle.assert_same(result, oracle.fit(rows, rows[:5], 3, weights))
    assert cm.predict(result, dataset).labels.tolist() == result.labels.tolist()


def test_a_plain_fit_leaves_the_array_alone_and_reports_progress():
    rows, events = np.asfortranarray(X), []
    rows.flags.writeable = False
    oracle.assert_same(cm.fit_kmeans(rows, k=4, iters=5, progress=events.append), EXPECTED)
    assert [event.moved for event in events] == EXPECTED.moved
    assert 0 < events[0].elapsed < events[-1].elapsed


def test_a_lazy_frame_is_computed():
    lazy = dask.dataframe.from_dict({"a": [1.0, 2, 9, 10], "b": [1, 2, 3, 4]}, npartitions=2)
    assert cm.fit_kmeans(lazy, k=2, iters=10).centers.tolist() == [[1.5, 1.5], [9.5, 3.5]]


def test_a_pickled_result_and_a_model_file_predict_the_same(tmp_path):
    result = cm.fit_kmeans(X, k=4, iters=5)
    result.model.save(tmp_path / "model")
    for model in pickle.loads(pickle.dumps(result)), cm.Model.load(tmp_path / "model"):
        assert cm.predict(model, X).distances.tobytes() == EXPECTED.distances.tobytes()


def test_a_float64_model_is_not_narrowed_for_float32_rows(runtime):
    model = cm.Model(X[:4].astype(np.float64) + 1e-9)
    expected = np.sqrt(oracle.nearest(X, model.centers)[1]).tobytes()
    cm.client().save_model(model, "wide")
    for use, rows in (model, X), ("wide", X), (model, cm.dataset(X, page_rows=1000)):
        assert cm.predict(use, rows).distances.tobytes() == expected


def test_sparse_weighted_pages_give_what_the_array_gives(runtime):
    rows, weights = scipy.sparse.csr_array(X * (X > 0.5)), np.arange(len(X)) % 3
    dataset = cm.dataset(rows, cache_pages=3, page_rows=300, weights=weights)
    plain = cm.fit_kmeans(rows, k=4, init="first", weights=weights, labels=True)
    oracle.assert_same(cm.fit_kmeans(dataset, k=4, init="first", labels=True), plain)
    assert cm.predict(plain, dataset).distances.tobytes() == plain.distances.tobytes()


@pytest.mark.parametrize(("value", "message"), [(0, "zeros in row 299999"), (np.nan, "row 299999, column 0")])
def test_errors_in_a_long_prediction_count_rows_from_its_start(runtime, value, message):
    rows, model = np.ones((300_000, 8), np.float32), cm.Model(X[:4], "cosine")
    rows[-1] = value
    for data in [iter(np.split(rows, 3))] + ([cm.dataset(rows)] if value == 0 else []):
        with pytest.raises(ValueError, match=message):
            cm.client().predict(model, data)


def test_a_missing_seed_is_drawn_and_returned():
    assert len({cm.fit_kmeans(X[:9], k=2, init="random").seed for _ in range(3)}) > 1
    assert cm.fit_kmeans(X[:9], k=2, seed=7).seed == 7


def test_a_dataset_needs_a_start(runtime):
    with pytest.raises(ValueError, match="init_centroids"):
        cm.fit_kmeans(cm.dataset(X), k=4, iters=5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cm.dataset(X), r"init\(\) first"),
        (lambda: cm.init(memory="lots"), "not a size"),
        (lambda: cm.init(memory=512), "at least 1 MiB"),
        (lambda: cm.init(device="tpu"), "auto, cpu, cuda"),
        (lambda: cm.init(memroy="1GiB"), "no option 'memroy'"),
        (lambda: cm.init("1GiB", server="127.0.0.1:1"), "its own memory"),
        (lambda: cm.fit_kmeans(X, k=4, iter=3), "did you mean 'iters'"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(ValueError, match=message) as raised:
        call()
    assert isinstance(raised.value, cm.ClioError)


def test_finalize_leaves_nothing_and_init_works_again(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for _ in range(2):
        cm.init()
        cm.init()
        with pytest.raises(ValueError, match="other arguments"):
            cm.init(memory="1GiB")
        cm.dataset(X, name="rows")
        assert os.listdir(tmp_path)
        cm.finalize()
        cm.finalize()
        assert not os.listdir(tmp_path)


def test_imports_are_lazy_and_a_forked_child_can_fit():
    printed = run_python(
        """
import os, sys
import clio_ml as cm
print("numpy" in sys.modules)
import numpy as np
X = np.random.default_rng(0).normal(size=(200_000, 8)).astype(np.float32)
expected = cm.fit_kmeans(X, k=4, iters=10).objective
print("grpc" in sys.modules, "sqlite3" in sys.modules)
cm.init()
ds = cm.dataset(X, cache_pages=3)
fits = lambda *each: all(cm.fit_kmeans(rows, X[:4], k=4, iters=10).objective == expected for rows in each)
assert fits(ds)
if not os.fork():
    good = fits(X, ds, cm.dataset(X))
    cm.client().drop(ds)
    sys.exit(not good)
print(os.wait()[1], fits(ds))
"""
    )
    assert printed == ["False", "False", "False", "0", "True"]


def test_the_reference_takes_and_refuses_what_a_fit_does():
    rows = [[0, 1], [0, 3], [9, 1], [9, 4]]
    for start in (rows[1:3], [0, 3, 9, 1]):
        assert cm.fit_kmeans_reference(rows, start, 2).centers.tolist() == [[0, 2], [9, 2.5]]
    with pytest.raises(cm.ClioError, match="NaN at row 1, column 0"):
        cm.fit_kmeans_reference([[0.0], [np.nan]], [[0.0]], 1)
