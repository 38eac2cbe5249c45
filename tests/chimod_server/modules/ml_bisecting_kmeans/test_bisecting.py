import math
from contextlib import closing

import numpy as np
import pytest
from scipy import sparse

import clio_ml as cm
from chimod_server.module import FitContext
from chimod_server.modules.ml_bisecting_kmeans import MODULE
from chimod_server.passes.steps import finish
from tests import oracle
from tests.chimod_server.modules.ml_kmeans.cases import CASES, rows_of
from tests.chimod_server.modules.scattered import Scattered

# Far enough apart that every split is certain: a tight crowd, and a loose few.
CROWD = np.repeat([0.0, 1.0], 40)
FEW = np.array([1000.0, 1001.0, 1100.0, 1101.0])
LINE = np.append(CROWD, FEW)[:, None]


@pytest.mark.parametrize(
    ("split", "centers", "counts", "sse"),
    [
        ("largest_sse", [0.5, 1000.5, 1100.5], [2, 2], [0.5, 0.5]),
        ("largest", [0, 1, 1050.5], [40, 40], [0, 0]),
    ],
)
def test_which_cluster_is_split(split, centers, counts, sse):
    result = cm.fit_bisecting_kmeans(LINE, 3, split=split, final_iters=0, seed=0)
    assert sorted(result.centers[:, 0]) == centers
    assert result.node_counts[[0, 3, 4]].tolist() == [84, *counts]
    assert sorted(result.node_sse[1:3]) == pytest.approx([20, 10001])
    assert result.node_sse[3:] == pytest.approx(sse)


@pytest.mark.parametrize("split", ["largest_sse", "largest"])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_tree_adds_up_and_is_split_greedily(split, weighted):
    rows, k = rows_of("blobs", 3000, 70, np.float64), 23
    weights = np.random.default_rng(0).choice([0, 1, 2.5], len(rows)) if weighted else np.ones(len(rows))
    result = cm.fit_bisecting_kmeans(
        rows, k, split=split, final_iters=0, seed=1, weights=weights if weighted else None
    )
    mean = np.average(rows, axis=0, weights=weights)
    assert result.node_centers[0] == pytest.approx(mean)
    assert result.node_sse[0] == pytest.approx(((rows - mean) ** 2).sum(axis=1) @ weights)
    assert (len(result.tree), result.tree[0], result.node_counts[0]) == (2 * k - 1, -1, len(rows))
    masses, leaves = {0: weights.sum()}, {0}
    for left in range(1, 2 * k - 1, 2):
        parent, pair = result.tree[left], [left, left + 1]
        gaps = np.linalg.norm(result.node_centers[pair] - result.node_centers[parent], axis=1)
        shares = masses[parent] * gaps[::-1] / gaps.sum()  # the parent's mean is where its children balance
        assert result.node_counts[pair].sum() == result.node_counts[parent]
        assert result.node_sse[pair].sum() + shares @ gaps**2 == pytest.approx(result.node_sse[parent])
        ranks = masses if split == "largest" else result.node_sse
        assert ranks[parent] == pytest.approx(max(ranks[leaf] for leaf in leaves))
        masses |= dict(zip(pair, shares, strict=True))
        leaves ^= {parent, *pair}
    assert result.leaves.tolist() == sorted(leaves)
    assert result.centers.tobytes() == result.node_centers[result.leaves].tobytes()


@pytest.mark.filterwarnings("ignore:only")
@pytest.mark.parametrize("name", CASES)
def test_the_result_describes_its_centres(name):
    rows, k, _, weights = CASES[name]
    result = cm.fit_bisecting_kmeans(rows, k, weights=weights, seed=0, labels=True)
    labels, squares = oracle.nearest(rows, result.centers)
    assert (result.labels.tolist(), result.distances.tolist()) == (labels.tolist(), np.sqrt(squares).tolist())
    assert result.objective == math.fsum(squares if weights is None else squares * weights)
    assert result.counts.tolist() == np.bincount(result.labels, minlength=k).tolist()
    assert np.count_nonzero(result.counts) == min(k, len(np.unique(rows, axis=0)))


def test_the_final_iterations_are_lloyds_from_the_leaves():
    rows = rows_of("noise", 900, 3)
    leaves, final = (
        cm.fit_bisecting_kmeans(rows, 9, final_iters=iters, seed=0, labels=True) for iters in (0, 4)
    )
    expected = oracle.fit(rows, leaves.centers, 4)
    oracle.assert_same(final, expected._replace(counts=np.bincount(expected.labels)))
    assert final.objective < leaves.objective
    assert (leaves.iterations, final.iterations) == (0, 4)


