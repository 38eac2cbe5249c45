"""Rows that are on the card already: PyTorch's and CuPy's under scripts/gpu-check, or else a stand-in's."""

from importlib import import_module

import numpy as np
import pytest

import clio_ml as cm
from clio_client.errors import DataError
from tests import oracle
from tests.chimod_server.modules.ml_kmeans.cases import rows_of
from tests.chimod_server.modules.ml_kmeans.kernels.cuda.conftest import ON_CARD
from tests.chimod_server.modules.ml_kmeans.kernels.cuda.emulator.twin import StandIn

ROWS = rows_of("noise", 900, 40) * 4
START = {"iters": 3, "init": "first", "labels": True, "k": 9}


@pytest.fixture(params=["torch", "cupy"] if ON_CARD else ["stand-in"])
def put(request):
    """Puts an array on the card."""
    twin = None if ON_CARD else request.getfixturevalue("twin")
    cm.init(device="cuda")
    yield {
        "torch": lambda values: import_module("torch").from_numpy(values).cuda(),
        "cupy": lambda values: import_module("cupy").asarray(values),
        "stand-in": lambda values: StandIn(twin.lend(values)),
    }[request.param]
    cm.finalize()


def assert_right(result, given, rows, weights=None):
    known = oracle.fit(rows, rows[:9], 3, weights)
    assert (result.centers.tobytes(), result.objective) == (known.centers.tobytes(), known.objective)
    for found in (result, cm.predict(result, given)):
        assert type(found.labels) is type(found.distances) is type(given)
        assert found.labels.tolist() == known.labels.tolist()
        assert found.distances.tolist() == known.distances.tolist()


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", "i1", "u1", "i2"])
def test_every_type_gives_the_bits_of_its_widened_rows(put, dtype):
    rows = (ROWS + 140 if dtype == "u1" else ROWS).astype(dtype)
    given = put(rows)
    assert_right(cm.fit_kmeans(given, **START), given, rows.astype("f8" if dtype == "f8" else "f4"))


@pytest.mark.parametrize("part", [np.s_[::2, 1:], np.s_[:, :40]], ids=["strided", "narrower"])
def test_views(put, part):
    wider = rows_of("noise", 400, 41) * 4
    given = put(wider)[part]
    assert_right(cm.fit_kmeans(given, **START), given, np.ascontiguousarray(wider[part]))


def test_weights_and_a_start_on_the_card(put):
    given, weights = put(ROWS), np.arange(900.0)
    result = cm.fit_kmeans(given, weights=put(weights), **START | {"init": None, "init_centroids": given[:9]})
    assert_right(result, given, ROWS, weights)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"init": "random", "refine": True, "iters": 2},
        {"init": "uniform", "on_empty": "largest_sse", "weights": np.arange(200.0)},
        {"metric": "cosine"},
        {"metric": "cityblock"},
    ],
)
def test_other_calls_give_the_bits_of_host_rows(put, options):
    rows = np.ascontiguousarray(ROWS[:200, :5])
    found, known = (cm.fit_kmeans(data, k=5, seed=1, **options) for data in (put(rows), rows))
    assert (found.centers.tobytes(), found.objective) == (known.centers.tobytes(), known.objective)
    assert_same_rows(cm.predict(known, put(rows)), cm.predict(known, rows))


def assert_same_rows(found, known):
    assert found.labels.tolist() == known.labels.tolist()
    assert found.distances.tolist() == known.distances.tolist()


@pytest.mark.parametrize("copies", [1, 150], ids=["on the card", "left to the host"])
def test_the_nearest_few(put, copies):
    model = cm.Model(np.concatenate([ROWS[:9], np.tile(ROWS[9], (copies, 1))]))
    found = cm.predict(model, given := put(ROWS[:60]), top=3)
    assert type(found.labels) is type(given)
    gaps = ROWS[:60, None].astype("f8") - model.centers
    assert found.labels.tolist() == np.square(gaps).sum(axis=2).argsort(kind="stable")[:, :3].tolist()
    assert_same_rows(found, cm.predict(model, ROWS[:60], top=3))


