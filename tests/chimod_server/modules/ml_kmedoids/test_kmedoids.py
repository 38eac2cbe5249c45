"""K-medoids against classic PAM, which prices every swap from scratch and makes the best."""

import itertools
import math

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

import clio_ml as cm
from chimod_server.modules.ml_kmedoids import module
from chimod_server.passes.source import Magnitudes, RowsInfo
from tests.chimod_server.modules.ml_kmeans.cases import KINDS, rows_of

METRICS = ["euclidean", "cityblock", "cosine"]


def loss(matrix, medoids, weights=1.0):
    return math.fsum(matrix[:, medoids].min(axis=1) * weights)


def pam(matrix, medoids, weights=1.0):
    medoids, allowed = list(medoids), np.flatnonzero(np.broadcast_to(weights, len(matrix)))
    while True:
        swaps = (
            [*medoids[:slot], row, *medoids[slot + 1 :]] for slot in range(len(medoids)) for row in allowed
        )
        best = min(swaps, key=lambda swap: loss(matrix, swap, weights))
        if loss(matrix, best, weights) >= loss(matrix, medoids, weights):
            return medoids
        medoids = best


def assert_pam_cannot_improve(result, matrix, weights=1.0, rel=1e-12):
    assert len(set(result.medoids.tolist())) == len(result.medoids)
    assert result.objective == pytest.approx(loss(matrix, result.medoids, weights), rel=rel, abs=1e-12)
    improved = loss(matrix, pam(matrix, result.medoids, weights), weights)
    assert result.objective == pytest.approx(improved, rel=rel, abs=1e-12)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("n", "dims", "k"), [(2, 2, 1), (17, 2, 1), (40, 3, 2), (75, 37, 6), (33, 5, 32)])
