import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from clio_ml.estimators import BisectingKMeans, KMeans, KMedoids


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks([KMeans(), BisectingKMeans(2), KMedoids(2)])
def test_scikit_learns_checks(estimator, check):
    if check.func.__name__.startswith("check_sample_weight_equivalence") and type(estimator) is not KMedoids:
        # A random start is not the same for weighted rows as for repeated ones; nor is scikit-learn's.
        with pytest.raises(AssertionError, match="not equivalent to fitting with removed or repeated"):
            check(estimator)
    else:
        check(estimator)
