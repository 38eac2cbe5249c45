"""The starts `auto` and `tree`, and the call with only k."""

import itertools
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
import scipy.sparse
import scipy.spatial

import clio_ml as cm
from chimod_server.modules.ml_kmeans import MODULE, first_centroids, metric_for
from chimod_server.modules.ml_kmeans.seeding import sample
from chimod_server.modules.ml_kmeans.seeding.clusters import Clusters
from chimod_server.modules.ml_kmeans.seeding.drawing import Drawn, by_cost, enlarged
from chimod_server.passes.resources import FixedBudget, Resources
from chimod_server.passes.steps import finish
from clio_client.contract.params import METRICS
from tests import oracle
from tests.chimod_server.modules.ml_kmeans.cases import CASES, rows_of, shard_of
from tests.chimod_server.modules.scattered import Scattered, bits, run, together

SEARCHES = ["auto", "tree"]


def blobs(count, each, dims, seed=0, spread=30):
    """Sorted by blob, and the objective of the blobs' own means."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(count), each)
    rows = (rng.normal(size=(count, dims)) * spread)[labels] + rng.normal(size=(len(labels), dims))
    best = sum(np.square(rows[labels == c] - rows[labels == c].mean(axis=0)).sum() for c in range(count))
    return rows.astype(np.float32), best


def clusters_of(rows, labels, weights=None):
    shard = together(rows, weights)
    points = sample.Points(shard.info, Drawn(np.arange(len(rows)), weights))
    finish(points.read(shard, metric_for("euclidean")))
    clusters = Clusters(points, shard.resources, 0)
    finish(clusters.begin(labels.astype(np.int32)))
    return clusters


def objective_of(rows, labels, weights):
    parts = ((rows[labels == c], weights[labels == c]) for c in np.unique(labels))
    return sum(w @ np.square(x - np.average(x, axis=0, weights=w)).sum(axis=1) for x, w in parts)


@pytest.mark.parametrize("dims", [1, 5, 70])
def test_each_step_reports_what_it_did_to_the_objective(dims):
    rng = np.random.default_rng(dims)
    rows, weights = rng.normal(size=(400, dims)), rng.choice([0.1, 0.5, 1], 400)
    clusters = clusters_of(rows, np.arange(400) % 11, weights)
    steps = (
        lambda: finish(clusters.sweep(8))[0],
        lambda: finish(clusters.split(np.array([7, 2, 3]), finish(clusters.try_splits()))),
        lambda: finish(clusters.sweep(14))[0],
        lambda: -finish(clusters.merge(9)),
    )
    for step in steps:
        before, gain = objective_of(rows, clusters.labels(), weights), step()
        assert gain
        assert before - objective_of(rows, clusters.labels(), weights) == pytest.approx(gain)
    assert len(clusters) == len(set(clusters.labels())) == 9


def test_large_float32_clusters_far_from_the_origin_keep_their_means():
    rows = np.random.default_rng(0).exponential(size=(30_000, 2)).astype(np.float32) + np.float32(8000)
    clusters = clusters_of(rows, np.arange(30_000) % 2)
    for _ in range(3):
        means = [rows[clusters.labels() == c].mean(axis=0, dtype=np.float64) for c in range(2)]
        np.testing.assert_allclose(clusters.centroids, means, atol=0.005, rtol=0)
        finish(clusters.sweep(2))


def test_full_sweeps_end_where_no_single_move_helps():
    rows, ones = rows_of("noise", 90, 12, np.float64), np.ones(90)
    clusters = clusters_of(rows, np.arange(90) % 6)
    while finish(clusters.sweep(6))[0]:
        pass
    labels = clusters.labels()
    moved = (np.where(np.arange(90) == row, to, labels) for row in range(90) for to in range(6))
    assert min(objective_of(rows, each, ones) for each in moved) == objective_of(rows, labels, ones)


@pytest.mark.parametrize("width", [8, 21, 70])
def test_neighbours_are_the_nearest_centroids_in_order(width):
    rows = rows_of("noise", 70, 9, np.float64)
    clusters = clusters_of(rows, np.arange(70))
    finish(clusters.sweep(width))
    expected = np.square(rows[:, None] - rows).sum(axis=2).argsort(axis=1)
    assert clusters.saved().neighbours[:, :width].tolist() == expected[:, :width].tolist()


def test_neighbours_that_are_sought_near_the_former_ones_are_nearly_all_the_nearest():
    rows = rows_of("noise", 8000, 3, np.float64)
    clusters = clusters_of(rows, np.zeros(8000))
    while len(clusters) < 2000:
        finish(clusters.split(np.flatnonzero((trials := finish(clusters.try_splits())).gains), trials))
        centroids = clusters.centroids.copy()
        finish(clusters.sweep(8))
    expected = scipy.spatial.KDTree(centroids).query(centroids, 8)[1]
    assert (clusters.saved().neighbours[:, :8] == expected).mean() > 0.97


@pytest.mark.parametrize("seed", range(5))
def test_a_few_distinct_rows_get_the_best_of_all_partitions(seed):
    rng = np.random.default_rng(seed)
    points, counts = rng.normal(size=(10, 6)), rng.integers(1, 200, 10)
    members = np.array(list(itertools.product(range(3), repeat=10)))[:, None] == np.arange(3)[:, None]
    weights = members * counts
    explained = np.square(weights @ points).sum(axis=2) / weights.sum(axis=2).clip(1)
    best = counts @ np.square(points).sum(axis=1) - explained.sum(axis=1).max()
    assert cm.fit_kmeans(points.repeat(counts, axis=0), k=3).objective == pytest.approx(best)


def test_a_draw_by_cost_has_the_far_rows_and_stands_for_all():
    rows = rows_of("noise", 40_000, 2)
    rows[[5, 39_000]] = 1e4
    drawn = finish(by_cost(together(rows), metric_for("euclidean"), rows[:3], 2000, 0))
    assert drawn.weights[np.isin(drawn.positions, [5, 39_000])].tolist() == [1, 1]
    assert drawn.weights.sum() == pytest.approx(40_000, rel=0.1)
    assert drawn.labels.tolist() == oracle.nearest(rows[drawn.positions], rows[:3])[0].tolist()


def test_an_enlarged_draw_has_the_rows_that_other_centroids_serve_badly_and_stands_for_all():
    rows, metric = rows_of("noise", 40_000, 2), metric_for("euclidean")
    rows[:20_000] += 1e4
    rows[[30_000, 39_000]] = 100
    shard, better = together(rows), rows[[20_000, 0]]
    drawn = finish(by_cost(shard, metric, better[:1], 2000, 0))
    larger = finish(enlarged(shard, metric, better, drawn, 250, 0))
    assert not np.isin([30_000, 39_000], drawn.positions).any()
    assert larger.weights[np.isin(larger.positions, [30_000, 39_000])].tolist() == [1, 1]
    assert larger.weights.sum() == pytest.approx(40_000, rel=0.1)
    assert set(drawn.positions) < set(larger.positions)
    assert finish(enlarged(shard, metric, better, larger, 250, 0)) is None


@pytest.mark.parametrize("weighted", [False, True])
def test_tiny_groups_among_many_large_ones_are_found_with_the_same_bits_on_shards(weighted):
    rng = np.random.default_rng(0)
    sizes = [300] * 100 + [2] * 30
    labels = np.repeat(np.arange(130), sizes)
    rows = (rng.normal(size=(130, 6))[labels] * 1000 + rng.normal(size=(len(labels), 6))).astype(np.float32)
    weights = rng.uniform(0.1, 1, len(rows)) if weighted else None
    result, _ = run(together(rows, weights), k=130)
    assert sorted(result.counts) == sorted(sizes)
    assert bits(result) == bits(run(Scattered(rows, weights), k=130)[0])


@pytest.mark.parametrize(("k", "each", "dims"), [(10, 100, 2), (10, 3000, 8), (60, 100, 3), (300, 20, 40)])
def test_only_k_finds_every_far_apart_group(k, each, dims):
    for seed in range(4):
        rows, best = blobs(k, each, dims, seed, spread=100)
        result = cm.fit_kmeans(rows, k=k)
        assert result.objective <= best * 1.0001
        assert (result.stop_reason, result.seed) == ("converged", 0)


def test_a_few_rows_between_large_groups_get_their_centroid():
    rows = np.random.default_rng(0).normal(size=(200_000, 2)).astype(np.float32)
    rows[:100_000] += 1000
    rows[[7, 150_000]] = 500
    assert sorted(cm.fit_kmeans(rows, k=3).counts) == [2, 99_999, 99_999]


@pytest.mark.parametrize("init", SEARCHES)
def test_a_far_row_that_the_coarse_tree_found_is_not_lost(init):
    rows = rows_of("noise", 3000, 3).copy()
    rows[1234] = 1000
    fits = (cm.fit_kmeans(rows, k=4, init=init, iters=0, seed=seed) for seed in range(60))
    assert {fit.counts.min() for fit in fits} == {1}  # the coarse sample has it for one seed in twelve


def test_far_rows_that_are_a_small_part_of_the_cost_get_their_centroid():
    rows = rows_of("noise", 2000, 50).copy()
    rows[[7, 900]] += 7  # 5% of the cost, where halving the rest saves under 2%
    assert [cm.fit_kmeans(rows, k=2, seed=seed).counts.min() for seed in range(10)] == [2] * 10


def test_cityblock_spends_no_centroid_on_a_far_row_that_costs_less_than_a_group():
    rows, _ = blobs(8, 2000, 80, spread=1)
    rows[::4000] += np.random.default_rng(0).normal(size=(4, 80)).astype(np.float32) * 100
    assert cm.fit_kmeans(rows, k=8, metric="cityblock").counts.min() > 1900


def test_a_tree_gives_each_far_apart_group_its_centroid():
    rows, best = blobs(300, 30, 8)
    assert cm.fit_kmeans(rows, k=300, init="tree", iters=0).objective < 1.05 * best


def test_a_tree_leaves_no_cluster_empty_unless_told_to_keep_it():
    rows, _ = blobs(400, 30, 40, spread=3)
    kept, mended = (
        run(together(rows), k=400, init="tree", iters=0, on_empty=policy)[0] for policy in ("keep", None)
    )
    assert not kept.counts.all()
    assert mended.counts.all()
    assert not mended.warnings
    assert kept.objective > mended.objective


@pytest.mark.parametrize("init", SEARCHES)
@pytest.mark.parametrize("others", [0, 1e-9])
def test_a_few_heavy_rows_among_many_are_the_centroids(init, others):
    rows, weights, heavy = rows_of("noise", 30_000, 3), np.full(30_000, float(others)), [5, 9000, 29_999]
    weights[heavy] = 1
    result = cm.fit_kmeans(rows, k=3, init=init, iters=0, weights=weights)
    np.testing.assert_allclose(sorted(result.centers.tolist()), sorted(rows[heavy].tolist()), atol=1e-3)


def test_an_image_of_four_colours_with_a_border():
    colours = np.array([[255, 255, 255], [200, 30, 30], [30, 200, 30], [30, 30, 200]], np.uint8)
    result = cm.fit_kmeans(np.repeat(colours, [6000, 900, 700, 3], axis=0), k=4)
    assert (sorted(result.centers.tolist()), result.objective) == (sorted(colours.tolist()), 0)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_every_metric_finds_clear_groups_in_wide_rows(metric, form):
    rng = np.random.default_rng(0)
    rows = np.repeat(np.exp(rng.normal(size=(9, 600))), 20, axis=0) * rng.uniform(1, 1.1, (180, 600))
    result, _ = run(together(form(rows.astype(np.float32))), k=9, metric=metric, init="auto", iters=0)
    assert result.counts.tolist() == [20] * 9


@pytest.mark.parametrize("metric", METRICS[:4])
def test_sparse_rows_get_the_answer_of_their_dense_form(metric):
    rng = np.random.default_rng(0)
    rows = (rng.uniform(size=(3000, 40)) * (rng.uniform(size=(3000, 40)) < 0.4)).astype(np.float32)
    dense, sparse = (
        cm.fit_kmeans(form(rows), k=5, metric=metric) for form in (np.array, scipy.sparse.csr_array)
    )
    assert dense.centers.tobytes() == sparse.centers.tobytes()


def test_a_tree_gives_centroids_to_the_error_and_not_only_to_the_rows():
    rng = np.random.default_rng(0)
    rows = np.vstack([rng.normal(size=(9000, 4)) * 0.01, rng.normal(size=(1000, 4)) + 50]).astype(np.float32)
    tree, drawn = (
        cm.fit_kmeans(rows, k=200, init=init, iters=n, seed=0) for init, n in (("tree", 0), ("random", 25))
    )
    assert (tree.iterations, tree.counts.sum()) == (0, 10_000)
    assert tree.objective < drawn.objective / 2


@pytest.mark.parametrize("init", SEARCHES)
@pytest.mark.parametrize("form", ["dense", "weighted", "cosine", "sparse"])
def test_a_sample_in_a_file_or_on_shards_gives_the_same_bits(init, form, monkeypatch):
    monkeypatch.setattr(sample, "MOST_IN_WINDOW", 300)
    rows = rows_of("blobs", 6000, 64 if form == "dense" else 7)
    rows = scipy.sparse.csr_array(rows * (rows > 0)) if form == "sparse" else rows
    weights = np.random.default_rng(0).choice([0, 0.1, 1, 30], 6000) if form == "weighted" else None
    options = {"k": 20, "init": init, "iters": 0, "metric": "cosine" if form == "cosine" else "euclidean"}
    assert bits(run(Scattered(rows, weights), **options)[0]) == bits(
        run(together(rows, weights), **options)[0]
    )


@pytest.mark.parametrize("init", SEARCHES)
def test_threads_change_nothing(init):
    rows = rows_of("noise", 6000, 40)
    one, all_ = (cm.fit_kmeans(rows, k=100, init=init, threads=threads, labels=True) for threads in (1, 64))
    assert bits(one) == bits(all_)


@pytest.mark.parametrize("case", CASES)
def test_hard_rows_converge_to_exact_means_with_no_cluster_wasted(case):
    rows, k, _, weights = CASES[case]
    result, _ = run(together(rows, weights), k=k)
    assert result.objective == oracle.fit(rows, result.centers, 0, weights).objective
    assert result.centers.tobytes() == oracle.fit(rows, result.centers, 1, weights).centers.tobytes()
    assert np.count_nonzero(result.counts) == min(k, len(np.unique(rows, axis=0)))


@pytest.mark.parametrize(
    ("init", "shape", "k"),
    [
        ("auto", (60_000, 64), 300),
        ("auto", (1_000_000, 1), 2),
        ("tree", (60_000, 64), 900),
        ("hierarchical", (20_000, 2), 1500),
    ],
)
def test_a_start_stays_within_the_memory_that_it_was_admitted_with(init, shape, k):
    rows, metric = rows_of("noise", *shape), metric_for("euclidean")
    finish(first_centroids(together(rows[:3000]), metric, init, 70, 0))  # loads the kernels
    with closing(shard_of(rows, None, Resources(FixedBudget(0)))) as shard:
        tracemalloc.start()
        finish(first_centroids(shard, metric, init, k, 0))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < MODULE().admit(shard.info, cm.KMeansParams(k, init=init)) < 20 << 20