@pytest.mark.parametrize(
    "kind",
    [cm.BisectingParams, cm.KMedoidsParams, cm.BalancedParams, cm.GaussianMixtureParams, cm.FuzzyParams],
)
def test_other_modules_give_the_bits_of_host_rows(put, kind):
    rows = np.ascontiguousarray(ROWS[:60, :5])
    found, known = (cm.fit(data, kind(k=3, seed=1), labels=True) for data in (put(rows), rows))
    assert found.centers.tobytes() == known.centers.tobytes()
    assert_same_rows(found, known)
    assert_same_rows(cm.predict(known, put(rows)), cm.predict(known, rows))


def test_a_zero_row_is_named_under_cosine(put):
    with pytest.raises(DataError, match="only zeros in row 900"):
        cm.fit_kmeans(put(np.pad(ROWS, ((0, 1), (0, 0)))), metric="cosine", **START)


def test_the_first_bad_value_is_named(put):
    rows = ROWS.copy()
    rows[700, 0], rows[33, 39] = np.inf, np.nan
    with pytest.raises(DataError, match="NaN at row 33, column 39"):
        cm.fit_kmeans(put(rows), **START)


@pytest.mark.skipif(not ON_CARD, reason="needs PyTorch and a card")
def test_bfloat16_that_needs_gradients_and_is_still_being_written():
    torch = import_module("torch")
    cm.init(device="cuda")
    source = torch.from_numpy(ROWS).cuda().bfloat16()
    with torch.cuda.stream(torch.cuda.Stream()):
        given = torch.zeros_like(source)
        torch.cuda._sleep(10**9)
        result = cm.fit_kmeans(given.copy_(source).requires_grad_(), **START)
    assert_right(result, given, source.float().cpu().numpy())
    cm.finalize()


@pytest.mark.skipif(ON_CARD, reason="only the emulator counts")
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_no_row_crosses_the_link(put, twin, dtype):
    given = put(np.tile(ROWS, (2, 4)).astype(dtype))
    for options in ({"init": "first"}, {"init": "kmeans++"}, {"init": "random", "metric": "cosine"}):
        twin.uploaded = twin.downloaded = 0
        cm.fit_kmeans(given, k=2, iters=2, **options)
        assert twin.uploaded + twin.downloaded < 0.05 * given.values.nbytes
    assert None not in given.streams


@pytest.mark.skipif(ON_CARD, reason="only the emulator counts")
def test_labels_and_distances_stay_on_the_card(put, twin):
    given = put(np.tile(ROWS[:, :2], (9, 1)))
    twin.downloaded = 0
    cm.predict(cm.fit_kmeans(given, **START), given)
    assert twin.downloaded < len(given.values)


@pytest.mark.skipif(ON_CARD, reason="only the emulator counts")
def test_refilling_fetches_distances_and_not_rows(put, twin):
    given, far = put(ROWS), np.concatenate([ROWS[:2], ROWS[:1] + 1000])
    twin.downloaded = 0
    result = cm.fit_kmeans(given, k=3, iters=1, init_centroids=far, on_empty="largest_sse")
    assert result.counts.all()
    assert twin.downloaded < ROWS.nbytes / 4


@pytest.mark.skipif(ON_CARD, reason="only the emulator counts")
def test_narrow_rows_on_the_host_are_sent_as_they_are(put, twin):
    rows = ROWS.astype("i1")
    twin.uploaded = 0
    result = cm.fit_kmeans(cm.dataset(rows), **START)
    assert twin.uploaded < 1.3 * rows.nbytes
    oracle.assert_same(result, oracle.fit(rows.astype("f4"), rows[:9].astype("f4"), 3))


def test_with_no_card_in_use_the_rows_come_to_the_host():
    given = StandIn(ROWS)
    assert_right(cm.fit_kmeans(given, **START), given, ROWS)
