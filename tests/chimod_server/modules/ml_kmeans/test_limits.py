import numpy as np
import pytest
import scipy.sparse

import clio_ml as cm
from clio_client.errors import DataError, LimitError
from tests import oracle

STEPS = np.arange(8.0)[:, None]
ONES = np.ones((8, 1))


@pytest.mark.parametrize(
    "rows",
    [
        np.hstack([STEPS, ONES * 1e200]),  # huge, but the same in every row
        1e160 + STEPS * 1e150,
        ONES * 1e-200,  # no spread at all
        np.hstack([STEPS * 1e-200, STEPS]),  # only a part of the spread underflows
    ],
)
def test_extreme_magnitudes_with_a_sound_spread_are_fitted(rows):
    oracle.assert_same(cm.fit_kmeans(rows, k=1, labels=True), oracle.fit(rows, rows[:1], 1))
    assert (
        cm.fit_kmeans(rows, k=1, init="kmeans++", tol=1e-4).objective
        == oracle.fit(rows, rows[:1], 1).objective
    )


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (STEPS * 1e154, {}, "overflow"),
        (STEPS * 1e150, {"weights": np.full(8, 1e10)}, "overflow"),
        (STEPS, {"init_centroids": [[1e200]]}, "overflow"),
        (ONES * 1e308, {}, "overflow"),
        (STEPS * 1e-170, {}, "underflow"),
        (STEPS * 1e-130, {"weights": np.full(8, 1e-200)}, "underflow.*scale the weights up"),
        (np.hstack([STEPS * 1e-170, ONES]), {}, "underflow"),
        (1e-145 + STEPS * 1e-158, {}, "underflow"),
    ],
)
def test_what_float64_cannot_hold_is_refused(form, rows, options, cause):
    with pytest.raises(LimitError, match=cause):
        cm.fit_kmeans(form(rows), k=1, **options)


def test_predict_judges_rows_together_with_the_model():
    assert cm.predict(cm.Model([[0.0], [1.0]]), STEPS * 1e-200).labels.tolist() == [0] * 8
    with pytest.raises(LimitError, match="overflow"):
        cm.predict(cm.Model([[0.0], [1.0]]), ONES * 1e200)


def test_weights_that_are_all_zero_are_refused():
    with pytest.raises(DataError, match="weights are zero"):
        cm.fit_kmeans(STEPS, k=2, weights=np.zeros(8))
