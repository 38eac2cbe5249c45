"""Medians are exact on every path: small clusters, pools, and counting."""

import numpy as np
import pytest

from chimod_server.modules.ml_kmeans.kernels.median import selector
from chimod_server.modules.ml_kmeans.metrics import medians
from chimod_server.passes.resources import FixedBudget, Resources
from tests.chimod_server.modules.ml_kmeans.cases import rows_of
from tests.chimod_server.modules.ml_kmeans.metrics.trials import check, fit, weights_of


@pytest.fixture
def small_pools(monkeypatch):
    monkeypatch.setattr(selector, "POOLED_ROWS", 100)
    monkeypatch.setattr(selector, "SAMPLE_ROWS", (100, 100))


@pytest.mark.usefixtures("small_pools")
@pytest.mark.parametrize("weights", [None, "whole", "tenths", "equal", "real", "wild"])
@pytest.mark.parametrize("kind", ["noise", "blobs", "ties", "mixed scales"])
def test_pools_follow_moving_rows(kind, weights):
    check("cityblock", rows_of(kind, 1200, 19 if weights is None else 3), 4, 12, weights_of(weights, 1200))


@pytest.mark.usefixtures("small_pools")
@pytest.mark.parametrize(("errors", "room"), [(0.3, 3), (4.4, 1.02), (4.4, 0.2)])
def test_brackets_that_miss_and_pools_that_overflow(monkeypatch, errors, room):
    monkeypatch.setattr(selector, "SAMPLE_ERRORS", errors)
    monkeypatch.setattr(selector, "POOL_ROOM", room)
    check("cityblock", rows_of("noise", 2000, 18, np.float64), 3, 15)


def test_late_iterations_read_only_the_moved_rows(monkeypatch):
    afresh, update = [], selector.update_strips
    monkeypatch.setattr(selector, "update_strips", lambda *a: (afresh.append(a[5]), update(*a)))
    check("cityblock", rows_of("noise", 30_000, 4), 3, 25)
    assert afresh[0]
    assert sum(afresh[-20:]) < 5


@pytest.mark.parametrize("weights", [None, "tenths", "wild"])
@pytest.mark.parametrize("kind", ["noise", "ties", "mixed scales"])
def test_counting_in_many_batches_of_few_bins(monkeypatch, kind, weights):
    monkeypatch.setattr(medians, "HISTOGRAM_BYTES", (2000, 2000))
    monkeypatch.setattr(medians, "BINS", (4, 4))
    check(
        "cityblock",
        rows_of(kind, 400, 5),
        4,
        2,
        weights_of(weights, 400),
        resources=Resources(FixedBudget(0)),
    )


@pytest.mark.parametrize("scattered", [False, True])
def test_values_of_every_magnitude(scattered):
    powers = np.ldexp(1.0, np.arange(-1074, 400))
    check(
        "cityblock",
        np.stack([powers, -powers, powers * np.resize([1, -1, 1], len(powers))], 1),
        1,
        1,
        scattered=scattered,
    )


@pytest.mark.parametrize("scattered", [False, True])
def test_whole_weights_are_repeated_rows(scattered):
    rows, weights = rows_of("noise", 60, 3), np.r_[np.ones(4), weights_of("whole", 56)]
    repeated = fit("cityblock", np.repeat(rows, weights.astype(int), axis=0), 4, 5)
    assert (
        fit("cityblock", rows, 4, 5, weights, scattered=scattered).centers.tobytes()
        == repeated.centers.tobytes()
    )


@pytest.mark.parametrize("scattered", [False, True])
@pytest.mark.parametrize(
    ("weights", "median"),
    [
        ([1, 1, 1, 1], 2),
        ([1, 0, 0, 1], 5),
        ([1, 1e-200, 0, 1], 1),
        ([1, 0, 0, 1 + 2**-52], 10),
        ([5, 1, 1, 1], 0),
    ],
)
def test_the_least_weight_tips_the_balance(weights, median, scattered):
    rows = np.array([[0.0], [1], [3], [10]])
    assert (
        fit("cityblock", rows, 1, 1, np.array(weights, float), scattered=scattered).centers.item() == median
    )
