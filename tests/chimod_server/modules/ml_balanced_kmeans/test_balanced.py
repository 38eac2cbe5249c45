"""Sizes are met, labels are the best that meet them (by SciPy), and the bits never vary."""

from contextlib import closing

import numpy as np
import pytest
import scipy.sparse
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import clio_ml as cm
from chimod_server.module import FitContext
from chimod_server.modules.ml_balanced_kmeans import MODULE, lists, loop, starts
from chimod_server.passes.steps import Checkpoint
from clio_client import BalancedParams, ClioError
from tests.chimod_server.modules.scattered import Scattered, together

N = 301
RNG = np.random.default_rng(0)
ROWS = {
    "uneven blobs": RNG.normal(size=(5, 3))[RNG.geometric(0.5, N).clip(max=4)] * 30 + RNG.normal(size=(N, 3)),
    "skewed line": np.sort(RNG.lognormal(size=(N, 1)), axis=0),
    "few distinct": RNG.normal(size=(4, 2))[RNG.integers(4, size=N)].astype(np.float32),
}
BLOBS = ROWS["uneven blobs"]
WEIGHTS = RNG.choice([0, 0.1, 1, 20], N)


@pytest.fixture(autouse=True)
def _as_for_large_data(monkeypatch):
    monkeypatch.setattr(lists, "MOST_WIDTH", 4)
    monkeypatch.setattr(lists, "LEAST_WIDTH", 4)
    monkeypatch.setattr(lists, "LEAST_RANKED_ROWS", 100)
    monkeypatch.setattr(lists, "LEAST_RANKED_K", 16)


def least_cost(costs, least, most):
    """Each cluster has `most` places, and the first `least` of them are made too good to leave empty."""
    most = min(most, len(costs) - (costs.shape[1] - 1) * least)
    places = costs.repeat(most, axis=1)
    bonus = np.tile(np.arange(most) < least, costs.shape[1]) * (2 * costs.max() + 1)
    return places[linear_sum_assignment(places - bonus)].sum()


def check(result, costs, least, most):
    counts = np.bincount(result.labels, minlength=len(result.centers))
    assert result.counts.tolist() == counts.tolist()
    assert least <= counts.min() <= counts.max() <= most
    assert result.objective == pytest.approx(costs[np.arange(len(costs)), result.labels].sum(), rel=1e-6)
    assert result.objective <= 1.001 * least_cost(costs, least, most) + 1e-12


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize("sizes", [(None, None), (10, 18), (13, None), (None, 17)])
@pytest.mark.parametrize(("recalls", "tries"), [(np.inf, 0), (0, 4), (0.5, 1)])
def test_the_labels_are_the_best_that_meet_the_sizes(kind, sizes, recalls, tries, monkeypatch):
    monkeypatch.setattr(loop, "QUICK_RECALLS", recalls)
    monkeypatch.setattr(loop, "LISTED_TRIES", tries)
    result = cm.fit_balanced_kmeans(ROWS[kind], 20, *sizes, iters=2, n_init=1, labels=True)
    least, most = (15, 16) if sizes == (None, None) else (sizes[0] or 0, sizes[1] or N)
    check(result, cdist(ROWS[kind], result.centers, "sqeuclidean"), least, most)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_weights_scale_the_costs_and_sizes_count_rows(form, metric):
    result = cm.fit_balanced_kmeans(form(BLOBS), 7, weights=WEIGHTS, metric=metric, n_init=2, labels=True)
    distances = cdist(BLOBS, result.centers, metric)
    np.testing.assert_allclose(result.distances, distances[np.arange(N), result.labels], atol=1e-9)
    check(result, distances ** (2 if metric == "euclidean" else 1) * WEIGHTS[:, None], 43, 43)


def test_a_small_case_by_hand():
    rows = np.array([[0.0], [1], [2], [3], [10], [11]])
    result = cm.fit_balanced_kmeans(rows, 2, init_centroids=[[0], [11]], labels=True)
    assert (result.labels.tolist(), result.centers.tolist()) == ([0, 0, 0, 1, 1, 1], [[1], [8]])
    assert (result.objective, result.stop_reason) == (40, "converged")
    assert cm.predict(result, rows).labels.tolist() == [0, 0, 0, 0, 1, 1]
    start = cm.fit_balanced_kmeans(rows, 2, init_centroids=[[0], [11]], iters=0)
    assert (start.centers.tolist(), start.iterations, start.objective) == ([[0], [11]], 0, 70)


