"""Sparse rows: their dense form's answer, at a cost that follows the non-zeros."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import clio_ml as cm
from chimod_server.modules.ml_kmeans.kernels.sparse.records import SHORT
from clio_client.contract.blocks import Csr
from tests.chimod_server.modules.ml_kmeans.metrics.trials import METRICS, check, fit

WITH_ZEROS = METRICS[:4]


def keyed(matrix):
    """Rows as a key:value table gives them, with no width of their own."""
    return Csr(matrix.data, matrix.indices.astype(np.int32), matrix.indptr.astype(np.int64), matrix.shape[1])


def documents(n, dims, words, seed=0):
    """Rows of unit length that seldom share a word, so that all the first centroids tie but for rounding."""
    rng = np.random.default_rng(seed)
    values = rng.random((n, words)) + 0.1
    values /= np.linalg.norm(values, axis=1, keepdims=True)
    columns = np.concatenate([rng.choice(dims, words, replace=False) for _ in range(n)])
    return scipy.sparse.csr_array(
        (values.ravel(), columns, np.arange(n + 1) * words), (n, dims)
    ).sorted_indices()


@pytest.mark.parametrize("metric", WITH_ZEROS)
def test_ties_fall_as_they_do_for_dense_rows(metric):
    rows = documents(300, 400, 5).toarray()
    sparse, dense = fit(metric, rows, 6, 4, sparse=True), fit(metric, rows, 6, 4)
    assert sparse.centers.tobytes() == dense.centers.tobytes()
    assert sparse.labels.tolist() == dense.labels.tolist()
    np.testing.assert_allclose(sparse.distances, dense.distances, rtol=1e-14)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_long_centroids(metric):
    result = check(metric, documents(60, 6000, 400).toarray(), 2, 2, sparse=True)
    assert np.count_nonzero(result.centers, axis=1).max() > SHORT


@pytest.mark.parametrize("metric", ["euclidean", "cityblock", "kl"])
@pytest.mark.parametrize("far", [1e6, 1.7e18, 1e100])
def test_columns_far_from_zero_change_nothing(metric, far):
    rows = documents(2000, 30, 6).toarray()
    plain, shifted = (
        fit(metric, np.c_[np.full((2000, 3), [1, 3.3, 7.1]) * x, rows], 5, 6, sparse=True) for x in (0, far)
    )
    assert shifted.labels.tolist() == plain.labels.tolist()
    assert shifted.objective == plain.objective


@pytest.mark.parametrize("metric", WITH_ZEROS)
def test_stored_zeros_change_nothing(metric):
    stored = documents(100, 20, 6)
    stored.data[::3] = 0
    clean = scipy.sparse.csr_array(stored.toarray())
    first, second = (
        cm.fit_kmeans(rows, k=4, iters=3, init="first", metric=metric, labels=True)
        for rows in (stored, clean)
    )
    assert (first.centers.tobytes(), first.distances.tobytes()) == (
        second.centers.tobytes(),
        second.distances.tobytes(),
    )


@pytest.mark.parametrize("metric", WITH_ZEROS)
@pytest.mark.filterwarnings("ignore:only")
def test_two_million_columns(metric):
    narrow = documents(500, 50, 8).astype(np.float32)
    wide = scipy.sparse.csr_array(
        (narrow.data, narrow.indices * 40_000 + 39_999, narrow.indptr), (500, 2_000_000)
    )
    want = cm.fit_kmeans(narrow, k=3, iters=5, init="first", metric=metric, labels=True)
    tracemalloc.start()
    result = cm.fit_kmeans(wide, k=3, iters=5, init="first", metric=metric, labels=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * result.centers.nbytes
    assert result.centers[:, 39_999::40_000].tobytes() == want.centers.tobytes()
    assert np.count_nonzero(result.centers) == np.count_nonzero(want.centers)
    assert cm.predict(result, wide).distances.tobytes() == want.distances.tobytes()


@pytest.mark.parametrize("metric", WITH_ZEROS)
def test_rows_and_centroids_of_different_widths_go_on_in_zeros(metric):
    rows = documents(80, 12, 9)
    model = cm.fit_kmeans(rows, k=3, iters=3, metric=metric)
    narrower, wider = keyed(rows[:, :8]), keyed(scipy.sparse.hstack([rows, rows[:, :2]], format="csr"))
    padded = scipy.sparse.csr_array(np.pad(narrower.dense(), ((0, 0), (0, 4))))
    assert cm.predict(model, narrower).distances.tolist() == cm.predict(model, padded).distances.tolist()
    widened = cm.Model(np.pad(model.centers, ((0, 0), (0, 2))), metric)
    assert cm.predict(model, wider).distances.tolist() == cm.predict(widened, wider).distances.tolist()
    first, second = (cm.fit_kmeans(x, model.centers, k=3, iters=2, metric=metric) for x in (narrower, padded))
    assert first.centers.tolist() == second.centers.tolist()


def test_rows_without_any_value():
    result = cm.fit_kmeans(scipy.sparse.csr_array((5, 7)), k=1, iters=2)
    assert (result.centers.tolist(), result.objective) == ([[0] * 7], 0)


def test_kl_finds_the_topics_of_short_texts_by_default():
    rng = np.random.default_rng(0)
    topics, labels = 0.6 * rng.dirichlet(np.full(2000, 0.05), 5) + 0.4 / 2000, np.arange(2000) % 5
    counts = scipy.sparse.csr_array(rng.multinomial(15, topics[labels]).astype(np.float32))
    planted = np.array([counts[labels == topic].mean(axis=0) for topic in range(5)])
    best = cm.fit_kmeans(counts, planted, metric="kl").objective
    assert cm.fit_kmeans(counts, k=5, metric="kl").objective < 1.002 * best
