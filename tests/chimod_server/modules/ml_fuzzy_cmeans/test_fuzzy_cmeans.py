from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import clio_ml as cm
from clio_client.errors import DataError, ParamsError
from clio_ml import fit_fuzzy_cmeans as fit
from tests.chimod_server.modules.soft.definitions import blobs, fuzzy_centers, fuzzy_log_memberships

ROWS = blobs(900, 3, 3, apart=6)


@pytest.mark.parametrize("m", [1.0001, 1.3, 2, 5, 3000])
@pytest.mark.parametrize(("count", "dims", "k"), [(1100, 1, 2), (513, 8, 5), (700, 37, 3), (600, 5, 14)])
def test_iterations_follow_the_definition(m, count, dims, k):
    rows, weights = blobs(count, dims, k, apart=4), np.random.default_rng(1).choice([0, 0.3, 1, 7], count)
    centers = rows[:k] + 0.1
    result = fit(rows, k, m=m, iters=3, init_centroids=centers, weights=weights, labels=True)
    for _ in range(3):
        centers = fuzzy_centers(rows, weights, centers, m)
    assert_allclose(result.centers, centers, rtol=1e-8)
    assert (result.iterations, result.stop_reason, result.device, result.m) == (3, "iters", "cpu", m)

    logs, distances = fuzzy_log_memberships(rows, result.centers, m)
    found = cm.predict(result, rows)
    assert_allclose(found.memberships, np.exp(logs), rtol=1e-8, atol=1e-300)
    assert found.labels.tolist() == result.labels.tolist() == distances.argmin(axis=1).tolist()
    assert_allclose(found.distances**2, distances.min(axis=1))
    assert_allclose(result.objective, weights @ (np.exp(m * logs) * distances).sum(axis=1))
    assert found.log_densities is None


@pytest.mark.parametrize("m", [1.5, 2, 3000])
def test_a_row_on_a_centre_belongs_to_it_wholly(m):
    centers = np.array([[0.1, 0.2], [5, 5], [5, 5], [0.1, 0.2 + 1e-15]])
    with pytest.warns(cm.ClioWarning, match="only 3 of k=4 centres are distinct"):
        model = fit(centers, 4, m=m, iters=0, init_centroids=centers)
    expected = [[1, 0, 0, 0], [0, 0.5, 0.5, 0], [0, 0.5, 0.5, 0], [0, 0, 0, 1]]
    assert_allclose(cm.predict(model, centers).memberships, expected, rtol=1e-15)
    assert model.objective == 0


def test_with_a_large_m_one_centre_on_a_row_does_not_hold_the_others_still():
    start = np.vstack([ROWS[0], ROWS[1:3] + 1])
    result = fit(ROWS, 3, m=3000, iters=1, init_centroids=start, weights=np.arange(900) != 1)
    weights = np.arange(900) > 1
    assert_allclose(result.centers, [ROWS[0], *fuzzy_centers(ROWS, weights, start, 3000)[1:]])


def test_the_default_fit_ends_at_a_fixed_point_even_beside_a_far_row():
    rows = np.vstack([blobs(900, 2, 3), [[999999, 0]]])
    result = fit(rows, 4)
    assert (result.stop_reason, result.counts[3]) == ("tol", 1)
    assert_allclose(fit(rows, 4, iters=300, init_centroids=result.centers).centers, result.centers, atol=1e-3)


def test_rows_far_from_the_origin():
    rows = np.round(ROWS * 256) / 256
    near, far = (fit(rows + offset, 3, iters=5, init_centroids=rows[:3] + offset) for offset in (0, 1e11))
    assert_allclose(far.centers - 1e11, near.centers, atol=2e-5)


def test_a_centre_whose_memberships_all_underflow_stays():
    assert fit(ROWS, 2, m=1.001, init_centroids=[ROWS[0], [1e6] * 3]).centers[1].tolist() == [1e6] * 3


def test_centres_that_merge_are_reported():
    with pytest.warns(cm.ClioWarning, match="centres have merged"):
        fit(blobs(500, 50, 1), 3)


@pytest.mark.parametrize("m", [1, 0.5, np.nan, np.inf])
def test_m_must_be_above_one(m):
    with pytest.raises(ParamsError, match="m must be"):
        fit(ROWS, 3, m=m)
    with pytest.raises(DataError, match="must have m"):
        cm.predict(replace(fit(ROWS, 3).model, arrays={"m": np.asarray(m)}), ROWS)
