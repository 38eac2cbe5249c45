"""The metrics as users reach them: pages, predictions, and errors that name the row."""

import numpy as np
import pytest
import scipy.sparse

import clio_ml as cm
from tests import oracle
from tests.chimod_server.modules.ml_kmeans.cases import rows_of
from tests.chimod_server.modules.ml_kmeans.metrics import formulas
from tests.chimod_server.modules.ml_kmeans.metrics.trials import METRICS, fit, in_domain, weights_of

FAULTS = [
    ("cosine", 0, "only zeros in row {}"),
    ("kl", -1, "-1 at row {}, column 0"),
    ("itakura_saito", -1, "-1 at row {}, column 0"),
    ("itakura_saito", 0, "0 at row {}, column 0"),
]
both_forms = pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])


@pytest.fixture(scope="module", autouse=True)
def runtime():
    cm.init(memory="16MiB", device="cpu")
    yield
    cm.finalize()


@both_forms
@pytest.mark.parametrize("metric", METRICS)
def test_paged_fits_and_predictions(metric, form):
    rows = in_domain(metric, rows_of("blobs", 700, 12) * (rows_of("noise", 700, 12, seed=1) > -0.5))
    weights = weights_of("real", 700)
    dataset = cm.dataset(form(rows), cache_pages=2, page_rows=90, weights=weights)
    result = cm.fit_kmeans(dataset, k=5, iters=3, init="first", metric=metric, labels=True)
    oracle.assert_same(result, formulas.fit(metric, rows, rows[:5], 3, weights, form is not np.asarray))
    for predicted in cm.predict(result, form(rows)), cm.predict(result, dataset):
        assert predicted.labels.tolist() == result.labels.tolist()
        assert predicted.distances.tolist() == result.distances.tolist()


@pytest.mark.parametrize("metric", ["cosine", "cityblock"])
def test_more_rows_than_memory(metric):
    rows = rows_of("blobs", 300_000, 16)
    paged = cm.fit_kmeans(cm.dataset(rows), rows[:4], k=4, iters=3, metric=metric)
    whole = fit(metric, rows, 4, 3)
    assert paged.stats.evicts
    assert (paged.centers.tobytes(), paged.objective) == (whole.centers.tobytes(), whole.objective)


@both_forms
@pytest.mark.parametrize(("metric", "value", "message"), FAULTS)
def test_the_first_row_outside_the_domain_is_named(metric, value, message, form):
    good = in_domain(metric, rows_of("noise", 900, 3))
    model, bad = cm.fit_kmeans(good, k=3, metric=metric), good.copy()
    bad[[612, 800]] = value
    paged = cm.dataset(form(bad), page_rows=100)
    for call in (
        lambda: cm.fit_kmeans(form(bad), k=3, metric=metric),
        lambda: cm.fit_kmeans(paged, good[:3], k=3, metric=metric),
        lambda: fit(metric, form(bad), 3, 1, scattered=True),
        lambda: cm.predict(model, form(bad)),
        lambda: cm.predict(model, paged),
        lambda: cm.predict(model, iter([form(bad[:500]), form(bad[500:])])),
    ):
        with pytest.raises(ValueError, match=f"the data has {message.format(612)}; {metric} needs"):
            call()
    with pytest.raises(ValueError, match=f"init_centroids has {message.format(2)}"):
        cm.fit_kmeans(form(good), bad[610:613], k=3, metric=metric)
    with pytest.raises(ValueError, match=f"the model has {message.format(2)}"):
        cm.predict(cm.Model(bad[610:613], metric), form(good))


@pytest.mark.parametrize(
    ("metric", "rows"),
    [
        ("euclidean", scipy.sparse.csr_array([[1e145], [0]])),
        ("kl", np.array([[1e145], [0]])),
        ("kl", np.array([[1e-150], [0]])),
        ("itakura_saito", np.array([[1e-150], [1]])),
    ],
)
def test_magnitudes_that_a_formula_cannot_hold_are_refused(metric, rows):
    with pytest.raises(cm.ClioError, match=r"1e[-+]1[45]"):
        cm.fit_kmeans(rows, k=1, metric=metric)


def test_padding_never_wins():
    model = cm.Model(np.eye(2), "cosine")
    for row in np.array([[-1.0, -2]]), scipy.sparse.csr_array([[-1.0, -2]]):
        assert cm.predict(model, row).labels.tolist() == [0]


@both_forms
@pytest.mark.parametrize("metric", METRICS)
def test_a_server_gives_the_same_bits(server, metric, form):
    rows = in_domain(metric, rows_of("blobs", 300, 6) * (rows_of("noise", 300, 6, seed=1) > -1))
    with server.client() as client:
        result = client.fit(form(rows), cm.KMeansParams(4, 3, init="first", metric=metric), labels=True)
    oracle.assert_same(result, formulas.fit(metric, rows, rows[:4], 3, sparse=form is not np.asarray))
