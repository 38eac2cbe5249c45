"""A model knows its input: every way to predict applies its columns and scaling, or refuses."""

import json
import pickle
from dataclasses import replace

import grpc
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp

import clio_ml as cm
from chimod_server.engine import plain
from clio_client import ClioError, KMeansClient, KMeansParams, Model
from clio_client.contract.backend import DatasetOptions
from clio_client.contract.blocks import Block, Csr
from clio_client.v1 import common_pb2, models_pb2
from clio_client.v1.models_pb2_grpc import ModelsStub
from clio_ml._runtime import embedded
from tests.chimod_server.runtime.toy import Toy, ToyParams

UNITS = np.array([1.0, 100.0, 1e4])
X = np.random.default_rng(0).normal(size=(300, 3)) * UNITS + 5 * UNITS
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
SHUFFLED = FRAME[["c", "a", "b"]]
CENTERS = np.random.default_rng(1).normal(size=(5, 3))
SCALED = Model(CENTERS, columns=("a", "b", "c"), column_means=5 * UNITS, column_scales=UNITS)
SQUARES = (((X - 5 * UNITS) / UNITS)[:, None] - CENTERS) ** 2
PARAMS = KMeansParams(4, 3, init="first")


@pytest.fixture(scope="module", params=["embedded", "remote"])
def client(request):
    remote = request.param == "remote"
    with (
        KMeansClient(request.getfixturevalue("server").address)
        if remote
        else embedded(device="cpu") as opened
    ):
        yield opened


def check_scaled(found):
    assert np.array_equal(found.labels, SQUARES.sum(axis=2).argmin(axis=1))
    assert found.distances == pytest.approx(np.sqrt(SQUARES.sum(axis=2).min(axis=1)), rel=1e-14)


@pytest.mark.parametrize(
    "rows",
    [
        X,
        SHUFFLED.assign(city="Oslo", unused=np.nan),
        pa.table(SHUFFLED.assign(city="Oslo")),
        pl.DataFrame(SHUFFLED.assign(city="Oslo").to_dict("list")),
        [SHUFFLED[:100], FRAME[100:]],
    ],
    ids=["array", "pandas", "arrow", "polars", "blocks"],
)
def test_predict_applies_columns_and_scaling(rows):
    check_scaled(cm.predict(SCALED, rows))


def test_a_client_applies_columns_and_scaling(client):
    client.save_model(SCALED, "scaled", replace=True)
    wider = SHUFFLED.assign(extra=1.0)
    for model in SCALED, "scaled", client.model("scaled"):
        for rows in X, wider, [SHUFFLED[:100], FRAME[100:]], client.register(wider, page_rows=64):
            check_scaled(client.predict(model, rows))
    client.drop_model("scaled")


def test_a_fit_remembers_its_columns(client):
    expected = cm.fit(FRAME, PARAMS, labels=True)
    assert (expected.model.columns, cm.fit(X, PARAMS).model.columns) == (("a", "b", "c"), None)
    for rows in FRAME, client.register([FRAME[:100], SHUFFLED[100:]]):
        found = client.fit(rows, PARAMS)
        assert found.model.columns == ("a", "b", "c")
        assert np.array_equal(found.centers, expected.centers)
        assert np.array_equal(client.predict(found, SHUFFLED).labels, expected.labels)


def test_the_labels_that_pandas_makes_up_match_only_each_other(client):
    numbered, order = pd.DataFrame(X), [2, 0, 1]
    expected = cm.fit(X, PARAMS, labels=True).labels
    for fitted, given in (
        (numbered, numbered[order]),
        (numbered[order], numbered),
        ([numbered[:100], numbered[100:][order]], X),
        (numbered, FRAME),
        (FRAME, numbered),
    ):
        assert np.array_equal(client.predict(client.fit(fitted, PARAMS), given).labels, expected)


def test_the_runtime_itself_matches_a_datasets_blocks_by_name(client):
    blocks = [Block(X[:100], None, ("a", "b", "c")), Block(X[100:, ::-1].copy(), None, ("c", "b", "a"))]
    dataset = client._backend.register(blocks, DatasetOptions())
    assert np.array_equal(client.fit(dataset, PARAMS).centers, cm.fit(X, PARAMS).centers)


def test_a_start_in_a_frame_is_matched_by_name():
    found = cm.fit_kmeans(FRAME, SHUFFLED[:4], iters=3)
    assert np.array_equal(found.centers, cm.fit(X, PARAMS).centers)


@pytest.mark.parametrize(
    ("model", "rows", "message"),
    [
        (SCALED, FRAME.rename(columns={"b": "B"}), "no column 'b'"),
        (SCALED, FRAME[["a", "b", "c", "a"]], "several columns are named 'a'"),
        (SCALED, X[:, :2], "has 3 columns .* the data has 2"),
        (SCALED, sp.csr_array(X), "sparse rows cannot hold"),
        (replace(SCALED, column_scales=UNITS * 1e-310), X, "overflows float64 under the model's scaling"),
        (replace(SCALED, preprocessing={"one-hot": "{}"}), X, r"\(one-hot\); use predict_table"),
        (Model(CENTERS), sp.csr_array(X[:, :2]), "has 3 columns .* the data has 2"),
        (Model(CENTERS[:, :2]), sp.csr_array(X), "has 2 columns .* the data has 3"),
    ],
)
def test_what_cannot_be_applied_is_refused(client, model, rows, message):
    for predict, given in (cm.predict, rows), (client.predict, rows), (client.predict, client.register(rows)):
        with pytest.raises(ClioError, match=message):
            predict(model, given)


