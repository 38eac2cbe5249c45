"""Scores against scikit-learn's, and the same bits however the rows are held."""

import numpy as np
import pytest
import scipy.sparse
from sklearn import metrics

import clio_ml as cm
from chimod_server.module import FitContext
from chimod_server.modules.ml_silhouette import MODULE, silhouette
from chimod_server.passes.steps import finish
from clio_client.contract.silhouette import SilhouetteParams
from clio_client.errors import ClioError
from clio_ml import score_clusters
from tests.chimod_server.modules.scattered import Scattered

RNG = np.random.default_rng(0)
LABELS = np.append(RNG.integers(7, size=602), 7)  # the last row is alone
ROWS = RNG.normal(size=(8, 11))[LABELS] + RNG.normal(size=(len(LABELS), 11))
ROWS[:, 1:] *= RNG.random((len(ROWS), 10)) < 0.5
WEIGHTS = RNG.integers(4, size=len(ROWS))
FORMS = {"dense": np.asarray, "sparse": scipy.sparse.csr_array}


def scores(rows, labels, weights=None, **options):
    return three(score_clusters(rows, labels, weights=weights, **options))


def three(result):
    return result.silhouette, result.calinski_harabasz, result.davies_bouldin


def theirs(rows, labels):
    scorers = metrics.silhouette_score, metrics.calinski_harabasz_score, metrics.davies_bouldin_score
    return pytest.approx([scorer(rows, labels) for scorer in scorers], rel=1e-7)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "cityblock"])
def test_it_equals_scikit_learns(form, metric):
    expected = metrics.silhouette_score(ROWS, LABELS, metric=metric)
    assert scores(FORMS[form](ROWS), LABELS, metric=metric)[0] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("form", FORMS)
def test_a_weight_is_a_repeated_row(form):
    assert scores(FORMS[form](ROWS), LABELS, WEIGHTS) == theirs(
        ROWS.repeat(WEIGHTS, 0), LABELS.repeat(WEIGHTS)
    )


def test_names_float32_and_rows_far_from_the_origin():
    assert scores(ROWS + 1e7, np.array(list("hgfedcba"))[LABELS]) == theirs(ROWS, LABELS)
    assert scores(ROWS.astype(np.float32), LABELS - 1)[0] == pytest.approx(scores(ROWS, LABELS)[0], abs=1e-6)
    assert scores([[0], [0], [0], [0]], [0, 0, 1, 1]) == (0, 1, 0)


def test_a_sample_is_measured_against_all_the_rows():
    each = metrics.silhouette_samples(ROWS, LABELS)
    ones = [scores(ROWS, LABELS, sample=1, seed=seed)[0] for seed in range(5)]
    assert len(set(ones)) > 1
    assert all(np.abs(each - one).min() < 1e-9 for one in ones)
    assert scores(ROWS, LABELS, sample=600)[0] == pytest.approx(each.mean(), abs=2e-3)
    weighted = scores(ROWS, LABELS, WEIGHTS)[0]
    assert scores(ROWS, LABELS, WEIGHTS, sample=500)[0] == pytest.approx(weighted)  # all that have weight
    assert scores(ROWS, LABELS, WEIGHTS, sample=300)[0] == pytest.approx(weighted, abs=0.02)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sample", [None, 100])
def test_shards_batches_and_tiles_change_no_bit(form, sample, monkeypatch):
    rows, weights = FORMS[form](ROWS), WEIGHTS / 3
    expected = scores(rows, LABELS, weights, sample=sample)
    monkeypatch.setattr(silhouette, "LEAST_BATCH_BYTES", 40_000)
    monkeypatch.setattr(silhouette, "TILE_ROWS", 16)
    fit = MODULE().fit(Scattered(rows, weights), SilhouetteParams(LABELS, sample=sample), FitContext(0))
    assert three(finish(fit)) == expected


def test_a_paged_dataset_on_a_server(server):
    with server.client() as client:
        dataset = client.register(ROWS, page_rows=64, cache_pages=1)
        assert three(client.fit(dataset, SilhouetteParams(LABELS))) == scores(ROWS, LABELS)


@pytest.mark.parametrize(
    ("labels", "weights", "cause"),
    [
        (LABELS[1:], None, "602 labels for 603 rows"),
        (LABELS * 0, None, "at least 2 clusters"),
        (LABELS, LABELS == 3, "only one has rows with weight"),
        (LABELS[:, None], None, "one item for each row"),
        (np.where(np.arange(603) == 5, np.nan, LABELS), None, "row 5 is missing"),
        ([None, *map(str, LABELS[1:])], None, "none missing"),
    ],
)
def test_bad_labels_are_named(labels, weights, cause):
    with pytest.raises(ClioError, match=cause):
        scores(ROWS, labels, weights)


@pytest.mark.parametrize("metric", ["euclidean", "cityblock"])
def test_a_sparse_column_far_from_zero_costs_the_others_no_precision(metric):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(70, 5)) * (rng.random((70, 5)) < 0.5)
    labels, rows[:, 2] = rows[:, 1] > 0, 0
    expected = metrics.silhouette_score(rows, labels, metric=metric)
    rows[:, 2] = 1.7e15
    assert cm.silhouette(scipy.sparse.csr_array(rows), labels, metric) == pytest.approx(expected, rel=1e-9)
