import numpy as np
import pytest
import sklearn.mixture
from sklearn.utils.estimator_checks import parametrize_with_checks

from clio_client.contract.soft import COVARIANCES
from clio_ml.estimators import GaussianMixture, _mixture
from tests.chimod_server.modules.soft.definitions import blobs, identities

ROWS = blobs(700, 3, 4)


@parametrize_with_checks([GaussianMixture(2)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("covariance", COVARIANCES)
def test_from_one_start_it_is_scikit_learns_fit(covariance):
    start = {"means_init": ROWS[:4], "weights_init": [0.1, 0.2, 0.3, 0.4]}
    options = {"covariance_type": covariance, "precisions_init": identities(covariance, 4, 3) / 3, **start}
    kinds = GaussianMixture, sklearn.mixture.GaussianMixture
    ours, theirs = (kind(4, **options).fit(ROWS) for kind in kinds)
    for name in [name for name in vars(theirs) if name.endswith("_")]:
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), 1e-9, 1e-12, err_msg=name)
    for name in "predict", "predict_proba", "score_samples", "score", "bic", "aic":
        np.testing.assert_allclose(getattr(ours, name)(ROWS), getattr(theirs, name)(ROWS), 1e-8, err_msg=name)


def test_predicting_in_pieces_changes_nothing_and_counts_rows_from_the_first(monkeypatch):
    fitted = GaussianMixture(4, random_state=0).fit(ROWS)
    labels, densities = fitted.predict(ROWS), fitted.score_samples(ROWS)
    monkeypatch.setattr(_mixture, "MEMBERSHIPS_AT_ONCE", 400)
    assert fitted.predict(ROWS).tolist() == labels.tolist()
    assert fitted.score_samples(ROWS).tolist() == densities.tolist()
    with pytest.raises(ValueError, match="NaN at row 700"):
        fitted.predict(np.vstack([ROWS, [[np.nan] * 3]]))


def test_a_warm_start_in_float32_with_a_repeated_column():
    rows = (ROWS[:, [0, 0, 1]] * 100).astype(np.float32)
    fitted = GaussianMixture(2, warm_start=True, random_state=0).fit(rows)
    before = fitted.score(rows)
    assert fitted.fit(rows).score(rows) >= before - 1e-3


def test_on_a_server(server):
    here, there = (GaussianMixture(4, random_state=1, server=at).fit(ROWS) for at in (None, server.address))
    assert there.covariances_.tobytes() == here.covariances_.tobytes()
    assert there.predict_proba(ROWS).tobytes() == here.predict_proba(ROWS).tobytes()


def test_predictions_follow_attributes_that_are_changed_in_place():
    rows = np.random.default_rng(0).normal(size=(200, 2))
    fitted = GaussianMixture(2, random_state=0).fit(rows)
    assert set(fitted.predict(rows)) == {0, 1}
    fitted.weights_[:] = 1, 0
    assert set(fitted.predict(rows)) == {0}
