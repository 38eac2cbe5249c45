"""What a fit does about the options that are left out, and about inputs that once fooled it."""

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import clio_ml as cm
from chimod_server.modules.ml_kmeans import first_centroids, metric_for
from chimod_server.modules.ml_kmeans.lloyd import stopping
from clio_client.contract.results import Event
from clio_client.errors import DataError, LimitError, ParamsError
from tests import oracle
from tests.chimod_server.modules.ml_kmeans.cases import rows_of
from tests.chimod_server.modules.scattered import Scattered, bits, checkpoints, run, together

ROWS = rows_of("blobs", 300, 4)
SKEWED = np.random.default_rng(0).lognormal(size=(20_000, 3))


def test_iters_with_only_k_starts_from_the_first_rows_and_any_other_option_does_not():
    plain = cm.fit_kmeans(ROWS, k=4, iters=5, threads=1, labels=True)
    oracle.assert_same(plain, oracle.fit(ROWS, ROWS[:4], 5))
    seeded, auto = (cm.fit_kmeans(ROWS, k=4, iters=5, **more) for more in ({"seed": 0}, {"init": "auto"}))
    assert seeded.centers.tobytes() == auto.centers.tobytes() != plain.centers.tobytes()


def test_a_seed_and_more_starts_are_used():
    noise = rows_of("noise", 300, 4)
    first, other, many = (cm.fit_kmeans(noise, k=9, **more) for more in ({}, {"seed": 1}, {"n_init": 20}))
    assert other.objective != first.objective > many.objective


def test_no_iterations_measure_the_start():
    oracle.assert_same(cm.fit_kmeans(ROWS, ROWS[:4], iters=0, labels=True), oracle.fit(ROWS, ROWS[:4], 0))


def test_on_empty_mends_a_bare_start():
    result = cm.fit_kmeans([[0], [1], [9.0]], [[0], [50]], iters=0, on_empty="farthest")
    assert (result.centroids.tolist(), result.counts.tolist()) == ([0, 9], [2, 1])


def test_the_best_of_several_bare_starts_survives_a_restart():
    options = {"k": 5, "init": "random", "n_init": 3, "iters": 0, "refine": True}
    expected, steps = run(together(ROWS), **options)
    assert bits(run(together(ROWS), checkpoints(steps)[-1], **options)[0]) == bits(expected)


@pytest.mark.parametrize("start", [{}, {"init": "first"}])
def test_without_iters_a_fit_converges(start):
    result = cm.fit_kmeans(SKEWED, k=12, **start)
    assert result.stop_reason == "converged"
    assert result.objective < 1.001 * cm.fit_kmeans(SKEWED, result.centers, tol=0).objective


def test_one_far_row_does_not_end_a_fit_that_stops_by_its_gain(monkeypatch):
    monkeypatch.setattr(stopping, "GAIN_SCALE", 1e-4)
    monkeypatch.setattr(stopping, "WORK_BETWEEN_CHECKS", 1.0)
    rows = np.vstack([SKEWED, np.full((1, 3), 999_999.0)])
    result, best = (cm.fit_kmeans(rows, k=2, init="first", **rule) for rule in ({}, {"tol": 0}))
    assert result.objective < 1.01 * best.objective
    early, late = (cm.fit_kmeans(rows, k=12, init="first", **rule) for rule in ({}, {"tol": 0}))
    assert early.iterations < late.iterations
    assert early.objective < 1.02 * late.objective


def test_a_fit_stops_in_the_same_place_on_shards_and_after_a_restart(monkeypatch):
    monkeypatch.setattr(stopping, "GAIN_SCALE", 1e-4)
    monkeypatch.setattr(stopping, "WORK_BETWEEN_CHECKS", 1e6)
    rows, options = SKEWED[:2000], {"k": 12, "init": "first"}
    expected, steps = run(together(rows), **options)
    assert [step for step in steps if isinstance(step, Event)][-1].moved
    assert bits(run(Scattered(rows), **options)[0]) == bits(expected)
    assert all(
        bits(run(together(rows), saved, **options)[0]) == bits(expected) for saved in checkpoints(steps)
    )


@pytest.mark.filterwarnings("ignore:only . clusters")
def test_spare_centroids_do_not_trade_equal_rows_for_ever():
    rng = np.random.default_rng(0)
    rows = np.repeat(rng.uniform(size=(8, 30)), 3, axis=0)
    result = cm.fit_kmeans(rows, k=10, weights=rng.uniform(size=24))
    assert result.stop_reason == "converged"