@pytest.mark.parametrize(("dtype", "rel"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_no_swap_improves_the_result(metric, n, dims, k, dtype, rel):
    rows = rows_of("blobs", n, dims, dtype)
    result, matrix = cm.fit_kmedoids(rows, k, metric=metric, seed=n, labels=True), cdist(rows, rows, metric)
    assert_pam_cannot_improve(result, matrix, rel=rel)
    assert (result.stop_reason, result.sample_rows) == ("tol", None)
    assert result.centers.tobytes() == rows[result.medoids].tobytes()
    assert result.labels.tolist() == matrix[:, result.medoids].argmin(axis=1).tolist()
    assert result.counts.tolist() == np.bincount(result.labels).tolist()
    assert result.objective == math.fsum(result.distances)
    again = cm.predict(result, rows)
    assert (again.labels.tobytes(), again.distances.tobytes()) == (
        result.labels.tobytes(),
        result.distances.tobytes(),
    )


@pytest.mark.parametrize("kind", KINDS)
def test_awkward_rows_with_weights(kind):
    rows, weights = rows_of(kind, 70, 4, np.float64), np.random.default_rng(0).choice([0, 0.5, 1, 40], 70)
    result = cm.fit_kmedoids(rows, 4, weights=weights, seed=0)
    assert_pam_cannot_improve(result, cdist(rows, rows), weights)
    assert weights[result.medoids].all()


@pytest.mark.parametrize("scale", [1e-41, 1e37])
def test_float32_whose_squares_leave_its_range(scale):
    rows = rows_of("noise", 50, 3) * np.float32(scale)
    matrix = cdist(rows, rows) / scale
    medoids = cm.fit_kmedoids(rows, 3, seed=0).medoids
    assert loss(matrix, medoids) == pytest.approx(loss(matrix, pam(matrix, medoids)))


def test_a_placeholder_does_not_hide_the_other_rows():
    rows = np.append(np.arange(101.0), 1e36)[:, None]
    assert sorted(cm.fit_kmedoids(rows, 2, init_rows=[0, 1]).medoids) == [50, 101]


def test_an_outlier_does_not_move_the_medoid():
    result = cm.fit_kmedoids([[1], [2], [3], [4], [1000]], 1)
    assert (result.medoids.tolist(), result.objective) == ([2], 1001)


def test_it_is_as_good_as_pam_from_the_same_starts_and_finds_small_optima():
    matrices = [cdist(rows, rows) for rows in (rows_of("noise", 24, 2, float, seed) for seed in range(12))]
    ours = [
        cm.fit_kmedoids(each, 3, metric="precomputed", init_rows=[0, 1, 2]).objective for each in matrices
    ]
    assert sum(ours) <= 1.005 * sum(loss(each, pam(each, range(3))) for each in matrices)
    for matrix in matrices[:4]:
        best = min(loss(matrix, list(medoids)) for medoids in itertools.combinations(range(24), 3))
        assert cm.fit_kmedoids(matrix, 3, metric="precomputed", n_init=8, seed=0).objective == best


def test_a_start_that_cannot_be_improved_is_kept_in_its_order():
    rows = rows_of("blobs", 90, 3, float)
    start = pam(cdist(rows, rows), [5, 1, 70])
    result = cm.fit_kmedoids(rows, 3, init_rows=start)
    assert (result.medoids.tolist(), result.iterations, result.seed) == (start, 1, 0)


def test_iters_bounds_the_sweeps():
    result = cm.fit_kmedoids(rows_of("noise", 500, 2), 20, iters=1, seed=0)
    assert (result.iterations, result.stop_reason) == (1, "iters")


def test_a_matrix_need_not_be_symmetric_and_predicts_from_distances():
    rng = np.random.default_rng(0)
    matrix, weights, new = rng.random((53, 53)), rng.random(53), rng.random((7, 53))
    result = cm.fit_kmedoids(matrix, 5, metric="precomputed", weights=weights, seed=0)
    assert_pam_cannot_improve(result, matrix, weights)
    found = cm.predict(result, new)
    assert found.labels.tolist() == new[:, result.medoids].argmin(axis=1).tolist()
    assert found.distances.tolist() == new[:, result.medoids].min(axis=1).tolist()
    with pytest.raises(ValueError, match=r"has 53 columns .* the data has 52"):
        cm.predict(result, new[:, 1:])


@pytest.mark.parametrize("metric", METRICS)
def test_sparse_rows_give_the_medoids_of_dense_ones(metric):
    rows = np.zeros((60, 300))
    rows[:, ::20] = np.maximum(rows_of("blobs", 60, 15, float), 0)
    dense, packed = (
        cm.fit_kmedoids(x, 4, metric=metric, seed=0, labels=True) for x in (rows, sparse.csr_array(rows))
    )
    assert (packed.medoids.tolist(), packed.labels.tolist()) == (
        dense.medoids.tolist(),
        dense.labels.tolist(),
    )
    assert packed.centers.tolist() == dense.centers.tolist()
    assert packed.objective == pytest.approx(dense.objective)


@pytest.mark.parametrize("metric", METRICS)
def test_a_sample_is_reported_scored_on_all_rows_and_polished(metric, monkeypatch):
    rows = rows_of("blobs", 1500, 24)
    whole = cm.fit_kmedoids(rows, 5, metric=metric, seed=0)
    monkeypatch.setattr(module, "SAMPLE_ROWS", 100)
    with pytest.warns(cm.ClioWarning, match="sample of 100 rows.*all 1,500"):
        result = cm.fit_kmedoids(rows, 5, metric=metric, seed=0)
    assert result.sample_rows == 100
    assert result.objective == pytest.approx(cdist(rows, rows[result.medoids], metric).min(axis=1).sum())
    assert result.objective <= 1.005 * whole.objective


def test_memory_does_not_grow_with_the_square_of_the_rows():
    info = RowsInfo(10**6, 16, np.dtype(np.float32), Magnitudes(9.0, 1e-6))
    assert module.KMedoidsModule().admit(info, cm.KMedoidsParams(50)) < 40 << 20


def test_too_few_distinct_rows():
    with pytest.warns(cm.ClioWarning, match="only 2 of k=4"):
        result = cm.fit_kmedoids(np.repeat([[1.0], [5.0]], 50, axis=0), 4)
    assert (result.objective, len(set(result.medoids))) == (0, 4)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (np.eye(3), {"k": 5}, "k=5 .* 3"),
        (np.eye(3), {"k": 2, "init_rows": [1, 1]}, "position 1 more than once"),
        (np.eye(3), {"k": 2, "init_rows": [1, 3]}, "position 3, but there are 3 rows"),
        (np.eye(3), {"k": 2, "sample_rows": 1}, "at least k=2"),
        (np.eye(3), {"k": 2, "weights": [0, 0, 0]}, "weights are zero"),
        (np.eye(3), {"k": 2, "metric": "kl"}, "metric must be one of"),
        (np.eye(3, 2), {"k": 2, "metric": "cosine"}, "only zeros in row 2"),
        (np.eye(3) * 1e200, {"k": 2}, "overflow"),
        (np.eye(3) * 1e308, {"k": 2, "metric": "precomputed"}, "overflow"),
        (np.eye(3, 2), {"k": 2, "metric": "precomputed"}, r"shape is \(3, 2\)"),
        (-np.eye(3, k=-1), {"k": 2, "metric": "precomputed"}, "-1 at row 1, column 0"),
        (sparse.eye(3), {"k": 2, "metric": "precomputed"}, "must be dense"),
        (np.eye(3), {"k": 2, "metric": "precomputed", "sample_rows": 2}, "never sampled"),
    ],
)
def test_refusals(rows, options, message):
    with pytest.raises(cm.ClioError, match=message) as raised:
        cm.fit_kmedoids(rows, **options)
    assert isinstance(raised.value, ValueError)


def test_similarities_are_refused_and_rounding_noise_is_zero():
    rows = np.random.default_rng(0).normal(size=(80, 5))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    noisy = 1 - rows @ rows.T
    assert noisy.min() < 0
    found, clean = (cm.fit_kmedoids(each, 4, metric="precomputed", seed=0) for each in (noisy, noisy.clip(0)))
    assert (found.medoids.tolist(), found.objective) == (clean.medoids.tolist(), clean.objective)
    assert cm.predict(found, noisy).distances.min() == 0
    for similar in np.exp(-noisy), rows @ rows.T:
        with pytest.raises(ValueError, match="farthest from itself"):
            cm.fit_kmedoids(similar, 4, metric="precomputed")


@pytest.mark.parametrize("metric", ["euclidean", "precomputed"])
def test_the_nearest_few_medoids_come_in_order(metric):
    rows = np.random.default_rng(0).normal(size=(60, 4))
    distances = np.linalg.norm(rows[:, None] - rows, axis=2)
    data = distances if metric == "precomputed" else rows
    result = cm.fit_kmedoids(data, 6, metric=metric, seed=0)
    found = cm.predict(result, data, top=3)
    assert np.array_equal(found.labels, distances[:, result.medoids].argsort(axis=1)[:, :3])
    assert found.distances == pytest.approx(np.sort(distances[:, result.medoids], axis=1)[:, :3])