def test_more_trials_split_better():
    rows = rows_of("blobs", 400, 6)
    sums = [
        sum(
            cm.fit_bisecting_kmeans(rows, 2, trials=trials, final_iters=0, seed=seed).objective
            for seed in range(10)
        )
        for trials in (1, 12)
    ]
    assert sums[1] < 0.99 * sums[0]


@pytest.mark.parametrize("seed", range(3))
def test_a_small_far_group_is_not_missed_by_the_sample(seed):
    rows = rows_of("noise", 100_020, 2)
    rows[-20:] += 1000
    assert sorted(cm.fit_bisecting_kmeans(rows, 2, final_iters=0, seed=seed).counts) == [20, 100_000]


@pytest.mark.parametrize(("dtype", "value"), [(np.float32, 99999999), (np.float32, 1e36), (np.float64, 1e12)])
def test_a_placeholder_costs_the_other_rows_nothing(dtype, value):
    corners = np.repeat([[0, 0], [10, 0], [0, 10], [10, 10]], 100, 0)
    rows = np.vstack([[value, value], corners + np.random.default_rng(0).normal(0, 0.5, (400, 2))]).astype(
        dtype
    )
    assert cm.fit_bisecting_kmeans(rows, 5, seed=0).objective == pytest.approx(199.14, abs=0.01)


def test_too_few_distinct_rows():
    with pytest.warns(cm.ClioWarning, match="only 2 of k=4"):
        result = cm.fit_bisecting_kmeans(np.repeat([[1.0], [5.0]], 2000, axis=0), 4, split="largest")
    assert (result.objective, set(result.centers[:, 0]), result.tree.tolist()) == (0, {1, 5}, [-1, 0, 0])


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (np.eye(3), {"k": 5}, "k=5 .* 3"),
        (np.eye(3), {"k": 2, "split": "widest"}, "largest_sse, largest"),
        (np.eye(3), {"k": 2, "trails": 2}, "did you mean 'trials'"),
        (np.eye(3), {"k": 2, "weights": [0, 0, 0]}, "weights are zero"),
        (np.eye(3) * 1e200, {"k": 2}, "overflow"),
    ],
)
def test_refusals(rows, options, message):
    with pytest.raises(cm.ClioError, match=message) as raised:
        cm.fit_bisecting_kmeans(rows, **options)
    assert isinstance(raised.value, ValueError)


@pytest.mark.parametrize("weighted", [False, True])
def test_sparse_rows_make_the_tree_of_their_dense_form(weighted):
    rng = np.random.default_rng(0)
    rows = np.zeros((900, 300))
    rows[:, ::10] = rng.lognormal(size=(900, 30)) * (rng.random((900, 30)) < 0.2)
    weights = rng.choice([0, 0.5, 2], 900) if weighted else None
    dense, found = (
        cm.fit_bisecting_kmeans(each, 7, weights=weights, seed=1, final_iters=2, labels=True)
        for each in (rows, sparse.csr_array(rows))
    )
    assert (found.tree.tolist(), found.labels.tolist()) == (dense.tree.tolist(), dense.labels.tolist())
    assert found.node_centers.tolist() == dense.node_centers.tolist()
    assert found.node_sse == pytest.approx(dense.node_sse)
    params = cm.BisectingParams(7, final_iters=2, seed=1)
    with closing(Scattered(sparse.csr_array(rows), weights)) as shards:
        spread = finish(MODULE().fit(shards, params, FitContext(1)))
    assert (spread.centers.tobytes(), spread.objective) == (found.centers.tobytes(), found.objective)


def test_equal_and_empty_sparse_rows_are_not_split():
    rows = sparse.csr_array(np.array([[0.1, 0, 0.7], [0, 0, 0]]).repeat(20, axis=0))
    with pytest.warns(cm.ClioWarning, match="only 2 of k=3"):
        assert cm.fit_bisecting_kmeans(rows, 3, seed=0).objective == 0


def test_one_far_row_does_not_end_the_final_iterations():
    rows = np.vstack([np.random.default_rng(0).lognormal(size=(3000, 3)), [[999_999] * 3]])
    longest = cm.fit_bisecting_kmeans(rows, 12, seed=0, final_iters=16)
    assert cm.fit_bisecting_kmeans(rows, 12, seed=0).objective < 1.005 * longest.objective
