"""Small inputs that other k-means libraries get wrong, through each way of calling this one."""

import pickle
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

import clio_ml as cm
from clio_client import ClioWarning, KMeansParams, Model
from clio_client.errors import DataError, JobCancelledError, ParamsError
from clio_ml._runtime import embedded
from clio_ml.estimators import KMeans
from tests import oracle

r = np.random.default_rng
B = np.repeat([[0, 0], [10, 0], [0, 10], [10, 10]], 100, 0) + r(0).normal(0, 0.5, (400, 2))
H = np.repeat(r(0).normal(0, 3, (8, 32)), 2000, 0) + r(1).normal(0, 0.5, (16000, 32))


def column(*values):
    return np.array(values, float)[:, None]


@pytest.fixture(scope="module", params=["array", "paged", "remote"])
def way(request):
    """`fit(rows, **options)` and `predict(model, rows)`."""
    if request.param == "array":
        yield SimpleNamespace(
            fit=lambda rows, **options: cm.fit_kmeans(rows, labels=True, **options), predict=cm.predict
        )
        return
    with request.getfixturevalue("server").client() if request.param == "remote" else embedded() as client:

        def stored(rows, weights=None):
            return client.register(rows, cache_pages=2, page_rows=max(2, len(rows) // 7), weights=weights)

        def fit(rows, weights=None, **options):
            return client.fit(stored(rows, weights), KMeansParams(**options).for_array(), labels=True)

        yield SimpleNamespace(fit=fit, predict=lambda model, rows: client.predict(model, stored(rows)))


def test_far_from_the_origin(way):
    rows, groups = (H + 1e4).astype(np.float32), np.repeat(np.arange(8), 2000)
    result = way.fit(rows, k=8, init_centroids=rows[::2000])
    assert (result.labels == groups).all()
    assert (way.predict(result, rows).labels == groups).all()
    assert (KMeans(8, init=rows[::2000]).fit(rows).predict(rows) == groups).all()


@pytest.mark.parametrize(("dtype", "value"), [(np.float32, 99999999), (np.float64, 1e12)])
@pytest.mark.parametrize("start", [{"init_rows": [0, 100, 200, 300, 400]}, {"init": "kmeans++", "seed": 0}])
def test_one_placeholder_value(way, dtype, value, start):
    result = way.fit(np.vstack([B, [value, value]]).astype(dtype), k=5, **start)
    assert sorted(result.counts) == [1, 100, 100, 100, 100]
    assert result.objective == pytest.approx(199.14, abs=0.005)


def test_long_sums(way):
    assert way.fit(np.tile(np.float32([1, 3]), 10_000_000)[:, None], k=1, iters=1).centroids.tolist() == [2]


def test_repeatability(way):
    rows, options = r(0).normal(size=(20000, 16)), {"k": 20, "init": "kmeans++", "seed": 1, "tol": 1e-4}
    one, two = cm.fit_kmeans(rows, threads=1, labels=True, **options), way.fit(rows, threads=2, **options)
    assert (one.centers.tobytes(), one.labels.tobytes()) == (two.centers.tobytes(), two.labels.tobytes())


def test_a_small_far_group(way):
    rows = r(0).normal(size=(100_020, 2)) + np.repeat([0, 1000], [100_000, 20])[:, None]
    for seed in range(5):
        result = way.fit(rows, k=2, init="kmeans++", seed=seed)
        assert sorted(result.counts) == [20, 100_000]
        assert result.objective == pytest.approx(oracle.nearest(rows, result.centers)[1].sum())


@pytest.mark.parametrize("init", ["first", "random", "kmeans++", "kmeans||", "farthest", "hierarchical"])
@pytest.mark.parametrize("options", [{}, {"on_empty": "farthest", "refine": True}])
def test_too_few_distinct_rows(way, init, options):
    with pytest.warns(ClioWarning, match="only 2 clusters exist"):
        result = way.fit(column(*[1] * 50, *[5] * 50), k=4, init=init, seed=0, **options)
    assert (result.objective, set(result.centroids)) == (0, {1, 5})


def test_an_empty_cluster(way):
    result = way.fit(column(0, 1, 10, 11, 20, 21), k=3, init_centroids=[0, 10, 999], on_empty="farthest")
    assert result.objective == 1.5


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_not_finite(way, value):
    bad = B[:8].copy()
    bad[7, 1] = value
    for call in (
        lambda: way.fit(bad, k=2),
        lambda: way.fit(B, k=8, init_centroids=bad),
        lambda: way.predict(Model(B[:2]), bad),
        lambda: KMeans(2).fit(bad),
        lambda: KMeans(2).fit(B).transform(bad),
    ):
        with pytest.raises(DataError, match="row 7, column 1"):
            call()


def test_k_above_n(way):
    with pytest.raises(ParamsError, match=r"k=5 .* 3"):
        way.fit(B[:3], k=5)


@pytest.mark.parametrize(
    ("n", "dims", "k"), [(4, 50, 4), (30, 1, 3), (30, 3, 1), (30, 15, 3), (30, 17, 3), (9, 4096, 2)]
)
def test_odd_shapes(way, n, dims, k):
    rows = r(0).normal(size=(n, dims))
    read_only = np.broadcast_to(rows, rows.shape)
    for same in (np.asfortranarray(rows), np.repeat(rows, 2, axis=1)[:, ::2], read_only, rows.astype(">f8")):
        oracle.assert_same(way.fit(same, k=k, iters=2), oracle.fit(rows, rows[:k], 2))
        assert KMeans(k, random_state=0).fit(same).inertia_ == KMeans(k, random_state=0).fit(rows).inertia_


def test_padding_never_wins(way):
    assert way.predict(Model([[5.0, 5], [6, 6], [7, 7]]), [[0.0, 0]]).labels.tolist() == [0]
    assert way.predict(Model(np.eye(2), "cosine"), [[-1.0, -2]]).labels.tolist() == [0]


def test_more_distances_than_32_bits_can_count():
    rows = (np.arange(2**21 + 1024, dtype=np.float32) % 1024)[:, None]
    assert (cm.fit_kmeans(rows, k=1024, iters=1, labels=True).labels == rows[:, 0]).all()


def test_more_values_than_32_bits_can_count():
    rows = np.zeros((2**21 + 2, 1024), np.float32)  # pages that are only read take no memory
    rows[-1] = 1
    found = cm.predict(Model(rows[-2:]), rows)
    assert (np.flatnonzero(found.labels).tolist(), found.distances.max()) == ([len(rows) - 1], 0)


def test_cosine_ignores_length(way):
    assert way.fit(np.array([[100.0, 0], [0, 1]]), k=1, metric="cosine").centroids == pytest.approx(0.5**0.5)


def test_weights(way):
    rows = column(0, 1, 10, 11, 1000)
    for start in ({}, {"init": "kmeans++", "seed": 0}):
        assert sorted(way.fit(rows, k=2, weights=[1, 1, 1, 1, 0], **start).centroids) == [0.5, 10.5]
    with pytest.raises(DataError, match="weight of row 4"):
        way.fit(rows, k=2, weights=[1, 1, 1, 1, -1])


def test_a_costly_start_keeps_its_budget_shows_progress_and_can_be_cancelled():
    rows, params = r(0).standard_normal((200_000, 32), np.float32), KMeansParams(8192, init="kmeans++")

    def interrupt(event):
        assert (event.stage, event.total) == ("seeding", 8192)
        if event.iteration >= 20:
            raise KeyboardInterrupt

    def fit_for_a_while():
        with pytest.raises(KeyboardInterrupt):
            client.fit(dataset, params, progress=interrupt)

    with embedded(memory="64MiB") as client:
        dataset = client.register(rows)
        fit_for_a_while()  # compiling would count below
        tracemalloc.start()
        fit_for_a_while()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 64 << 20
        job = client.submit(dataset, params)
        job.cancel()
        with pytest.raises(JobCancelledError):
            job.result(timeout=60)


def test_a_forked_child_can_fit_through_its_parents_client(server):
    script = f"""
import os, sys, numpy as np
from clio_client import KMeansClient
rows, client = np.arange(100.0)[:, None], KMeansClient({server.address!r})
expected = client.fit(rows).objective
if not os.fork():
    os._exit(client.fit(rows).objective != expected)
sys.exit(os.wait()[1] or client.fit(rows).objective != expected)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_pickle(way):
    result = way.fit(B, k=4, init="kmeans++")
    assert (way.predict(pickle.loads(pickle.dumps(result)), B).labels == result.labels).all()


def test_an_estimator_on_a_server_gives_the_same_answer(server):
    here, there = (KMeans(4, random_state=0, server=address).fit(B) for address in (None, server.address))
    assert here.cluster_centers_.tobytes() == there.cluster_centers_.tobytes()
    assert (there.predict(B) == here.labels_).all()
