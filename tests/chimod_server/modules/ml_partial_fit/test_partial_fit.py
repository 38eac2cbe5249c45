"""A model that takes batches: its arithmetic, where hard streams end, and updates of a saved model."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist

import clio_ml as cm
from chimod_server.module import FitContext
from chimod_server.modules.ml_partial_fit import MODULE, batch, stream
from chimod_server.passes.steps import finish
from chimod_server.runtime.runtime import Runtime
from chimod_server.runtime.settings import Settings
from clio_client import Model
from clio_client.contract.backend import FitRequest, SaveAs
from clio_client.contract.blocks import Block
from clio_client.contract.partial_fit import PartialFitParams
from clio_client.errors import ClioError, NotFoundError
from clio_ml import partial_fit
from tests.chimod_server.modules.scattered import Scattered

K = 8
TRUTH = np.random.default_rng(0).normal(size=(K, 6)) * 12
FORMS = {"dense": np.asarray, "sparse": scipy.sparse.csr_array}


def drawn(count, seed, groups=range(K)):
    rng = np.random.default_rng(seed)
    labels = rng.choice(groups, count)
    return TRUTH[labels] + rng.normal(size=(count, TRUTH.shape[1])), labels


def streamed(batches, model=None, **options):
    for rows in batches:
        model = partial_fit(model, rows, **options)
    return model


def farthest_miss(model):
    return cdist(TRUTH, model.centers).min(axis=1).max()


def bits(result):
    return result.centers.tobytes(), result.arrays["summary"].tobytes(), result.objective


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("decay", [1, 0.25, 0])
def test_each_centre_is_the_weighted_mean_of_its_rows_and_keeps_its_number(form, decay):
    (old, old_labels), (new, new_labels) = drawn(500, 1), drawn(3000, 2)
    order = np.argsort(new_labels)  # a cluster must not be given away before its rows come
    rows, labels = np.vstack([old, new[order]]), np.append(old_labels, new_labels[order])
    weights = np.random.default_rng(3).choice([0, 0.5, 3], len(rows))
    first = cm.fit_kmeans(old, init_centroids=TRUTH, weights=weights[:500])
    result = partial_fit(first, FORMS[form](rows[500:]), weights[500:], decay, labels=True)
    found = cm.predict(result, FORMS[form](rows[500:]))
    assert result.labels.tolist() == found.labels.tolist()
    assert result.distances.tolist() == found.distances.tolist()
    assert result.objective == pytest.approx(found.distances**2 @ weights[500:], rel=1e-12)
    weights[:500] *= decay
    means = [np.average(rows, 0, weights * (labels == cluster)) for cluster in range(K)]
    np.testing.assert_allclose(result.centers, means, atol=1e-10)
    assert result.counts.tolist() == np.bincount(labels).tolist()
    np.testing.assert_allclose(result.arrays["masses"], np.bincount(labels, weights))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("first", [1, 3, 10])
def test_a_tiny_first_batch_from_one_group_ends_well(form, first):
    batches = [drawn(first, 0, [0])[0], drawn(3000, 1)[0]]
    assert farthest_miss(streamed(map(FORMS[form], batches), k=K)) < 0.4


@pytest.mark.parametrize("size", [20, 1000])
def test_groups_that_come_late_get_centres(size):
    rows = np.vstack([drawn(20_000, 1, range(4))[0], drawn(2000, 2)[0], drawn(1000, 3, [6, 7])[0]])
    early = streamed(np.split(rows[:20_000], 10), k=K)
    late = streamed(np.split(rows[20_000:], 3000 // size), early)
    assert farthest_miss(late) < 0.4
    assert late.counts.sum() == len(rows)


def test_a_model_gains_clusters():
    few = cm.fit_kmeans(drawn(600, 1, range(3))[0], init_centroids=TRUTH[:3])
    grown = partial_fit(few, drawn(2000, 2)[0], k=K)
    assert farthest_miss(grown) < 0.4


def test_a_shuffled_stream_ends_near_a_full_fit():
    rows = np.random.default_rng(1).lognormal(size=(30_000, 3)).astype(np.float32)
    model = streamed(np.split(rows, 30), k=12)
    assert model.centers.dtype == np.float32
    assert (cm.predict(model, rows).distances ** 2).sum() < 1.03 * cm.fit_kmeans(rows, k=12).objective


def test_labels_are_exact_where_float32_cannot_tell():
    rng = np.random.default_rng(0)
    centers = (1000 + rng.integers(3, size=(40, 5)) * 2.0**-14).astype(np.float32)
    rows = (rng.integers(-9, 9, size=(300, 5)) * 100).astype(np.float32)
    result = partial_fit(Model(centers), rows, counted=True, labels=True)
    assert result.labels.tolist() == cdist(rows, centers, "sqeuclidean").argmin(axis=1).tolist()


def test_cosine_centres_are_the_directions_of_the_unit_rows():
    rows, labels = drawn(900, 1)
    first = partial_fit(None, rows[:300], k=K, metric="cosine")
    result = streamed(np.split(rows[300:], 2), first)
    unit = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    sums = [unit[labels == cluster].sum(axis=0) for cluster in range(K)]
    assert cdist(sums, result.centers, "cosine").min(axis=1).max() < 1e-12
    np.testing.assert_allclose(np.linalg.norm(result.centers, axis=1), 1)
    partial_fit(result, [rows[0], rows[0] * 0], weights=[1, 0])
    with pytest.raises(ClioError, match="only zeros in row 1"):
        partial_fit(result, [rows[0], rows[0] * 0])


def test_columns_are_matched_by_name_and_scaled():
    scaling = {"column_means": np.array([10.0, 0]), "column_scales": np.array([2.0, 1])}
    model = Model(np.array([[0.0, 0], [9, 9]]), columns=("a", "b"), arrays={"counts": np.ones(2)}, **scaling)
    result = partial_fit(model, pd.DataFrame({"name": ["x"], "b": [1.0], "a": [12.0]}))
    assert result.centers.tolist() == [[0.5, 0.5], [9, 9]]
    swapped = cm.fit(pd.DataFrame({"b": [1.0], "a": [12.0]}), PartialFitParams.of(model))
    assert swapped.centers.tolist() == result.centers.tolist()
    assert (result.columns, result.column_scales.tolist()) == (("a", "b"), [2, 1])


@pytest.mark.parametrize("form", FORMS)
def test_files_pickles_threads_and_shards_change_no_bit(form, tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "CHUNK_ROWS", 300)
    first, rows = partial_fit(None, drawn(100, 1, [0, 1])[0], k=K), FORMS[form](drawn(1000, 2)[0])
    expected = bits(partial_fit(first, rows))
    first.model.save(tmp_path / "model")
    assert bits(partial_fit(Model.load(tmp_path / "model"), rows, threads=1)) == expected
    assert bits(partial_fit(pickle.loads(pickle.dumps(first)), rows)) == expected
    assert bits(finish(MODULE().fit(Scattered(rows), PartialFitParams.of(first), FitContext(0)))) == expected
    monkeypatch.setattr(stream, "STEP_VALUES", 0)  # every split is interrupted, and taken up again
    assert bits(partial_fit(first, rows)) == expected


def test_a_small_array_gives_the_bits_of_the_general_path():
    first, rows = partial_fit(None, drawn(100, 1, [0, 1])[0], k=K), drawn(1000, 2)[0].astype(np.float32)
    assert bits(partial_fit(first, rows)) == bits(partial_fit(first, np.asfortranarray(rows)))
    rows[5, 2] = np.nan
    with pytest.raises(ClioError, match="NaN at row 5, column 2"):
        partial_fit(first, rows)


def test_centres_that_were_edited_outrank_the_summary():
    model = partial_fit(None, [[0.0], [0], [10], [10]], k=2).model
    moved = replace(model, centers=model.centers + 100)
    assert sorted(partial_fit(moved, [[103.0]]).centers[:, 0]) == [101, 110]


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (None, {}, "give k"),
        (TRUTH, {}, "expected a result"),
        (Model(TRUTH), {"k": 3}, "k=3 is fewer"),
        (Model(TRUTH), {"decay": 1.5}, "decay must be"),
        (Model(TRUTH), {"metric": "cosine"}, "cannot become cosine"),
        (Model(TRUTH), {"batch_id": "a"}, "needs the model's name"),
        (Model(TRUTH[:, :3]), {}, "the model has 3 columns"),
        (Model(TRUTH * 1e120), {}, "the largest value"),
        (Model(TRUTH, "cityblock"), {}, "under cityblock"),
        (Model(TRUTH, module="ml_kmedoids"), {}, "not a model of ml_kmedoids"),
        (Model(TRUTH, preprocessing={"log": "[]"}), {}, "clio update"),
        (Model(TRUTH, arrays={"counts": np.ones(3)}), {}, "counts must be 8 numbers"),
    ],
)
def test_what_cannot_be_updated_is_named(model, options, cause):
    with pytest.raises(ClioError, match=cause):
        partial_fit(model, TRUTH, **options)


def test_concurrent_updates_of_a_saved_model_lose_none(server):
    batches = [drawn(200, seed)[0] for seed in range(12)]

    def update(rows):
        with server.client() as client:
            client.partial_fit("made at once", rows, k=K)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(update, batches))
    with server.client() as client:
        model = client.model("made at once")
    assert model.arrays["counts"].sum() == 2400
    np.testing.assert_allclose(model.arrays["counts"] @ model.centers, np.vstack(batches).sum(axis=0))


def test_a_saved_model_counts_a_batch_once_and_keeps_its_notes(server):
    first, rows = cm.fit_kmeans(drawn(300, 1)[0], k=K), drawn(500, 2)[0]
    expected = partial_fit(first, rows)
    with server.client() as client:
        client.save_model(replace(first.model, notes={"by": "me"}), "kept")
        dataset = client.register(rows, page_rows=64, cache_pages=1)
        assert bits(client.partial_fit("kept", dataset, batch_id="monday")) == bits(expected)
        client.partial_fit("kept", rows[:7])
        assert client.partial_fit("kept", dataset, batch_id="monday").counts.sum() == 807
        with pytest.raises(ClioError, match="columns"):
            client.partial_fit("kept", rows[:, :2])
        model = client.model("kept")
        assert (model.notes, model.arrays["counts"].sum()) == ({"by": "me"}, 807)
        assert client.predict("kept", rows).distances.tolist() == cm.predict(model, rows).distances.tolist()
        with pytest.raises(NotFoundError):
            client.partial_fit("missing", rows)


def test_a_retried_request_counts_once_and_a_dropped_model_stays_dropped():
    with Runtime(Settings(device="cpu")) as runtime:
        backend = runtime.backend()
        backend.save_model(cm.fit_kmeans(TRUTH, k=K).model, SaveAs("model"))
        request = FitRequest("", PartialFitParams(name="model"), request_id="once", rows=Block(TRUTH))
        assert [backend.fit(request).counts.sum() for _ in range(2)] == [2 * K] * 2
        with pytest.raises(NotFoundError, match="dropped or replaced"):
            backend.fit(replace(request, request_id="later"), lambda event: backend.drop_model("model"))
        assert not backend.models()


def test_a_weighted_bisecting_fit_hands_on_its_weight():
    first = cm.fit_bisecting_kmeans([[0.0], [100]], 2, weights=[9, 9], seed=0)
    assert sorted(partial_fit(first, [[10.0]]).centers[:, 0]) == [1, 100]