def test_bounds_that_do_not_bind_leave_k_means():
    expected = cm.fit_kmeans(BLOBS, init_centroids=BLOBS[:6], iters=3, labels=True)
    found = cm.fit_balanced_kmeans(BLOBS, 6, 0, init_centroids=BLOBS[:6], iters=3, labels=True)
    assert found.centers.tobytes() == expected.centers.tobytes()
    assert found.labels.tolist() == expected.labels.tolist()


def test_extremes():
    assert cm.fit_balanced_kmeans(BLOBS, 1).counts.tolist() == [N]
    assert cm.fit_balanced_kmeans(BLOBS[:40], 40, n_init=1).objective == 0
    assert cm.fit_balanced_kmeans(np.zeros((60, 2)), 12, n_init=1).counts.tolist() == [5] * 12
    rows = np.vstack([BLOBS, [[1e30, 0, 0]]])  # it gets a cluster, and must not blur the others' costs
    result = cm.fit_balanced_kmeans(rows, 11, 1, 31, n_init=1, labels=True)
    others = np.delete(result.centers, result.labels[-1], axis=0)
    assert result.objective <= 1.001 * least_cost(cdist(BLOBS, others, "sqeuclidean"), 1, 31)


def test_default_starts_end_once_they_agree():
    def runs(**options):
        events = []
        result = cm.fit_balanced_kmeans(ROWS["skewed line"], 3, progress=events.append, **options)
        return sum(event.iteration == 1 for event in events if event.stage == "iteration"), result.objective

    (few, objective), (many, least) = runs(), runs(n_init=10)
    assert (few, many) == (4, 10)
    assert objective <= 1.001 * least


def bits(result):
    return result.centers.tobytes(), result.labels.tobytes(), result.distances.tobytes(), result.objective


def run(rows, params, resume=()):
    fit, saved = MODULE().fit(rows, params, FitContext(0, True, dict(resume))), []
    with closing(rows):
        try:
            while True:
                saved += [step.arrays] if isinstance(step := next(fit), Checkpoint) else []
        except StopIteration as stop:
            return bits(stop.value), saved


@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_shards_threads_and_restarts_change_no_bit(weights, monkeypatch):
    monkeypatch.setattr(starts, "LEAST_SAMPLE", 100)
    monkeypatch.setattr(starts, "SAMPLE_ROWS_A_CLUSTER", 1)
    params = BalancedParams(16, n_init=2)
    expected, saved = run(together(BLOBS, weights), params)
    assert (
        bits(cm.fit_balanced_kmeans(BLOBS, 16, n_init=2, threads=1, weights=weights, labels=True)) == expected
    )
    assert run(Scattered(BLOBS, weights), params)[0] == expected
    assert len(saved) > 4
    for arrays in saved:
        assert run(together(BLOBS, weights), params, arrays)[0] == expected


def test_a_submitted_job_on_pages_keeps_its_own_labels(server):
    params = BalancedParams(4, n_init=2)
    expected = cm.fit(BLOBS, params, labels=True)
    with server.client() as client:
        dataset = client.register(BLOBS, page_rows=32, cache_pages=2)
        assert bits(client.submit(dataset, params, labels=True).result(timeout=200)) == bits(expected)
        assert (client.predict(expected, dataset).labels != expected.labels).any()


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ((31, None), "need 310 rows, but there are 301; min_size can be at most 30"),
        ((None, 30), "hold 300 rows, but there are 301; max_size must be at least 31"),
        ((9, 8), "min_size=9 is more than max_size=8"),
        ((0.5, None), "min_size must be a whole number"),
    ],
)
def test_impossible_bounds_give_the_numbers(sizes, cause):
    with pytest.raises(ClioError, match=cause):
        cm.fit_balanced_kmeans(BLOBS, 10, *sizes)
