import math
import time
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import clio_ml as cm
from clio_client.contract.soft import COVARIANCES
from clio_client.errors import DataError, LimitError, ParamsError
from clio_ml import fit_gaussian_mixture as fit
from tests.chimod_server.modules.soft.definitions import (
    as_full,
    blobs,
    identities,
    mixture_estimate,
    mixture_memberships,
)

ROWS = blobs(900, 3, 1) + np.tile(12 * np.eye(3), (300, 1))  # row i is in blob i % 3
every_covariance = pytest.mark.parametrize("covariance", COVARIANCES)


def matrices_of(result):
    return as_full(result.covariance, result.covariances, *result.centers.shape)


def assert_is(result, estimate, atol=1e-10):
    for found, expected in zip((result.weights, result.centers, matrices_of(result)), estimate, strict=True):
        assert_allclose(found, expected, rtol=1e-8, atol=atol)


@every_covariance
@pytest.mark.parametrize(("count", "dims", "k"), [(1100, 1, 2), (513, 7, 5), (1300, 16, 1), (700, 37, 3)])
def test_iterations_follow_the_definition(covariance, count, dims, k):
    rows, weights = blobs(count, dims, k, apart=0.7), np.random.default_rng(1).choice([0, 0.3, 1, 7], count)
    start = {"init_weights": np.full(k, 1 / k), "init_covariances": 4 * identities(covariance, k, dims)}
    result = fit(
        rows,
        k,
        covariance=covariance,
        iters=3,
        init_centroids=rows[:k],
        weights=weights,
        labels=True,
        **start,
    )
    estimate, bounds = (start["init_weights"], rows[:k], 4 * identities("full", k, dims)), []
    for _ in range(3):
        memberships, densities = mixture_memberships(rows, *estimate)
        estimate = mixture_estimate(rows, memberships * weights[:, None], covariance)
        bounds.append(np.average(densities, weights=weights))
    assert_is(result, estimate)
    assert_allclose(result.lower_bounds, bounds)
    assert (result.iterations, result.stop_reason, result.device) == (3, "iters", "cpu")

    memberships, densities = mixture_memberships(rows, *estimate)
    found, labels = cm.predict(result, rows), memberships.argmax(axis=1)
    assert_allclose(found.memberships, memberships, rtol=1e-7)
    assert_allclose(found.log_densities, densities)
    assert result.labels.tolist() == found.labels.tolist() == labels.tolist()
    assert result.counts.tolist() == np.bincount(labels, minlength=k).tolist()
    gaps = rows - estimate[1][labels]
    assert_allclose(
        found.distances**2, np.einsum("ia,iab,ib->i", gaps, np.linalg.inv(estimate[2])[labels], gaps)
    )
    assert_allclose(result.log_likelihood, weights @ densities)
    triangle = dims * (dims + 1) / 2
    free = (
        {"full": k * triangle, "diag": k * dims, "spherical": k, "tied": triangle}[covariance]
        + k * dims
        + k
        - 1
    )
    assert_allclose(result.aic, 2 * free - 2 * weights @ densities)
    assert_allclose(result.bic, math.log(weights.sum()) * free - 2 * weights @ densities)


@every_covariance
def test_the_default_fit_finds_the_blobs_and_bic_their_number(covariance):
    fits = {k: fit(ROWS, k, covariance=covariance, labels=True) for k in range(1, 6)}
    assert min(fits, key=lambda k: fits[k].bic) == 3
    assert fits[3].labels.tolist() == np.tile(fits[3].labels[:3], 300).tolist()
    assert (fits[3].stop_reason, fits[3].seed) == ("tol", 0)


@every_covariance
def test_given_means_start_with_the_rows_nearest_them(covariance):
    start = fit(ROWS, 3, covariance=covariance, iters=0, init_centroids=ROWS[:3])
    weights, _, matrices = mixture_estimate(ROWS, np.tile(np.eye(3), (300, 1)), covariance)
    assert_is(start, (weights, ROWS[:3], matrices))


