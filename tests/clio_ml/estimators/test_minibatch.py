import pickle

import numpy as np
import pytest
from sklearn.datasets import make_blobs
from sklearn.utils.estimator_checks import parametrize_with_checks

import clio_ml as cm
from clio_ml import partial_fit
from clio_ml.estimators import MiniBatchKMeans, kmeans_plusplus

ROWS, _, TRUTH = make_blobs(20_000, 4, centers=6, center_box=(-40, 40), random_state=0, return_centers=True)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks([MiniBatchKMeans(3)])
def test_scikit_learns_checks(estimator, check):
    if check.func.__name__.startswith("check_sample_weight_equivalence"):  # as for scikit-learn's own class
        with pytest.raises(AssertionError, match="not equivalent to fitting with removed or repeated"):
            check(estimator)
    else:
        check(estimator)


def test_the_sample_follows_the_weights():
    weights = (ROWS[:, 0] > np.median(TRUTH[:, 0])) * 2.0
    fitted = MiniBatchKMeans(3, batch_size=100, random_state=0).fit(ROWS, sample_weight=weights)
    assert fitted.inertia_ < 1.01 * cm.fit_kmeans(ROWS, k=3, weights=weights).objective
    assert fitted.labels_.tolist() == fitted.predict(ROWS).tolist()


def test_batches_give_the_centres_of_partial_fit_and_survive_a_pickle():
    fitted = MiniBatchKMeans(6, random_state=0).fit(ROWS[:500])
    expected = cm.fit_kmeans(ROWS[:500], init_centroids=fitted.cluster_centers_, iters=0)
    for rows in np.split(ROWS[500:2000], 3):
        batch = rows.copy()
        fitted.partial_fit(batch)
        batch[:] = 0  # the caller may reuse its buffer before it asks for the labels
        stored = pickle.dumps(fitted)
        assert rows.tobytes() not in stored
        fitted, expected = pickle.loads(stored), partial_fit(expected, rows, labels=True)
        assert fitted.cluster_centers_.tobytes() == expected.centers.tobytes()
        assert (fitted.labels_.tolist(), fitted.inertia_) == (expected.labels.tolist(), expected.objective)


def test_labels_are_those_of_the_last_batch_whatever_came_before():
    fitted = MiniBatchKMeans(6, random_state=0)
    for rows in ROWS[:300], ROWS[300:500], ROWS[500:700]:
        fitted.partial_fit(rows)
    assert fitted.labels_.tolist() == fitted.predict(ROWS[500:700]).tolist()


def test_a_first_batch_of_one_row_and_centres_set_by_hand():
    fitted = MiniBatchKMeans(6, compute_labels=False).partial_fit(ROWS[:1]).partial_fit(ROWS[1:])
    assert not hasattr(fitted, "labels_")
    assert -fitted.score(ROWS) < 1.01 * cm.fit_kmeans(ROWS, k=6).objective
    fitted.cluster_centers_ = TRUTH.copy()
    assert fitted.partial_fit(ROWS[:10]).predict(TRUTH).tolist() == list(range(6))


def test_plusplus_names_rows_that_have_weight():
    rows = np.array([[0.0], [0], [5], [5]])
    centers, positions = kmeans_plusplus(rows, 3, sample_weight=[0, 1, 0, 1], random_state=0)
    assert set(positions) == {1, 3}
    assert centers.tolist() == rows[positions].tolist()
