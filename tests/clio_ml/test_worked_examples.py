"""The dense and the sparse example of Alibaba PAI's manual for k-means."""

import numpy as np
import pytest
import scipy.sparse

import clio_ml as cm
from clio_client import KMeansParams

ENTRIES = [
    {0: 0.1, 1: 0.2, 2: 0.3, 3: 0.4},
    {0: 1.1, 2: 1.2, 4: 1.3, 5: 1.4},
    {0: 2.1, 3: 2.2, 6: 2.3, 7: 2.4},
    {0: 3.1, 4: 3.2, 8: 3.3, 9: 3.4},
    {0: 5.1, 5: 5.2, 10: 5.3, 6: 5.4},
]
SPARSE = scipy.sparse.csr_array([[row.get(key, 0) for key in range(11)] for row in ENTRIES])


@pytest.fixture(params=["in process", "remote"])
def fit(request):
    def with_(call):
        return lambda rows, **options: call(
            rows, KMeansParams(k=3, iters=100, accuracy=0.01, **options), labels=True
        )

    if request.param == "remote":
        with request.getfixturevalue("server").client() as client:
            yield with_(client.fit)
    else:
        yield with_(cm.fit)


def test_dense_rows_from_given_centres(fit):
    result = fit([[1, 2], [1, 3], [1, 4], [0, 3], [0, 4]], init_centroids=[[1, 2], [1, 3], [1, 4]])
    assert result.labels.tolist() == [0, 1, 2, 1, 2]
    assert result.distances.tolist() == [0, 0.5, 0.5, 0.5, 0.5]
    assert result.counts.tolist() == [1, 2, 2]
    assert result.centers.tolist() == [[1, 2], [0.5, 3], [0.5, 4]]


def test_sparse_rows_from_the_first_three(fit):
    """The manual's own answer differs, since its distances leave out the columns where a row is zero."""
    result = fit(SPARSE, init="first")
    assert result.labels.tolist() == [0, 0, 0, 1, 2]
    assert result.objective == pytest.approx(15.3533, abs=5e-5)


def test_sparse_rows_from_the_printed_centres(fit):
    centers = [
        [2.6, 0, 0, 1.1, 1.6, 0, 1.15, 1.2, 1.65, 1.7, 0],
        [5.1, 0, 0, 0, 0, 5.2, 5.4, 0, 0, 0, 5.3],
        [0.6, 0.1, 0.75, 0.2, 0.65, 0.7, 0, 0, 0, 0, 0],
    ]
    result = fit(SPARSE, init_centroids=centers)
    assert (result.labels.tolist(), result.counts.tolist()) == ([2, 2, 0, 0, 1], [2, 1, 2])
    np.testing.assert_allclose(result.centers, centers)
