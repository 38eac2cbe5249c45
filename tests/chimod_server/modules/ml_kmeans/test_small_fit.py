"""A fit in one call of a kernel gives all that the steps of a fit would, or leaves it to them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace

import numpy as np
import pandas as pd
import pytest

import clio_ml as cm
from chimod_server.devices.cpu.thread_pool import CORES
from chimod_server.engine import plain
from chimod_server.module import FitContext
from chimod_server.modules.ml_kmeans import MODULE
from chimod_server.modules.ml_kmeans.kernels.dense.small import small_team
from chimod_server.passes.resources import Resources
from chimod_server.passes.steps import finish
from clio_client import ClioError, KMeansParams
from tests import oracle
from tests.chimod_server.modules.ml_kmeans.cases import KINDS, Case, fit, rows_of, shard_of

CONTEXT = FitContext(7, labels=True)


def plain_values(result):
    values = {each.name: getattr(result, each.name) for each in fields(result)}
    return {name: (v.dtype, v.tobytes()) if isinstance(v, np.ndarray) else v for name, v in values.items()}


@pytest.mark.parametrize("options", [{}, {"tol": 0.0}, {"tol": 0.0, "on_empty": "farthest"}])
def test_same_result_as_in_steps(options):
    rng, reasons = np.random.default_rng(0), []
    for number in range(160):
        n, dims, k = int(rng.integers(20, 200)), int(rng.integers(1, 40)), int(rng.integers(1, 20))
        rows = rows_of(
            KINDS[number % len(KINDS)], n, dims, np.float64 if number % 3 == 0 else np.float32, number
        )
        start = {"init": "first"} if number % 5 else {"init_centroids": rows[-k:].astype(np.float64) + 0.1}
        params = KMeansParams(k, int(rng.choice([1, 2, 5, 100])), **start, **options)
        if quick := MODULE().fit_at_once(rows, params, CONTEXT, Resources()):
            assert plain_values(quick) == plain_values(finish(MODULE().fit(shard_of(rows), params, CONTEXT)))
            reasons.append(quick.stop_reason)
    assert len(reasons) > 50
    assert set(reasons) == ({"iters", "tol"} if options else {"iters"})


@pytest.mark.parametrize("tol", [None, 0.0])
def test_empty_clusters_are_refilled_at_once(tol):
    rng, at_once = np.random.default_rng(0), 0
    for number in range(300):
        rows = rng.integers(4 + number % 9, size=(rng.integers(12, 60), rng.integers(1, 4))).astype("f4")
        # Equal centroids leave a cluster empty at once, and bunched ones often do later.
        start = rows[[0, *range(rng.integers(1, 9))]] * (1 if number % 2 else 0.3)
        params = KMeansParams(
            len(start), int(rng.choice([1, 2, 3, 9])), init_centroids=start, tol=tol, on_empty="farthest"
        )
        if quick := MODULE().fit_at_once(rows, params, CONTEXT, Resources()):
            assert plain_values(quick) == plain_values(finish(MODULE().fit(shard_of(rows), params, CONTEXT)))
            at_once += 1
    assert at_once > 120


@pytest.mark.parametrize("kind", KINDS)
def test_a_team_gives_the_oracles_bits(kind):
    rows = rows_of(kind, 1501, 30)
    assert small_team(rows, 41, Resources()).size == min(CORES, 4)
    oracle.assert_same(fit(Case(rows, 41)), oracle.fit(rows, rows[:41], 3))


def test_any_small_table_is_fitted_at_once(monkeypatch):
    rows = np.random.default_rng(0).integers(200, size=(90, 3), dtype=np.uint8)
    tables = rows, np.asfortranarray(rows * np.float32(1.01)), pd.DataFrame(rows, columns=[*"abc"])
    in_steps = [plain_values(cm.fit_kmeans(each, rows[:4], iters=3, seed=1, progress=id)) for each in tables]
    monkeypatch.delattr(MODULE, "fit")
    assert [plain_values(cm.fit_kmeans(each, rows[:4], iters=3, seed=1)) for each in tables] == in_steps


@pytest.mark.parametrize(
    ("rows", "start", "message"),
    [
        (np.array([[0, 1], [2, np.nan]], np.float32), np.zeros((1, 2)), "NaN at row 1, column 1"),
        (np.eye(2, dtype=np.float32), np.full((1, 2), 1e300), "too large for the data's type"),
        (np.eye(2) * 1e200, np.zeros((1, 2)), "overflow"),
        (np.eye(2) * 1e-200, np.zeros((1, 2)), "underflows"),
        (np.eye(2), np.zeros((1, 3)), "3 columns"),
        (np.eye(2), np.zeros((3, 2)), "more than the number of rows"),
    ],
)
def test_bad_input_is_still_refused(rows, start, message):
    with pytest.raises(ClioError, match=message):
        cm.fit_kmeans(rows, start, iters=3)


def test_a_subclass_keeps_its_own_fit():
    class Mine(MODULE):
        def fit(self, rows, params, context):
            raise NotImplementedError

    arguments = rows_of("noise", 20, 2), KMeansParams(2, 1, init="first"), CONTEXT, Resources()
    assert MODULE().fit_at_once(*arguments)
    assert Mine().fit_at_once(*arguments) is None


def test_a_result_at_once_gets_its_modules_name_and_the_seed(monkeypatch):
    class MineParams(KMeansParams):
        module = "mine"

    class Mine(MODULE):
        def fit_at_once(self, *arguments):
            return replace(super().fit_at_once(*arguments), seed=None)

    monkeypatch.setitem(plain.modules.loaded, "mine", Mine())
    result = cm.fit(rows_of("noise", 20, 2), MineParams(2, 1, init="first", seed=5))
    assert (result.module, result.seed) == ("mine", 5)


@pytest.mark.parametrize("weights", [None, [2.0]])
def test_a_lone_row_may_have_any_stride(weights):
    row = np.arange(5, dtype=np.float32)[None]
    assert row.strides[0] == 0
    assert cm.fit_kmeans(row, k=1, init="first", weights=weights, iters=0).centers.tolist() == row.tolist()


def test_threads_fit_at_the_same_time():
    def fitted(seed):
        rows = rows_of("blobs", 1500 if seed % 2 else 100, 30, seed=seed)  # with a team, and alone
        return plain_values(cm.fit_kmeans(rows, rows[:40], iters=5, seed=0, labels=True))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fitted, range(24))) == list(map(fitted, range(24)))