def test_restarts_keep_the_best():
    rows = blobs(300, 2, 9, apart=8)
    found = [fit(rows, 9, init="random", seed=5, n_init=runs, iters=4).objective for runs in range(1, 7)]
    assert found == sorted(found, reverse=True)
    assert found[-1] < found[0]


@every_covariance
@pytest.mark.parametrize("offsets", [[1e11, 1e11, 1e11], [0, 1e9, -1e11]], ids=["far out", "far apart"])
def test_rows_far_from_the_origin_and_from_each_other(covariance, offsets):
    offsets, rows = (
        np.array(offsets)[:, None],
        np.round(blobs(900, 3, 3, apart=40) * 256) / 256,
    )  # adds exactly
    moved = rows + np.tile(offsets, (300, 1))
    result = fit(moved, 3, covariance=covariance, iters=3, init_centroids=moved[:3])
    _, means, matrices = mixture_estimate(rows, np.tile(np.eye(3), (300, 1)), covariance)
    assert_allclose(result.centers, means + offsets, rtol=1e-15, atol=1e-12)
    assert_allclose(matrices_of(result), matrices, atol=1e-7)


@every_covariance
def test_one_huge_row_gets_a_component_and_costs_the_others_nothing(covariance):
    rows = np.vstack([ROWS, [[1e36, -3e35, 7]]])
    result = fit(rows, 4, covariance=covariance, labels=True)
    assert (result.counts.tolist(), result.distances[-1]) == ([300, 300, 300, 1], 0)
    assert_allclose(matrices_of(result)[:3], matrices_of(fit(ROWS, 3, covariance=covariance)), rtol=2e-3)


@every_covariance
def test_a_start_so_far_away_that_every_density_underflows(covariance):
    start = {"init_centroids": np.full((1, 3), 1e40), "init_covariances": identities(covariance, 1, 3)}
    result = fit(ROWS, 1, covariance=covariance, iters=1, init_weights=[1], **start)
    assert_is(result, mixture_estimate(ROWS, np.ones((900, 1)), covariance))


@every_covariance
def test_a_row_whose_every_density_underflows(covariance):
    result, far = fit(ROWS, 3, covariance=covariance), np.array([[1e4, -1e5, 3e4]])
    memberships, densities = mixture_memberships(
        np.vstack([far, far]), result.weights, result.centers, matrices_of(result)
    )
    found = cm.predict(result, far)
    assert_allclose(found.memberships, memberships[:1])
    assert_allclose(found.log_densities, densities[:1])
    with pytest.raises(LimitError, match="row 1 lies so far"):
        cm.predict(result, [[0, 0, 0], [1e152, 0, 0]])


@every_covariance
@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_repeated_and_constant_columns_at_any_scale(covariance, scale):
    rows = np.column_stack([ROWS, ROWS[:, 0], ROWS[:, 0] - ROWS[:, 1], np.full(900, 0.3)]) * scale
    labels = fit(rows, 3, covariance=covariance, labels=True).labels
    assert sorted(labels[:3]) == [0, 1, 2]
    assert labels.tolist() == np.tile(labels[:3], 300).tolist()


@every_covariance
def test_a_component_on_one_point_rests_on_the_floor(covariance):
    rows = np.repeat([[0.0, 0], [5, 1], [9, 9]], 4, axis=0)
    result = fit(rows, 3, covariance=covariance)
    assert_is(result, ([1 / 3] * 3, rows[::4], 1e-6 * identities("full", 3, 2)), atol=1e-14)
    assert np.isfinite(fit(rows, 5, covariance=covariance).objective)  # more components than points
    with pytest.raises(DataError, match=r"has collapsed.*reg_covar"):
        fit(rows, 3, covariance=covariance, reg_covar=0)


@every_covariance
def test_a_component_that_wins_no_row_is_kept_with_no_weight(covariance):
    with pytest.warns(cm.ClioWarning, match="only 3 of k=4"):
        result = fit(ROWS, 4, covariance=covariance, init_centroids=[*ROWS[:3], [1e6] * 3])
    assert (result.weights[3], result.centers[3].tolist()) == (0, [1e6] * 3)
    assert not cm.predict(result, result.centers).memberships[:, 3].any()


