"""The filters decide nearly every row, and the bounds skip most. A re-check would hide their faults."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from chimod_server.devices.cpu.vector import HAS_AVX2, HAS_BYTE_PRODUCTS
from chimod_server.modules.ml_kmeans.kernels.dense import assigner, plan
from chimod_server.modules.ml_kmeans.kernels.dense.plan import plan_for
from chimod_server.modules.ml_kmeans.kernels.dense.projection import principal_axes
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import Direct, Int8, Int16
from chimod_server.modules.ml_kmeans.kernels.means import means
from chimod_server.numerics.norms import Euclidean
from chimod_server.passes.steps import finish
from tests import oracle
from tests.chimod_server.modules.ml_kmeans.cases import rows_of, shard_of

QUANTIZERS = [
    pytest.param(Direct(), id="direct"),
    pytest.param(Int16(), id="int16"),
    pytest.param(Int8(), id="int8", marks=pytest.mark.skipif(not HAS_AVX2, reason="needs AVX2")),
]


def passes(rows, centroids, count=1):
    """Yields the assigner, the totals and the centroids of each pass."""
    shard = shard_of(rows)
    cpu = assigner.DenseAssigner(shard, centroids, Euclidean(), summing=True, repeated=True)
    for _ in range(count):
        totals = finish(cpu.assign(centroids))
        yield cpu, totals, centroids
        centroids = means(totals, centroids, shard.info)


@pytest.fixture(params=QUANTIZERS)
def quantizer(request, monkeypatch):
    monkeypatch.setattr(
        assigner, "plan_for", lambda *a: replace(plan_for(*a), quantizers=(request.param, Direct()))
    )
    monkeypatch.setattr("chimod_server.modules.ml_kmeans.kernels.dense.filters.PATIENCE", np.inf)
    return request.param


@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize("far_centroid", [False, True])
def test_few_rows_are_rechecked(quantizer, offset, far_centroid):
    rows = rows_of("noise", 4000, 64) + np.float32(offset)
    rows[0] *= 1e6 if far_centroid else 1
    eight_bits, seven_bits = (0.9, 0.97) if far_centroid else (0.7, 0.9)
    most = {Direct: 0.005, Int16: 0.03, Int8: eight_bits if HAS_BYTE_PRODUCTS else seven_bits}
    for _, totals, _ in passes(rows, rows[:100], 3):
        assert totals.rechecked <= most[type(quantizer)] * len(rows)


def test_rows_beside_a_bisector(quantizer):
    """In a plane the bounds are nearly tight, so one that is too small mislabels rows here."""
    rng = np.random.default_rng(0)
    along, across = rng.normal(size=(2, 60_000, 1))
    rows = (along * [5, -3] + across * [3, 5] * 10 ** rng.uniform(-8, -1, along.shape)).astype(np.float32)
    ((cpu, totals, centroids),) = passes(rows, np.float32([[3, 5], [-3, -5]]))
    assert cpu.labels(0, len(rows)).tolist() == oracle.nearest(rows, centroids)[0].tolist()
    assert 0 < totals.rechecked < len(rows)


def assert_bounds_hold(rows, k):
    """Returns the last assigner and totals."""
    for cpu, totals, centroids in passes(rows, rows[:k], 5):
        table = cdist(rows, centroids)
        own = np.arange(len(rows)), cpu.labels(0, len(rows))
        assert (cpu._bounds.whole.upper[: len(rows)] >= table[own]).all()
        table[own] = np.inf
        layout = cpu._centroids
        by_slot = np.where(layout.hidden, np.inf, table[:, layout.ids])
        by_group = np.minimum.reduceat(by_slot, range(0, len(centroids), layout.width), axis=1)
        assert (by_group >= cpu._bounds.whole.lower.T[: len(rows)]).all()
        last = cpu, totals
    return last


@pytest.mark.parametrize("kind", ["noise", "blobs", "tight blobs", "bisectors", "outlier", "mixed scales"])
@pytest.mark.parametrize("dims", [2, 5, 70])
def test_bounds_hold(quantizer, kind, dims):
    assert_bounds_hold(rows_of(kind, 900, dims), 300)


@pytest.mark.parametrize("offset", [0, 1e3])
def test_rows_near_a_subspace_are_scored_along_its_axes(offset, monkeypatch):
    monkeypatch.setattr(plan, "AXIS_PRODUCTS", 1)
    monkeypatch.setattr(plan, "AXIS_COLUMN_PRODUCTS", 0)
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3000, 6)) @ rng.normal(size=(6, 150)) + 0.02 * rng.normal(size=(3000, 150))
    rows[-20:] = rng.normal(size=(20, 150))  # far from the subspace, and unlike every first centroid
    cpu, totals = assert_bounds_hold((rows + offset).astype(np.float32), 100)
    assert cpu._plan.axes.shape == (150, 6)
    assert totals.rechecked < 0.2 * len(rows)


@pytest.mark.parametrize("kind", ["noise", "outlier", "mixed scales", "equal"])
def test_no_axes_are_found_where_they_would_blur_neighbours(kind):
    points = np.ones((100, 64)) if kind == "equal" else rows_of(kind, 100, 64)
    assert not principal_axes(points, 48).size


def test_the_first_pass_over_narrow_rows_skips_most_scores():
    rows = rows_of("noise", 20_000, 2)
    ((_, totals, _),) = passes(rows, rows[:2000])
    assert totals.scored < 0.15 * len(rows) * 2000


def test_only_the_centroid_that_has_moved_is_scored():
    rows = rows_of("noise", 4000, 64)
    ((cpu, _, centroids),) = passes(rows, rows[:200])
    centroids = centroids.copy()
    centroids[7] *= 3
    assert finish(cpu.assign(centroids)).scored < 2 * len(rows)
    assert cpu.labels(0, len(rows)).tolist() == oracle.nearest(rows, centroids)[0].tolist()


def test_bounds_skip_most_scores_once_centroids_slow_down():
    rng = np.random.default_rng(0)
    rows = (
        rng.normal(size=(20_000, 40)) + 3 * rng.normal(size=(200, 40))[rng.integers(200, size=20_000)]
    ).astype("f4")
    scored = [totals.scored for _, totals, _ in passes(rows, rows[:400], 10)]
    assert scored[-1] < 0.05 * len(rows) * 400


def test_copies_of_a_centroid_leave_no_row_ambiguous():
    rows = rows_of("noise", 1000, 8)
    ((_, totals, _),) = passes(rows, np.repeat(rows[:1], 50, axis=0))
    assert (totals.rechecked, totals.counts[0]) == (0, 1000)


def test_a_filter_too_coarse_for_the_data_is_dropped():
    rows = rows_of("tight blobs", 20_000, 64)
    *_, (_, totals, _) = passes(rows, rows[:100], 2)
    assert totals.rechecked < 0.01 * len(rows)


def test_nothing_is_scored_when_no_centroid_has_moved():
    rows = rows_of("ties", 2000, 6)
    ((cpu, first, centroids),) = passes(rows, rows[:100])
    assert first.rechecked > 100  # rows whose bounds alone would never let them be skipped
    assert finish(cpu.assign(centroids)).scored == 0