def test_iterations_that_are_not_computed_have_few_events():
    events = []
    result = cm.fit_kmeans(ROWS, k=2, iters=10**9, progress=events.append)
    assert result.iterations == events[-1].iteration == 10**9
    assert len(events) < 11_000


@pytest.mark.parametrize(
    "options", [{"iters": 3}, {}, {"metric": "cosine"}, {"metric": "cosine", "init": "first"}]
)
def test_a_leading_row_without_weight_takes_no_part(options):
    rows = np.array([[0, 0], [5, 1], [1, 7], [6, 1], [1, 8.0]])
    found = cm.fit_kmeans(rows, k=2, weights=[0, 1, 1, 1, 1], **options)
    assert sorted(found.centers.tolist()) == sorted(cm.fit_kmeans(rows[1:], k=2, **options).centers.tolist())


def test_a_zero_row_that_has_weight_is_named():
    with pytest.raises(DataError, match="zeros in row 2"):
        cm.fit_kmeans([[0, 0], [1, 2], [0, 0]], k=1, weights=[0, 1, 1], metric="cosine")


def test_refined_clusters_keep_the_numbers_of_the_given_ones():
    grid = np.indices((6, 5)).reshape(2, -1).T * 10.0
    rows = np.repeat(grid, 40, axis=0) + np.random.default_rng(0).normal(size=(1200, 2))
    old = np.vstack([grid[:-4], grid[:4] + 0.5])  # four groups have two centroids, and four have none
    result = cm.fit_kmeans(rows, old, refine=True, labels=True)
    assert result.counts.tolist() == [40] * 30
    before = oracle.nearest(rows, old)[0]
    shared = np.histogram2d(before, result.labels, bins=np.arange(31))[0]
    assert shared.trace() == shared[linear_sum_assignment(shared, maximize=True)].sum()


@pytest.mark.parametrize("far", [0, 1e30])
def test_fewer_centroids_than_k_keep_their_numbers_and_gain_the_rest(far):
    rows = np.repeat(np.float32([[0], [10], [20], [30]]), 5, axis=0)
    result, _ = run(together(rows), seed=7, k=4, init_centroids=[[20], [far]], iters=0)
    assert result.centroids[:2].tolist() == [20, np.float32(far)]
    assert result.seed == 0
    assert result.objective <= 500 * bool(far)
    with pytest.raises(ParamsError, match="shape"):
        cm.fit_kmeans(rows, rows[:5], k=4)


def test_equal_rows_do_not_slow_wards_method():
    rows = np.random.default_rng(0).uniform(size=(400, 8))
    rows[::2] = rows[0]
    distinct = rows + np.random.default_rng(1).uniform(size=rows.shape)
    starts = (
        first_centroids(together(each), metric_for("kl"), "hierarchical", 20, 0) for each in (rows, distinct)
    )
    with_copies, without = (sum(1 for _ in steps) for steps in starts)  # it yields after each table
    assert with_copies < 2 * without


@pytest.mark.parametrize(
    ("rows", "weight", "options"),
    [(ROWS, 1e-308, {"init": "kmeans||"}), ([[1e-20, 1]], 1e-305, {}), ([[1e-99, 1]], 1e-250, {})],
)
def test_weights_that_underflow_are_refused_as_such(rows, weight, options):
    with pytest.raises(LimitError, match="scale the weights up"):
        cm.fit_kmeans(rows, k=1, weights=np.full(len(rows), weight), **options)


@pytest.mark.parametrize(
    "fit",
    [
        cm.fit_bisecting_kmeans,
        cm.fit_kmeans,
        lambda rows, k: cm.fit_kmeans(rows, k=k, init="kmeans++", iters=2),
    ],
)
def test_rows_whose_float32_squares_vanish_are_told_apart(fit):
    rows = np.append(np.linspace(1, 2, 150) * 1e-24, 1e10).astype(np.float32)[:, None]
    assert fit(rows, k=4).counts.all()


def test_other_spellings_and_help():
    assert cm.KMeansParams(init="k-means++").init == "kmeans++"
    assert all(f"\n{name}: " in cm.KMeansParams.__doc__ for name in cm.KMeansParams.options())
