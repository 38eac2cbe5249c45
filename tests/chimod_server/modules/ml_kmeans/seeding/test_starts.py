import math
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import scipy.cluster.hierarchy
import scipy.sparse
import scipy.stats

from chimod_server.modules.ml_kmeans import first_centroids, metric_for
from chimod_server.modules.ml_kmeans.kernels.seeding.seeder import CpuSeeder
from chimod_server.passes.steps import finish
from clio_client.contract.params import METRICS, STARTS
from tests import oracle
from tests.chimod_server.modules.ml_kmeans.cases import rows_of
from tests.chimod_server.modules.scattered import run, together

DRAWN = ("random", "kmeans++", "kmeans||", "farthest", "hierarchical")


def start(rows, init, k, seed=0, weights=None):
    with closing(together(rows, weights)) as shard:
        return finish(first_centroids(shard, metric_for("euclidean"), init, k, seed))


def column(*values):
    return np.array(values, float)[:, None]


def groups(count, dims=4):
    """Twenty rows near each of `count` positive points that are far apart in length and in direction."""
    rng = np.random.default_rng(0)
    return np.repeat(np.exp(rng.normal(size=(count, dims))), 20, axis=0) * rng.uniform(
        1, 1.001, (20 * count, dims)
    )


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_uniform_runs_from_the_minima_to_the_maxima(form):
    rows = form([[4.0, 0, -3], [2, 8, 0], [6, 4, -1]])
    assert start(rows, "uniform", 3).tolist() == [[2, 0, -3], [4, 4, -1.5], [6, 8, 0]]


@pytest.mark.parametrize("init", ["random", "kmeans++", "farthest"])
def test_the_first_row_is_drawn_by_weight(init):
    weights = np.array([1, 0, 2, 5, 0.5])
    drawn = Counter(start(column(*range(5)), init, 1, seed, weights).item() for seed in range(1500))
    assert drawn[1] == 0
    expected = weights[weights > 0] / weights.sum() * 1500
    assert scipy.stats.chisquare([drawn[row] for row in (0, 2, 3, 4)], expected).pvalue > 1e-3


def test_random_draws_each_row_once():
    drawn = start(column(*range(300)), "random", 300)[:, 0].tolist()
    assert sorted(drawn) == list(range(300)) != drawn


def test_kmeans_plus_plus_draws_by_weighted_squared_distance():
    """Any of the three would gain the same if weight and distance both count, so the first drawn wins."""
    rows, weights = np.vstack([np.zeros(3), np.diag([1, 2, 4])]), np.array([1e12, 16, 4, 1])
    drawn = Counter(start(rows, "kmeans++", 2, seed, weights)[1].max() for seed in range(600))
    assert scipy.stats.chisquare([drawn[1], drawn[2], drawn[4]]).pvalue > 1e-3


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("dims", [1, 3, 40])
def test_a_seeder_skips_no_row_that_matters(dtype, dims):
    """Whole numbers leave nothing to round, so plain arithmetic is the oracle."""
    rng = np.random.default_rng(dims)
    rows, weights = np.rint(rows_of("blobs", 501, dims, dtype) * 9), rng.integers(4, size=501).astype(float)
    with closing(CpuSeeder(together(rows, weights), None)) as seeder:
        for count in (1, 2, 3, 3, 30, *range(31, 45)):
            candidates = rows[rng.integers(501, size=count % 15)]
            outcome = finish(seeder.trial(rows[:count], candidates, 4.0))
            masses = oracle.nearest(rows, rows[:count])[1] * weights
            after = [np.minimum(masses, oracle.nearest(rows, one[None])[1] * weights) for one in candidates]
            assert (outcome.total, outcome.peak) == (4 * masses.sum(), masses.max())
            assert outcome.gains.tolist() == [4 * (masses - each).sum() for each in after]
            targets = rng.integers(outcome.total, size=9)
            assert (
                seeder.locate(targets).tolist()
                == (4 * masses).cumsum().searchsorted(targets, "right").tolist()
            )


def test_farthest_takes_the_row_farthest_from_those_before():
    rows = rows_of("noise", 200, 5, np.float64)
    centres = start(rows, "farthest", 12)
    for count in range(1, 12):
        assert (centres[count] == rows[oracle.nearest(rows, centres[:count])[1].argmax()]).all()


def test_hierarchical_is_wards_method():
    rows = rows_of("noise", 120, 3, np.float64)
    labels = scipy.cluster.hierarchy.fcluster(scipy.cluster.hierarchy.ward(rows), 9, "maxclust")
    expected = sorted(rows[labels == label].mean(axis=0).tolist() for label in range(1, 10))
    np.testing.assert_allclose(sorted(start(rows, "hierarchical", 9).tolist()), expected, atol=1e-12)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("init", DRAWN[1:])
def test_a_careful_start_finds_clear_groups(init, metric):
    result, _ = run(together(groups(12)), k=12, init=init, metric=metric, iters=1)
    assert result.counts.tolist() == [20] * 12


@pytest.mark.parametrize("init", ["kmeans++", "kmeans||"])
def test_groups_at_very_different_scales_are_all_found(init):
    values = np.repeat([0, *(10.0 ** np.arange(-60, 100, 20))], 5)
    assert sorted(start(column(*values), init, 9)[:, 0]) == values[::5].tolist()


@pytest.mark.parametrize("init", DRAWN)
def test_rows_without_weight_are_never_centres(init):
    rows, weights = column(*range(20), *range(1000, 1020)), np.repeat([1.0, 0.0], 20)
    assert max(start(rows, init, 6, seed, weights).max() for seed in range(5)) < 20
    assert set(start(rows, init, 22, 0, weights)[:, 0]) == set(range(20))


@pytest.mark.parametrize("init", DRAWN)
def test_a_seed_picks_the_same_rows_in_any_form(init):
    rows = rows_of("blobs", 300, 20)
    expected = start(rows, init, 9)
    for same, weights in (
        (rows.astype(float), None),
        (scipy.sparse.csr_array(rows), None),
        (rows, np.ones(300)),
    ):
        np.testing.assert_allclose(start(same, init, 9, weights=weights), expected, atol=1e-5)


@pytest.mark.parametrize("init", STARTS)
def test_as_many_centres_as_rows(init):
    result, _ = run(together(rows_of("noise", 9, 2)), k=9, init=init, on_empty="farthest")
    assert result.objective == 0


def test_more_starts_are_never_worse():
    rows = rows_of("noise", 200, 3)
    found = [run(together(rows), k=12, init="random", n_init=n)[0].objective for n in range(1, 9)]
    assert found == sorted(found, reverse=True)
    assert not math.isclose(found[0], found[-1])
