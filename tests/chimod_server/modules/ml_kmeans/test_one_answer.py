"""Every option gives the same bits however the rows are held, and wherever a fit is resumed."""

import numpy as np
import pytest
import scipy.sparse

from chimod_server.modules.ml_kmeans.kernels.dense import small
from clio_client.contract.params import METRICS, STARTS
from clio_client.contract.results import MAIN_STAGE, Event
from tests.chimod_server.modules.ml_kmeans.cases import rows_of
from tests.chimod_server.modules.scattered import Scattered, bits, checkpoints, run, together

ROWS = rows_of("blobs", 240, 6)
WEIGHTS = np.random.default_rng(1).choice([0, 0.1, 1, 30], len(ROWS))
SPARSE = scipy.sparse.csr_array(np.where(ROWS > 0, ROWS, 0) + np.eye(6, dtype=np.float32)[np.arange(240) % 6])
FORMS = {
    "float32": (ROWS, None, "euclidean"),
    "weighted float64": (rows_of("ties", 240, 20, np.float64), WEIGHTS, "euclidean"),
    "sparse": (SPARSE, None, "euclidean"),
    "sparse weighted cosine": (SPARSE, WEIGHTS, "cosine"),
    **{metric: (np.abs(ROWS), None, metric) for metric in METRICS[1:]},
}
FAR = np.vstack([np.abs(ROWS[:5]), np.full((2, 6), 1e4)])
OPTIONS = {
    **{init: {"init": init, "iters": 2} for init in STARTS},
    "n_init and tol": {"init": "random", "n_init": 3, "tol": 1e-3},
    "until converged": {"init": "random"},
    "no iterations": {"init": "random", "iters": 0},
    "accuracy": {"init": "random", "accuracy": 0.5},
    "on_empty farthest": {"init": "uniform", "on_empty": "farthest", "iters": 3},
    "on_empty largest_sse": {"init": "uniform", "on_empty": "largest_sse", "iters": 3},
    "refine": {"k": 3, "init": "first", "refine": True, "iters": 3},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", OPTIONS)
def test_shards_blocks_and_lost_state_change_nothing(form, name):
    rows, weights, metric = FORMS[form]
    options = {"k": 7, "metric": metric, **OPTIONS[name]}
    expected, _ = run(together(rows, weights), **options)
    found, _ = run(Scattered(rows, weights), **options)
    assert bits(found) == bits(expected)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("name", OPTIONS)
def test_the_assigner_changes_no_result_or_event(name, metric, monkeypatch):
    def outcome():
        result, steps = run(together(ROWS), **{"k": 7, "metric": metric, **OPTIONS[name]})
        return bits(result), [step for step in steps if isinstance(step, Event) and step.stage == MAIN_STAGE]

    as_small = outcome()
    monkeypatch.setattr(small, "MOST_TERMS", 0)
    assert outcome() == as_small


@pytest.mark.parametrize("kind", ["noise", "duplicates", "outlier", "mixed scales", "tight blobs"])
@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, 1), (np.float32, 1e-20), (np.float64, 1e100)])
def test_the_compiled_seeding_loop_agrees_with_the_passes(kind, dtype, scale):
    rows = rows_of(kind, 200, 3, dtype) * dtype(scale)
    expected, _ = run(together(rows), k=20, iters=1, init="kmeans++")
    assert bits(run(Scattered(rows), k=20, iters=1, init="kmeans++")[0]) == bits(expected)


@pytest.mark.usefixtures("each_dense_assigner")
@pytest.mark.parametrize(
    "options",
    [
        {"init": "random", "n_init": 3, "tol": 1e-2},
        {"init": "kmeans++", "n_init": 2, "refine": True, "iters": 2},
        {"init": "first", "accuracy": 1.0, "iters": 50},
        {"init": "first"},
        {"init_centroids": FAR, "on_empty": "farthest", "iters": 30},
        {"init": "first", "metric": "cosine", "tol": 0, "iters": 50},
        {"init": "first", "metric": "cityblock", "tol": 1e-3, "iters": 50},
    ],
)
def test_a_fit_resumes_from_each_checkpoint(options, monkeypatch):
    monkeypatch.setattr("chimod_server.passes.shard.LONGEST_BLOCK", 1e-9)  # a checkpoint in every iteration
    expected, steps = run(together(ROWS), k=7, **options)
    saved = checkpoints(steps)
    assert len(saved) > 1
    for number, checkpoint in enumerate(saved):
        found, rest = run(together(ROWS), checkpoint, k=7, **options)
        assert bits(found) == bits(expected)
        assert len(checkpoints(rest)) <= len(saved) - number
