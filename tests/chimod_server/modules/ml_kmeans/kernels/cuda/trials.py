"""Checks aimed at the card's shortcuts. A right answer alone would hide a filter that decides nothing."""

from contextlib import closing, contextmanager

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.cuda import cuda_assigner, cuda_ranking
from chimod_server.modules.ml_kmeans.metrics.metric import metric_for
from chimod_server.modules.ml_kmeans.predict import Nearest
from chimod_server.passes.resources import Resources
from chimod_server.passes.steps import finish
from clio_client.contract.results import Event
from tests import oracle
from tests.chimod_server.modules.ml_kmeans.cases import Case, fit, rows_of, shard_of
from tests.chimod_server.modules.scattered import run


def assert_fits(gpu, case, **resources):
    result = fit(case, Resources(device=gpu.share(), **resources))
    assert result.device == "cuda"
    oracle.assert_same(result, oracle.fit(case.rows, case.rows[: case.k], case.iters, case.weights))
    assert gpu.memory()["device_used"] == 0


@contextmanager
def assigning(gpu, rows, first):
    """A function that assigns the rows, checks their labels, and returns the totals."""
    shard = shard_of(rows, None, Resources(device=gpu.share()))
    with closing(shard), closing(cuda_assigner(shard, first, True)) as assigner:

        def assign(centroids):
            totals = finish(assigner.assign(centroids))
            labels = oracle.nearest(rows, centroids)[0]
            assert assigner.labels(0, len(rows)).tolist() == labels.tolist()
            assert totals.counts.tolist() == np.bincount(labels, minlength=len(first)).tolist()
            return totals

        yield assign


def few_rows_are_rechecked(open_gpu):
    """Even with a centroid beyond all range, and over several batches for each block."""
    for n, dims, far in ((1100, 20, 1e30), (300, 128, 1e4), (300, 200, 1)):
        rows = rows_of("noise", n, dims)
        centroids = rows_of("noise", 130, dims, seed=1)
        centroids[5] *= far
        with assigning(open_gpu(), rows, centroids) as assign:
            assert assign(centroids).rechecked < 0.08 * n


def near_bisectors(dims, noise):
    """Rows and centroids in a plane, within so many columns."""
    rng = np.random.default_rng(0)
    centroids = rng.normal(size=(130, 2)).astype(np.float32)
    gaps = np.linalg.norm(centroids[:, None] - centroids, axis=2)
    first = rng.integers(130, size=1500)
    second = gaps.argsort(axis=1)[first, 1]
    rows = (centroids[first] + centroids[second]) / 2 + rng.normal(size=(1500, 2)) * noise
    return (np.pad(points.astype(np.float32), ((0, 0), (0, dims - 2))) for points in (rows, centroids))


def the_bound_is_needed_in_full(open_gpu):
    """In a plane, and on a bisector, rounding errors line up as the bound assumes they can."""
    rows, centroids = near_bisectors(24, 1e-3)
    with assigning(open_gpu(), rows, centroids) as assign:
        assert assign(centroids).rechecked > 1000


def narrow_rows_get_two_halves(open_gpu):
    rows, centroids = near_bisectors(2, 1e-3)
    with assigning(open_gpu(), rows, centroids) as assign:
        assert assign(centroids).rechecked < 600


def slices_of_centroids_are_merged(open_gpu):
    """One tile of rows on a card of two blocks."""
    rows, centroids = rows_of("noise", 100, 24), rows_of("noise", 300, 24, seed=1)
    centroids[200:] = centroids[:100]
    with assigning(open_gpu(), rows, centroids) as assign:
        assert 30 < assign(centroids).rechecked < 90


def close_pairs_are_seen_wherever_they_lie(open_gpu):
    """In one thread's group of scores, at one place in two groups, in two threads, and in two tiles."""
    rows = rows_of("noise", 40, 24)
    for apart in (1, 2, 32, 128):
        pairs = np.repeat(rows_of("noise", 128, 24, seed=1).reshape(-1, 1, apart, 24), 2, axis=1)
        centroids = pairs.reshape(256, 24) + np.float32(1e-5) * rows_of("noise", 256, 24, seed=2)
        with assigning(open_gpu(), rows, centroids) as assign:
            assert assign(centroids).rechecked == len(rows)