def test_only_key_value_rows_go_on_in_zeros():
    pairs = Csr(np.array([2.0]), np.array([1], np.int32), np.array([0, 1]), 2)
    assert cm.predict(CENTERS, pairs).distances == pytest.approx(cm.predict(CENTERS, [[0, 2, 0]]).distances)


def test_long_notes_and_names_are_saved_and_fetched(client):
    names = tuple(f"{number:.>1000}" for number in range(5000))  # each part is more than a message holds
    model = Model(np.ones((220, len(names)), np.float32), notes={"log": "é\n" * 1_500_000}, columns=names)
    client.save_model(model, "long", replace=True)
    found = client.model("long")
    client.drop_model("long")
    assert (found.notes, found.columns) == (model.notes, names)


def test_a_results_model_is_kept_until_its_centres_change():
    result = cm.fit(X, PARAMS)
    first = result.model
    assert result.model is first
    assert np.array_equal(first.arrays["counts"], result.counts)
    assert np.array_equal(pickle.loads(pickle.dumps(result)).model.centers, first.centers)
    result.centers[0] = X[7]
    assert cm.predict(result, X[7:8]).distances[0] == 0 < cm.predict(first, X[7:8]).distances[0]


def test_a_model_is_a_snapshot():
    centers = CENTERS.copy()
    model = Model(centers)
    centers[:] = 0
    assert np.array_equal(model.centers, CENTERS)
    assert not model.centers.flags.writeable


def test_common_slips_work_or_are_named():
    assert len(cm.fit_kmeans(X, 3).centers) == 3
    result = cm.fit_kmeans(X, X[:5], labels=True)
    assert np.array_equal(result.centers, cm.fit_kmeans(X, k=5, init_centroids=X[:5]).centers)
    assert np.array_equal(cm.predict(result.centers, X).labels, result.labels)
    with pytest.raises(ClioError, match="k is given twice"):
        cm.fit_kmeans(X, 3, k=4)
    with pytest.raises(ClioError, match="params go to fit"):
        cm.fit_kmeans(X, PARAMS)
    with pytest.raises(ClioError, match="the model comes first"):
        cm.predict(X, result)
    with pytest.raises(ClioError, match="params must be KMeansParams"):
        cm.fit(X, 3)


@pytest.mark.parametrize(
    "make", [lambda rows: pd.Series(list(rows)), pl.Series, sp.csr_array, np.ndarray.tolist]
)
def test_centres_may_come_in_any_form_that_rows_do(make):
    assert np.array_equal(cm.fit_kmeans(X, make(X[:4]), iters=0).centers, X[:4])
    assert cm.predict(make(X[:4]), X[:4]).labels.tolist() == [0, 1, 2, 3]


def test_a_warning_points_at_the_callers_line():
    with pytest.warns(cm.ClioWarning) as caught:
        cm.fit_kmeans(np.ones((5, 2)), 3)
    assert caught[0].filename == __file__


def test_results_and_models_print_in_a_line():
    result = cm.fit_kmedoids(FRAME, 40, labels=True, seed=0)
    assert repr(result).startswith("<KMedoidsResult: 40 x 3, euclidean, objective=")
    assert repr(result.model) == "<Model of ml_kmedoids, 40 x 3, euclidean, columns, counts>"


def test_another_packages_result_belongs_to_its_own_module(monkeypatch):
    toy = Toy()
    toy.create()
    monkeypatch.setitem(plain.modules.loaded, "toy", toy)
    assert cm.fit(X, ToyParams()).model.module == "toy"


def test_a_caller_of_the_stubs_gets_columns_and_scaling_applied(server):
    server.client().save_model(SCALED, "for stubs", replace=True)
    names = json.dumps(list(SHUFFLED)).encode()
    dense = common_pb2.Array(dtype="float64", shape=X.shape, data=SHUFFLED.to_numpy().tobytes())
    overflow = {"columns": common_pb2.Array(dtype="uint8", shape=[len(names)], data=names)}
    with grpc.insecure_channel(server.address) as channel:
        for named in {"columns": list(SHUFFLED)}, {"overflow": overflow}:
            start = models_pb2.PredictStart(
                model_name="for stubs", rows=common_pb2.Block(dense=dense, **named)
            )
            (reply,) = ModelsStub(channel).Predict(iter([models_pb2.PredictRequest(start=start)]))
            found = reply.prediction
            check_scaled(
                cm.Prediction(np.frombuffer(found.labels.data, np.int32), np.frombuffer(found.distances.data))
            )
    server.client().drop_model("for stubs")
