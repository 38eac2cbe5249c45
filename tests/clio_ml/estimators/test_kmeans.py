import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist
from scipy.special import kl_div
from sklearn import cluster
from sklearn.datasets import make_blobs
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from clio_client import ClioError
from clio_ml.estimators import KMeans

X, TRUTH = make_blobs(200, 5, centers=4, center_box=(10, 30), random_state=0)


def test_the_defaults_are_scikit_learns():
    assert cluster.KMeans().get_params().items() <= KMeans().get_params().items()


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array, pd.DataFrame])
def test_the_same_start_gives_what_scikit_learn_gives(form):
    weights = np.random.default_rng(0).uniform(size=200)
    ours, theirs = (
        kind(9, init=X[:9]).fit(form(X), sample_weight=weights) for kind in (KMeans, cluster.KMeans)
    )
    assert (ours.n_iter_, ours.labels_.tolist()) == (theirs.n_iter_, theirs.labels_.tolist())
    np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_)
    np.testing.assert_allclose(ours.transform(form(X)), theirs.transform(form(X)))
    assert ours.inertia_ == pytest.approx(theirs.inertia_)
    assert ours.score(form(X), sample_weight=weights) == pytest.approx(-theirs.inertia_)


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
@pytest.mark.parametrize("metric", ["cosine", "cityblock", "kl"])
def test_other_metrics(metric, form):
    model = KMeans(4, metric=metric, refine=True, random_state=0).fit(form(X))
    expected = cdist(X, model.cluster_centers_, {"kl": lambda x, c: kl_div(x, c).sum()}.get(metric, metric))
    np.testing.assert_allclose(model.transform(form(X)), expected)
    assert model.predict(form(X)).tolist() == model.labels_.tolist() == expected.argmin(axis=1).tolist()
    assert model.score(form(X)) == pytest.approx(-model.inertia_)


def test_transform_is_accurate_far_from_the_origin():
    rows = (X + 1e4).astype(np.float32)
    model = KMeans(20, random_state=0).fit(rows)
    np.testing.assert_allclose(model.transform(rows), cdist(rows, model.cluster_centers_), rtol=1e-6)


def test_a_grid_search_over_a_pipeline_finds_the_number_of_groups():
    pipeline = make_pipeline(StandardScaler(), KMeans(random_state=0))
    search = GridSearchCV(pipeline, {"kmeans__n_clusters": [2, 4, 7]}, scoring="adjusted_rand_score", cv=2)
    assert search.fit(X, TRUTH).best_params_ == {"kmeans__n_clusters": 4}


def test_every_kind_of_random_state_repeats():
    def centers(state):
        return KMeans(9, random_state=state).fit(X).cluster_centers_.tobytes()

    assert centers(1) == centers(np.int64(1)) != centers(2)
    assert centers(np.random.RandomState(1)) == centers(np.random.RandomState(1)) != centers(None)


def test_a_callable_start_is_tried_ten_times_and_the_best_is_kept():
    starts = []

    def init(rows, k, random_state):
        starts.append(rows[random_state.choice(len(rows), k, replace=False)])
        return starts[-1]

    best = KMeans(9, init=init, random_state=0).fit(X).inertia_
    inertias = [KMeans(9, init=start).fit(X).inertia_ for start in starts]
    assert (len(inertias), best) == (10, min(inertias))


def test_too_few_distinct_rows_get_one_warning_in_scikit_learns_words():
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(2\)") as caught:
        KMeans(4).fit(np.repeat([[1.0], [5.0]], 50, axis=0))
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_clusters": 0}, "n_clusters must be"),
        ({"n_clusters": 201}, "n_samples=200 should be >= n_clusters=201"),
        ({"max_iter": 1.5}, "max_iter must be"),
        ({"random_state": -1}, "random_state must be"),
        ({"n_init": "many"}, "n_init must be"),
        ({"init": "best"}, "init must be one of k-means"),
        ({"init": X[:3]}, "does not match the number of clusters 8"),
        ({"algorithm": "full"}, "algorithm must be"),
    ],
)
def test_errors_name_the_estimators_parameters(options, message):
    with pytest.raises(ValueError, match=message) as caught:
        KMeans(**options).fit(X)
    assert isinstance(caught.value, ClioError)


def test_negative_weights_are_refused():
    for method in (KMeans(2).fit, KMeans(2).fit(X).score):
        with pytest.raises(ValueError, match="weight of row 0"):
            method(X, sample_weight=np.arange(-1, 199))