def nearest_centroids_come_in_order(open_gpu):
    """Only rows beside a crowd of equal centroids are left to the host."""
    for kind, k, dims, top in (("noise", 40, 9, 32), ("ties", 150, 30, 5), ("blobs", 600, 24, 64)):
        rows, centroids = rows_of(kind, 140, dims), rows_of(kind, k, dims, seed=1)
        centroids[450:] = rows[0] = 12
        squares = np.stack([oracle.nearest(rows, centroid[None])[1] for centroid in centroids], axis=1)
        order = squares.argsort(axis=1, kind="stable")[:, :top]
        with closing(shard_of(rows, None, Resources(device=open_gpu().share()))) as shard:
            left = finish(cuda_ranking(shard, centroids, top))[0][:, 0] < 0
            found = finish(shard.run(Nearest(metric_for("euclidean"), centroids, top=top)))
        assert np.flatnonzero(left).tolist() == ([0] if k == 600 else [])
        assert found.labels.tolist() == order.tolist()
        assert found.distances.tobytes() == np.take_along_axis(squares, order, axis=1).tobytes()


def iterations_stop_where_the_host_would(open_gpu):
    rows = rows_of("blobs", 300, 5) + np.float32(2)
    start = np.r_[rows[:6], [[50] * 5]].astype(np.float32)
    for options in ({}, {"tol": 0.05}, {"on_empty": "farthest"}, {"metric": "cosine"}):
        places = shard_of(rows), shard_of(rows, None, Resources(device=open_gpu().share()))
        known, found = (run(place, k=7, iters=40, init_centroids=start, **options) for place in places)
        oracle.assert_same(found[0], known[0])
        moves = [[step.moved for step in steps if isinstance(step, Event)] for _, steps in (found, known)]
        assert moves[0] == moves[1]


def settled_rows_are_skipped(open_gpu):
    """But not those that a centroid comes for, nor those whose own centroid leaves."""
    for dims in (2, 40):
        rows = rows_of("blobs", 400, dims)
        centroids = rows[:12].copy()
        with assigning(open_gpu(), rows, centroids) as assign:
            assign(centroids)
            assert assign(centroids + np.float32(1e-6)).scored < 0.02 * 400 * 12
            for seed in range(4):
                centroids = centroids + 0.15 * rows_of("noise", 12, dims, seed=seed)
                assert assign(centroids).moved > 0


def the_lowest_label_wins_a_tie(open_gpu):
    rows = rows_of("ties", 200, 5)
    for centroids in (rows[:7], rows[:70], np.repeat(rows[:3], 50, axis=0)):
        with assigning(open_gpu(), rows, centroids) as assign:
            assign(centroids)


def a_poor_first_frame_is_replaced(open_gpu):
    rows = rows_of("noise", 300, 32)
    with assigning(open_gpu(), rows, rows[:20]) as assign:
        assert assign(rows[:20] * np.float32(1e-9)).rechecked == 300
        assert assign(rows[:20]).rechecked < 30


def pages_stream_past_the_cache(open_gpu):
    rows = rows_of("blobs", 1500, 400)
    assert_fits(open_gpu(1 << 20), Case(rows, 2, 2, np.arange(1500.0)))


def sums_and_means_are_exact(open_gpu):
    """Means that lie on a tie between two floats are left to the host; others are not."""
    assert_fits(open_gpu(), Case(rows_of("mixed scales", 60, 3), 4))
    assert_fits(open_gpu(), Case(rows_of("mixed scales", 90, 200), 8, 2, np.arange(90.0)))  # in slabs
    assert_fits(open_gpu(), Case(rows_of("mixed scales", 300, 9), 140, 2))  # too many sums for a block
    for rows, divided in (([[1], [2], [7]], True), ([[2], [2], [2.0**-22], [2.0**-51]], False)):
        rows = np.float32(rows)
        assert_fits(open_gpu(), Case(rows, 1, 1))
        with assigning(open_gpu(), rows, rows[:1]) as assign:
            assert (assign(rows[:1]).means is not None) == divided


TRIALS = {
    trial.__name__: trial
    for trial in (
        few_rows_are_rechecked,
        the_bound_is_needed_in_full,
        narrow_rows_get_two_halves,
        slices_of_centroids_are_merged,
        close_pairs_are_seen_wherever_they_lie,
        nearest_centroids_come_in_order,
        iterations_stop_where_the_host_would,
        settled_rows_are_skipped,
        the_lowest_label_wins_a_tie,
        a_poor_first_frame_is_replaced,
        pages_stream_past_the_cache,
        sums_and_means_are_exact,
    )
}