@pytest.mark.parametrize("scale", [2.0**-800, 2.0**800])
def test_only_the_ratios_of_weights_matter(scale):
    weights, start = np.arange(900) % 4.0, {"iters": 3, "init_centroids": ROWS[:3]}
    plain, scaled = (fit(ROWS, 3, weights=each, **start) for each in (weights, weights * scale))
    assert scaled.covariances.tobytes() == plain.covariances.tobytes()
    assert scaled.objective == plain.objective * scale
    repeated = fit(ROWS.repeat(weights.astype(int), axis=0), 3, **start)
    assert_allclose([plain.bic, *plain.centroids], [repeated.bic, *repeated.centroids])


def test_float32_rows_are_computed_as_their_float64_values():
    whole = np.round(ROWS * 10) + 4e6  # with their sum, in a plane that rounded means would miss
    rows = np.column_stack([whole, whole.sum(axis=1)]).astype(np.float32)
    narrow, wide = (fit(each, 3, iters=2, init_centroids=rows[:3]) for each in (rows, rows.astype(float)))
    assert narrow.covariances.tobytes() == wide.covariances.tobytes()
    assert narrow.centers.tobytes() == wide.centers.astype(np.float32).tobytes()
    assert narrow.log_likelihood == wide.log_likelihood
    assert narrow.log_likelihood == pytest.approx(cm.predict(narrow, rows).log_densities.sum(), rel=1e-14)


def test_covariances_too_large_for_the_memory_are_refused_at_once():
    rows, start = np.zeros((3, 1_000_000), np.float32), time.process_time()
    with pytest.raises(LimitError, match=r'GiB of memory.*covariance="diag"'):
        fit(rows, 2)
    assert time.process_time() - start < 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariance": "banded"}, "one of full"),
        ({"init_weights": [0.5, 0.5]}, r"needs \(3,\)"),
        ({"init_weights": [0.5, 0.5, 0.5]}, "add up to 1"),
        ({"init_weights": [np.nan, 0.5, 0.5]}, "finite"),
        ({"init_covariances": np.eye(3)}, r"need \(3, 3, 3\)"),
        ({"covariance": "tied", "init_covariances": np.tri(3)}, "symmetric"),
        ({"covariance": "tied", "init_covariances": np.ones((3, 3))}, "positive definite"),
        ({"covariance": "spherical", "init_covariances": [1, -1, 1]}, "positive definite"),
        ({"init": "random", "init_centroids": ROWS[:3]}, "one start"),
        ({"reg_covar": -1}, "reg_covar"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ParamsError, match=message):
        fit(ROWS, 3, **options)


def test_rows_that_cannot_be_used():
    model = fit(ROWS, 3)
    for use in lambda rows: fit(rows, 3), lambda rows: cm.predict(model, rows):
        with pytest.raises(DataError, match="needs dense rows"):
            use(scipy.sparse.csr_array(ROWS))
        with pytest.raises(LimitError, match="overflow"):
            use(ROWS * 1e200)
    with pytest.raises(DataError, match="columns"):
        cm.predict(model, ROWS[:, :2])


@pytest.mark.parametrize(
    "damage",
    [
        {"covariance": np.asarray(7)},
        {"covariance": np.asarray(1)},
        {"weights": np.ones(2)},
        {"remainders": np.ones(2)},
        {"weights": np.zeros(3)},
        {"precisions_cholesky": np.full((3, 3, 3), np.nan)},
        {"precisions_cholesky": np.zeros((3, 3, 3))},
        {"precisions_cholesky": np.ones((3, 3, 3))},
    ],
)
def test_a_damaged_model_is_refused(damage):
    model = fit(ROWS, 3).model
    with pytest.raises(DataError, match="mixture's"):
        cm.predict(replace(model, arrays=model.arrays | damage), ROWS)
