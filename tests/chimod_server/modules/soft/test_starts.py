import numpy as np
import pytest

import clio_ml as cm
from tests.chimod_server.modules.soft.definitions import blobs

ROWS = blobs(600, 3, 4)


@pytest.mark.parametrize("fit", [cm.fit_gaussian_mixture, cm.fit_fuzzy_cmeans])
def test_given_centres_are_taken_as_k_means_takes_them(fit):
    assert np.array_equal(fit(ROWS, init_centroids=ROWS[:3], iters=0).centers, ROWS[:3])
    assert np.array_equal(fit(ROWS, ROWS[:3], iters=0).centers, ROWS[:3])
    fewer = {"k": 4, "init_centroids": ROWS[:2], "iters": 0}
    assert np.array_equal(fit(ROWS, **fewer).centers, cm.fit_kmeans(ROWS, **fewer).centers)
