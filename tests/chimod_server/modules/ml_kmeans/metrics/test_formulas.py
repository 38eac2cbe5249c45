"""Every metric gives its formula's bits, for dense and sparse rows, however the work is divided."""

from decimal import Decimal, localcontext

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from chimod_server.modules.ml_kmeans.metrics.metric import metric_for
from chimod_server.passes import shard
from chimod_server.passes.resources import FixedBudget, Resources
from chimod_server.passes.validation import validate
from clio_client.contract.blocks import Block
from clio_client.contract.inputs import in_place
from tests.chimod_server.modules.ml_kmeans.cases import KINDS, rows_of
from tests.chimod_server.modules.ml_kmeans.metrics import formulas
from tests.chimod_server.modules.ml_kmeans.metrics.trials import METRICS, check, fit, in_domain, weights_of

FORMS = [
    (metric, sparse) for metric in METRICS for sparse in (False, True) if sparse or metric != "euclidean"
]


@pytest.mark.parametrize(("metric", "sparse"), FORMS)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_any_rows_budget_threads_and_shards(metric, sparse, data):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    n, dims, seed = one_of(150, 70, 33, 5, 1), one_of(9, 1, 3, 16, 17, 70), data.draw(st.integers(0, 99))
    rows = rows_of(one_of(*KINDS), n, dims, np.float64, seed) + one_of(0, 0, 100, 1e6)
    rows *= np.random.default_rng(seed).random(rows.shape) < one_of(0.3, 1, 0.6, 0.03)
    rows = in_domain(metric, (rows * one_of(1, 1, 1e-20, 1e-9, 1e18)).astype(one_of(np.float32, np.float64)))
    k, weights = (
        min(n, one_of(3, 1, 8, 13, 20, 40, 120)),
        weights_of(one_of(None, "whole", "tenths", "wild"), n, seed),
    )
    spare = one_of(1 << 30, 0)
    resources = Resources(FixedBudget(spare), one_of(2, 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shard, "SHORTEST_BLOCK", 0)  # many small blocks, on every thread
        check(
            metric,
            rows,
            k,
            one_of(4, 1),
            weights,
            sparse,
            resources=resources,
            scattered=one_of(False, False, True),
        )
    assert resources.budget.spare == spare


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("metric", METRICS)
def test_any_center_goes_with_any_metric(metric, sparse):
    rows = in_domain(metric, rows_of("blobs", 120, 6).round())
    check(metric, rows, 4, 3, sparse=sparse, center="mean" if metric == "cityblock" else "median")


@pytest.mark.parametrize("metric", METRICS)
def test_the_objective_never_rises(metric):
    rows = in_domain(metric, rows_of("noise", 400, 5, np.float64))
    objectives = [fit(metric, rows, 7, iters).objective for iters in range(1, 8)]
    assert objectives == sorted(objectives, reverse=True)
    assert objectives[-1] < objectives[0]


@pytest.mark.parametrize("metric", ["kl", "itakura_saito"])
def test_divergences_are_accurate_near_and_far(metric):
    rng = np.random.default_rng(0)
    ratios = np.concatenate(
        [1 + rng.normal(size=100) * 10 ** rng.uniform(-15, -1, 100), 2 ** rng.normal(0, 1, 100)]
    )
    rows = 1e9 * np.concatenate([ratios, 10 ** rng.uniform(-100, 100, 50)])[:, None]
    weights = np.r_[1.0, np.zeros(len(rows))]  # so the centroid is the first row
    found = fit(metric, np.r_[[[1e9]], rows], 1, 1, weights).distances
    assert found[0] == 0
    with localcontext(prec=80):
        for value, distance in zip(rows[:, 0].tolist(), found[1:], strict=True):
            x, c = Decimal(value), Decimal(10**9)
            true = x * (x / c).ln() - x + c if metric == "kl" else x / c - (x / c).ln() - 1
            assert distance == pytest.approx(float(true), rel=1e-14, abs=0)


def test_kl_sends_a_row_to_the_centroid_that_lacks_least_of_it():
    rows = np.array([[9.0, 0, 0], [0, 9, 0], [1, 5, 1]])
    result = fit("kl", rows, 2, 1, np.array([1.0, 1, 0]))
    assert result.labels.tolist() == [0, 1, 1]
    assert 690 < result.distances[2] < 700  # two units of mass, at ln 2**500 each


def test_cosine_is_one_minus_the_cosine():
    rows = rows_of("blobs", 200, 12, np.float64)
    result = fit("cosine", rows, 5, 3)
    cosines = rows @ result.centers.T / np.linalg.norm(rows, axis=1, keepdims=True)
    np.testing.assert_allclose(np.linalg.norm(result.centers, axis=1), 1, rtol=1e-14)
    np.testing.assert_allclose(result.distances, 1 - cosines.max(axis=1), atol=1e-14)


def test_cosine_ignores_length_even_when_squares_underflow_or_overflow():
    rows = rows_of("blobs", 200, 12, np.float64)
    scaled = np.ldexp(rows, np.random.default_rng(0).integers(-900, 900, (200, 1)))
    assert fit("cosine", scaled, 5, 3).centers.tobytes() == fit("cosine", rows, 5, 3).centers.tobytes()
    np.testing.assert_allclose(fit("cosine", np.array([[100.0, 0], [0, 1]]), 1, 1).centers, [[0.5**0.5] * 2])


def test_cosine_rows_that_cancel_keep_their_centroid():
    result = fit("cosine", np.array([[3.0, 0], [-7, 0]]), 1, 2, init_centroids=[[0, 2]])
    assert (result.centers.tolist(), result.objective) == ([[0, 1]], 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("metric", METRICS)
def test_equal_rows_are_their_own_centroid(metric, dtype):
    rows = np.tile(in_domain(metric, rows_of("noise", 60, 30, dtype)), (3, 1))
    assert fit(metric, rows, 60, 3).objective == 0


@pytest.mark.parametrize(("metric", "sparse"), FORMS)
def test_rulers_give_the_contracts_distances(metric, sparse):
    rows = in_domain(metric, rows_of("blobs", 90, 20) * (rows_of("noise", 90, 20, seed=1) > 0))
    block = Block(in_place(scipy.sparse.csr_array(rows))[0] if sparse else rows)
    table = np.array([formulas.distances(metric, rows, center, sparse) for center in rows[:20]])
    exact, labels = (
        metric_for(metric).exact_distances(rows[:20], validate(block)),
        np.arange(90, dtype=np.int32) % 20,
    )
    assert exact.own(block, labels).tolist() == table[labels, np.arange(90)].tolist()
    for caps in np.full(90, np.inf), np.nextafter(table[3], np.inf):
        assert exact.capped(block, caps).tolist() == np.minimum(table, caps).tolist()
