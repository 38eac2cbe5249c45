"""Stopping, and empty clusters."""

from itertools import count

import numpy as np
import pytest
import scipy.sparse

from chimod_server.modules.ml_kmeans.kernels.tasks import Assign
from clio_client.contract.results import Event
from tests import oracle
from tests.chimod_server.modules.ml_kmeans.cases import rows_of
from tests.chimod_server.modules.scattered import run, together

pytestmark = pytest.mark.usefixtures("each_dense_assigner")

ROWS = rows_of("noise", 300, 3, np.float64) * [1, 2, 3] + 1e6
WEIGHTS = np.random.default_rng(0).choice([0, 1, 7.5], 300)


def after(iters, weights=None):
    return oracle.fit(ROWS, ROWS[:5], iters, weights)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_tol_is_relative_to_the_mean_column_variance(form, weights):
    variance = np.cov(ROWS.T, aweights=weights, ddof=0).diagonal().mean()
    edge = np.square(after(3, weights).centers - after(2, weights).centers).sum() / variance
    just, short = (
        run(together(form(ROWS), weights), k=5, iters=4, init_rows=range(5), tol=edge * by)[0]
        for by in (1.000001, 0.999999)
    )
    assert (just.iterations, just.stop_reason, short.iterations) == (3, "tol", 4)
    assert just.centers.tobytes() == after(3, weights).centers.tobytes()


def test_tol_zero_runs_until_nothing_moves():
    result, _ = run(together(ROWS), k=5, iters=99, init="first", tol=0)
    assert (result.iterations, result.stop_reason) == (after(30).moved.index(0) + 1, "tol")
    assert run(together(ROWS), k=5, iters=2, init="first", tol=0)[0].stop_reason == "iters"


@pytest.mark.parametrize("accuracy", [30, 3, 1e-9])
def test_accuracy_compares_the_objectives_of_consecutive_iterations(accuracy):
    iters = next(i for i in count(2) if after(i - 1).objective - after(i).objective < accuracy)
    result, steps = run(together(ROWS), k=5, iters=99, init="first", accuracy=accuracy)
    assert (result.iterations, result.stop_reason) == (iters, "accuracy")
    assert [step.moved for step in steps if isinstance(step, Event)] == after(iters).moved
    oracle.assert_same(result, after(iters)._replace(counts=after(iters + 1).counts))


def test_iterations_after_convergence_have_events_but_no_passes(monkeypatch):
    monkeypatch.setattr("chimod_server.passes.shard.LONGEST_BLOCK", 1e-9)  # so that each pass is a task
    rows, tasks = together(ROWS), []
    rows.run = lambda task: tasks.append(task) or task.run(rows)
    result, steps = run(rows, k=5, iters=60)
    expected = after(60)
    oracle.assert_same(result, expected)
    assert [(step.iteration, step.moved) for step in steps if isinstance(step, Event)] == list(
        enumerate(expected.moved, 1)
    )
    assert sum(isinstance(task, Assign) for task in tasks) == expected.moved.index(0) + 1


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("options", [{}, {"tol": 0}, {"tol": 1e-3}, {"on_empty": "farthest"}])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_iterations_within_a_kernel_are_those_of_the_loop(monkeypatch, metric, options, dtype):
    values = rows_of("noise", 400, 5, dtype)

    def outcome():
        rows, tasks = together(values), []
        rows.run = lambda task: tasks.append(task) or task.run(rows)
        start = values[[0, 1, 2, 3, 4, 5, 6, 0]]  # the copy begins empty
        result, steps = run(rows, k=8, iters=25, init_centroids=start, metric=metric, **options)
        events = [step for step in steps if isinstance(step, Event)]
        return len(tasks), (result.centers.tobytes(), result.counts.tolist(), result.stop_reason, events)

    few, within = outcome()
    monkeypatch.setattr("chimod_server.passes.shard.LONGEST_BLOCK", 1e-9)
    many, apart = outcome()
    assert within == apart
    assert few < many


def test_a_mean_with_no_direction_keeps_its_centroid():
    values, start = np.array([[1.0, 0, 0], [-1, 0, 0], [0, 0, 2]]), [[0, 1.0, 0], [0, 0, 1]]
    result, _ = run(together(values), k=2, iters=5, init_centroids=start, metric="cosine")
    assert (result.centers.tolist(), result.counts.tolist()) == (start, [2, 1])


# The first cluster has the farthest row; the second has the larger sum of squares.
LOPSIDED = np.array([0, 0, 0, 0, 5, 96, 96, 104, 104.0])[:, None]


@pytest.mark.parametrize(
    ("policy", "centers", "counts"),
    [
        ("keep", [1, 100, 999], [5, 4, 0]),
        ("farthest", [0, 100, 5], [4, 4, 1]),
        ("largest_sse", [1, 104, 96], [5, 2, 2]),
    ],
)
def test_where_an_empty_cluster_goes(policy, centers, counts):
    result, _ = run(together(LOPSIDED), k=3, iters=1, init_centroids=[0, 100, 999], on_empty=policy)
    assert (result.centroids.tolist(), result.counts.tolist()) == (centers, counts)
    assert bool(result.warnings) == (policy == "keep")


@pytest.mark.parametrize("policy", ["farthest", "largest_sse"])
def test_many_empty_clusters_are_filled_in_one_iteration(policy):
    result, _ = run(together(ROWS), k=20, iters=1, init_centroids=np.zeros((20, 3)), on_empty=policy)
    assert result.counts.all()


def test_a_cluster_without_weight_is_empty_and_rows_without_weight_fill_none():
    rows, weights = np.array([[0], [4], [50], [900.0]]), np.array([3, 1, 0, 0.0])
    result, _ = run(together(rows, weights), k=2, init_centroids=[1, 60], on_empty="farthest")
    assert result.centroids.tolist() == [0, 4]
