import numpy as np
import pytest
import scipy.sparse

from clio_client.contract.params import METRICS
from clio_client.contract.results import MAIN_STAGE, Event
from tests.chimod_server.modules.ml_kmeans.cases import KINDS, rows_of
from tests.chimod_server.modules.scattered import run, together

GRID = np.indices((5, 4)).reshape(2, -1).T * 8.0 + 50
ROWS = np.repeat(GRID, 30, axis=0) + np.random.default_rng(0).normal(size=(600, 2)) * 0.6


@pytest.mark.parametrize("metric", [metric for metric in METRICS if metric != "cosine"])
def test_every_group_is_found_from_a_start_within_one(metric):
    assert run(together(ROWS), k=20, init="first", metric=metric)[0].counts.tolist() != [30] * 20
    assert run(together(ROWS), k=20, init="first", metric=metric, refine=True)[0].counts.tolist() == [30] * 20


def test_topics_are_found_in_sparse_rows():
    words = np.kron(np.eye(8), np.ones((25, 30))) * np.random.default_rng(0).poisson(1, (200, 240))
    result, _ = run(together(scipy.sparse.csr_array(words)), k=8, init="first", metric="cosine", refine=True)
    assert result.counts.tolist() == [25] * 8


def test_weights_decide_which_groups_share_a_centroid():
    rows, weights = np.array([[0], [2], [100], [110.0]]), np.array([100, 100, 1, 1.0])
    result, _ = run(together(rows, weights), k=3, init_rows=[0, 2, 3], refine=True)
    assert sorted(result.centroids) == [0, 2, 105]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("k", [1, 2, 9])
def test_refining_is_never_worse_and_logs_only_the_last_run(kind, k):
    rows = rows_of(kind, 100, 3)
    result, steps = run(together(rows), k=k, iters=10, init="first", refine=True)
    assert result.objective <= run(together(rows), k=k, iters=10)[0].objective
    assert sum(isinstance(step, Event) and step.stage == MAIN_STAGE for step in steps) == result.iterations
