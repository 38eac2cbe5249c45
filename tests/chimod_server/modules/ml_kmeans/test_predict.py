"""Predictions give the formulas' bits, from a prepared model and from a pass, with and without `top`."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp

from chimod_server.engine import plain
from chimod_server.modules.ml_kmeans import MODULE
from chimod_server.modules.ml_kmeans.kernels.ranking import dense_plan, dense_ranker
from chimod_server.modules.ml_kmeans.kernels.ranking.filtered import DIRECT
from chimod_server.numerics.norms import Euclidean
from chimod_server.passes.steps import finish
from clio_client import Model
from clio_client.contract.blocks import Csr
from clio_client.contract.inputs import in_place
from clio_client.errors import DataError, LimitError, ParamsError
from tests.chimod_server.modules.ml_kmeans.cases import CASES, KINDS, rows_of, shard_of
from tests.chimod_server.modules.ml_kmeans.metrics import formulas


def predict(model, rows, top=None):
    return plain.predict(model, rows, None, top)


def table_of(metric, rows, centers, sparse=False):
    return np.transpose([formulas.distances(metric, rows, center, sparse) for center in centers])


def assert_ranked(model, rows, tops, sparse=False):
    centers, points = model.centers, rows
    if model.metric == "cosine":
        centers, points = formulas.unit(centers), formulas.unit(rows)
    order = table_of(model.metric, points, centers).argsort(axis=1, kind="stable")
    table = np.take_along_axis(table_of(model.metric, points, centers, sparse), order, axis=1)
    table = {"euclidean": np.sqrt(table), "cosine": table / 2}.get(model.metric, table)
    data = sp.csr_array(rows) if sparse else rows
    for top in tops:
        places = 0 if top is None else slice(top)
        passed = finish(MODULE().predictions(shard_of(in_place(data)[0]), model, top))
        for found in predict(model, data, top), passed:
            assert found.labels.tolist() == order[:, places].tolist()
            assert found.distances.tolist() == table[:, places].tolist()


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    rows, k = CASES[name][:2]
    model = Model(rows[::-1][:k])
    assert_ranked(model, rows, {None, 1, min(k, 5), k})


@pytest.mark.parametrize("kind", KINDS)
def test_many_centroids_go_through_each_filter(kind):
    rows = rows_of(kind, 660, 70)
    assert_ranked(Model(rows[:611]), rows[600:], (None, 4, 32, 200))


def assert_every_method_ranks(centers, rows, tops):
    table = table_of("euclidean", rows, centers)
    order = table.argsort(axis=1, kind="stable")
    for top in tops:
        for way in dense_plan.possible_ways(*centers.shape, centers.itemsize, True, top):
            ranker = dense_ranker.DenseRanker(Euclidean(), centers)
            if way.method.layout(ranker._ranked) is None:
                continue
            ranker._ways = lambda _, way=way: (way,)
            for count in len(rows), 1:
                labels, distances = np.empty(count * top, np.int32), np.empty(count * top)
                ranker.rank(rows[:count], top, labels, distances, threads=2)
                assert labels.tolist() == order[:count, :top].ravel().tolist()
                assert distances.tolist() == np.sort(table)[:count, :top].ravel().tolist()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("k", "dims"), [(19, 37), (600, 3)])
def test_every_method_gives_the_same_bits(kind, k, dims):
    points = rows_of(kind, k + 43, dims)
    assert_every_method_ranks(points[:k], points[k - 2 :], (1, 17))


@pytest.mark.parametrize("scale", [1e-42, 1e-22, 1e-9, 1e9, 1e19, 1e37])
def test_every_method_at_the_ends_of_the_range(scale):
    points = rows_of("noise", 140, 5)
    points[::7] *= np.float32(scale)
    assert_every_method_ranks(points[:100], points[100:], (1, 3))
    assert_every_method_ranks(points[:100:7].repeat(2, axis=0)[:15].copy(), points[100:], (1,))


@pytest.mark.parametrize("distinct", [1, 8, 400])
def test_copies_of_a_centroid_share_a_slot_and_keep_their_places(distinct):
    points = rows_of("ties", 430, 70)  # so copies of different centroids tie too
    centers = points[np.random.default_rng(0).integers(distinct, size=700)]
    assert_ranked(Model(centers), points[390:], (None, 2, 33, 700))
    one_hot = np.eye(70, dtype=np.float32)[np.arange(700) % min(distinct, 70)]  # all have one checksum
    assert len(dense_ranker.DenseRanker(Euclidean(), one_hot)._ranked.firsts) == min(distinct, 70)


@pytest.mark.parametrize("top", [None, 3])
@pytest.mark.parametrize("k", [5, 300])
def test_calls_of_a_few_rows_after_the_first(k, top):
    rows = rows_of("noise", 312, 40)
    model, rows = Model(rows[:k]), rows[300:]
    expected = predict(model, rows, top)
    for some in slice(1), slice(3, 5), slice(None, None, 6):
        found = predict(model, rows[some], top)
        assert found.labels.tolist() == expected.labels[some].tolist()
        assert found.distances.tolist() == expected.distances[some].tolist()
    with pytest.raises(DataError, match="NaN at row 0"):
        predict(model, rows[:1] * np.nan, top)
    with pytest.raises(DataError, match="40 columns"):
        predict(model, rows[:1, :39], top)


def test_rows_far_outside_the_range_of_the_centroids():
    rows = rows_of("noise", 340, 40)
    scales = np.float32(10.0) ** np.linspace(-44, 37, 40, dtype=np.float32)[:, None]
    assert_ranked(Model(rows[:300]), rows[300:] * scales, (None, 3))


@pytest.mark.parametrize(
    ("metric", "sparse"),
    [("cosine", False), ("cityblock", False), ("kl", False), ("itakura_saito", False), ("euclidean", True)],
)
def test_metrics_and_sparse_rows(metric, sparse):
    rng = np.random.default_rng(0)
    # Few distinct values make ties, and tenths make the sparse and the dense formula round differently.
    rows = (rng.poisson(0.5, (260, 12)) * 0.1).astype(np.float32)
    rows[:, 0] += 0.1
    rows += 0.3 * (metric == "itakura_saito")
    assert_ranked(Model(rows[:200], metric), rows[190:], (1, 7, 200), sparse)
    first = predict(Model(rows[:200], metric), sp.csr_array(rows) if sparse else rows)
    assert not first.distances[:200].any()


def test_rows_of_any_type_and_layout_get_the_bits_of_their_widened_form():
    model, rows = Model(rows_of("noise", 40, 9)), rows_of("ties", 30, 9)
    expected = predict(model, rows, 3)
    for form in (
        rows.astype(np.int8),
        rows.astype(">f4"),
        np.asfortranarray(rows),
        rows.astype(float).tolist(),
    ):
        found = predict(model, form, 3)
        assert found.labels.tolist() == expected.labels.tolist()
        assert found.distances.tolist() == expected.distances.tolist()


def test_a_filter_that_loses_time_gives_way_and_is_tried_again():
    points = rows_of("tight blobs", 3000, 64) + np.float32(1e6) * rows_of("duplicates", 3000, 64)
    ranker = dense_ranker.DenseRanker(Euclidean(), points[:2000])
    used, out = [], (np.empty(1000, np.int32), np.empty(1000))
    for _ in range(4):
        used.append(ranker._way(0))
        ranker.rank(points[2000:], 1, *out, threads=1)
    assert (used[0].method is DIRECT, used[-1].method is DIRECT) == (False, True)
    loss = ranker._losses[used[0]]
    ranker.rank(points[2000:], 1, *out, threads=1)
    assert ranker._losses[used[0]] < loss


@pytest.mark.parametrize("top", [None, 2])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_prepared_model_refuses_what_a_pass_refuses(top, bad):
    for k, dims in (3, 2), (3000, 2), (300, 40):
        model, rows = Model(rows_of("noise", k, dims)), rows_of("noise", 20, dims)
        predict(model, rows, top)
        rows[17, 1] = bad
        with pytest.raises(DataError, match="at row 17, column 1"):
            predict(model, rows, top)
    with pytest.raises(DataError, match="40 columns"):
        predict(model, rows[:, 1:], top)
    with pytest.raises(LimitError, match="overflow"):
        predict(Model(np.eye(2)), np.array([[1e200, 0]]), top)
    with pytest.raises(DataError, match="only zeros in row 1"):
        predict(Model(np.eye(2, dtype=np.float32), "cosine"), np.float32([[1, 2], [0, 0]]), top)


@pytest.mark.parametrize("top", [0, -1, 4, 1.5, True, "2"])
def test_top_is_from_one_to_k(top):
    with pytest.raises(ParamsError, match="top"):
        predict(Model(np.eye(3)), np.eye(3), top)


def test_a_model_is_not_padded_past_the_limit():
    row = Csr(np.ones(10**6), np.arange(0, 2_000_000, 2, np.int32), np.array([0, 10**6]), 2_000_000)
    with pytest.raises(LimitError, match="2,000,000 columns"):
        predict(Model(np.ones((300, 1))), row)


def test_threads_share_a_prepared_model_which_goes_with_its_model():
    rows = rows_of("blobs", 900, 33)
    model = Model(rows[:500])
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(predict, [model] * 40, np.split(rows[500:], 40)))
    expected = table_of("euclidean", rows[500:], rows[:500]).argmin(axis=1)
    assert np.concatenate([part.labels for part in parts]).tolist() == expected.tolist()
    prepared = weakref.ref(plain._ready[id(model)].prepared)
    assert prepared().nbytes
    del model
    gc.collect()
    assert prepared() is None
