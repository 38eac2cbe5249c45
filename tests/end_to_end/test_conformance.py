"""One set of scenarios, for a runtime in this process, the blocking client and the asyncio client."""

import asyncio
import inspect
import pickle
import threading
from contextlib import ExitStack, contextmanager

import grpc
import numpy as np
import pytest
import scipy.sparse as sp
from tblib import pickling_support

from chimod_server.runtime.runtime import Runtime
from chimod_server.runtime.settings import Settings
from chimod_server.runtime.tenants import Quota
from clio_client import MAIN_STAGE, AsyncKMeansClient, ClioWarning, KMeansClient, KMeansParams, Model, errors
from clio_client.aio import AsyncJob
from tests import oracle
from tests.serving import eventually

X = np.random.default_rng(0).normal(size=(1500, 6)).astype(np.float32)
PARAMS = KMeansParams(k=4, iters=5, init_centroids=X[:4])
ENDLESS = KMeansParams(k=4, iters=5, init="random", n_init=1_000_000)
EXPECTED = oracle.fit(X, X[:4], 5)
MEMORY = 48 << 20
TALL = (np.arange(2_200_000, dtype=np.float32) % 2).reshape(-1, 1)  # its labels take over half of MEMORY
TWO = KMeansParams(2, 1, init="first")


class Waited:
    """An asyncio object, called as if it blocked."""

    def __init__(self, inner, loop):
        self._inner, self._loop = inner, loop

    def __getattr__(self, name):
        found = getattr(self._inner, name)
        return (lambda *args, **kwargs: self._settle(found(*args, **kwargs))) if callable(found) else found

    def _settle(self, value):
        if inspect.isasyncgen(value):
            return iter(lambda: self._settle(anext(value, None)), None)

        async def wait():
            return await value

        result = asyncio.run_coroutine_threadsafe(wait(), self._loop).result()
        return Waited(result, self._loop) if isinstance(result, AsyncJob) else result


@contextmanager
def running_loop():
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        yield loop
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


@pytest.fixture(params=["embedded", "sync", "async"])
def connect(request, shared, tenant):
    """Makes clients of one new tenant."""
    with ExitStack() as closers:
        if request.param == "embedded":
            runtime = closers.enter_context(Runtime(Settings(memory=MEMORY, device="cpu")))
            me = runtime.tenants.authenticate(runtime.tenants.add("me", Quota(memory=MEMORY)))
        else:
            token, loop = shared.tokens[tenant(memory=MEMORY)], closers.enter_context(running_loop())
        made = []

        def make():
            if request.param == "embedded":
                made.append(KMeansClient(backend=runtime.backend(me, str(len(made)))))
            elif request.param == "sync":
                made.append(KMeansClient(shared.address, token))
            else:
                made.append(Waited(AsyncKMeansClient(shared.address, token), loop))
            closers.callback(made[-1].close)
            return made[-1]

        yield make


@pytest.fixture
def client(connect):
    return connect()


def test_a_paged_dataset_gives_the_oracles_bits(client):
    dataset = client.register(X, name="../events", cache_pages=1, page_rows=100)
    assert (dataset.rows, dataset.dims, dataset.pages, dataset.cache_pages) == (1500, 6, 15, 1)
    assert client.datasets() == [dataset] == [client.dataset("../events")]
    result = client.fit(dataset, PARAMS, labels=True)
    oracle.assert_same(result, EXPECTED)
    assert result.stats.faults > 15
    assert result.centers.flags.writeable
    assert client.predict(result, dataset).labels.tolist() == result.labels.tolist()
    client.drop(dataset)
    assert client.datasets() == []


def test_arrays_start_from_their_first_rows_and_leave_nothing(client):
    for data in (X, iter([X[:7], X[7:]])):
        oracle.assert_same(client.fit(data, KMeansParams(4, 5), labels=True), EXPECTED)
    oracle.assert_same(client.submit(X, KMeansParams(4, 5), labels=True).result(), EXPECTED)
    assert client.datasets() == []


def test_weights_and_sparse_rows(client):
    rows, weights = np.round(X * (X > 0)).astype(np.float64), np.arange(1500.0) % 3
    expected = oracle.fit(rows, rows[weights > 0][:4], 1, weights)
    for data in (rows, sp.csr_array(rows)):
        dataset = client.register(data, weights=weights, page_rows=400)
        assert (dataset.sparse, dataset.weighted) == (data is not rows, True)
        for result in (
            client.fit(dataset, KMeansParams(4, 1, init="first")),
            client.fit(data, KMeansParams(4, 1), weights=weights),
        ):
            assert result.centers.tobytes() == expected.centers.tobytes()
            assert result.objective == pytest.approx(expected.objective)


def test_arrays_larger_than_a_message_travel_both_ways(client):
    model = Model(np.random.default_rng(1).normal(size=(2, 300_000)), notes={"made by": "a test"})
    client.save_model(model, "wide")
    assert client.model("wide").centers.tobytes() == model.centers.tobytes()
    assert client.model("wide").notes == model.notes


def test_labels_that_do_not_fit_in_memory_come_from_predict(client):
    result = client.fit(TALL, TWO, labels=True)
    assert np.array_equal(result.labels, TALL[:, 0])
    assert not result.distances.any()
    assert client.datasets() == []
    rows = TALL.copy()
    job = client.submit(rows, TWO, labels=True)
    rows[:] = 0
    assert np.array_equal(job.result().labels, TALL[:, 0])


def test_labels_never_come_from_rows_that_took_the_name(connect):
    client, other = connect(), connect()
    client.register(TALL, name="d")
    job = client.submit("d", TWO, labels=True)
    assert np.array_equal(other.job(job.id).result().labels, TALL[:, 0])

    def replace(event):
        if event.stage == MAIN_STAGE:
            other.register(1 - TALL, name="d", replace=True)

    for finish in (
        lambda: client.fit("d", TWO, labels=True, progress=replace),
        job.result,
        other.job(job.id).result,
    ):
        with pytest.warns(ClioWarning, match="rows have gone"):
            result = finish()
        assert (result.labels, result.centroids.tolist()) == (None, [0, 1])


def test_a_handle_never_stands_for_rows_that_took_its_name(client):
    old = client.register(X, name="d")
    new = client.register(-X, name="d", replace=True)
    for call in (
        lambda: client.fit(old, PARAMS),
        lambda: client.submit(old, PARAMS),
        lambda: client.predict(Model(X[:2]), old),
        lambda: client.drop(old),
    ):
        with pytest.raises(errors.NotFoundError, match="replaced"):
            call()
    assert client.dataset(old) == new != old


def test_a_submitted_job_outlives_its_client(connect):
    first = connect()
    job_id = first.submit(first.register(X), PARAMS).id
    first.close()
    job = connect().job(job_id)
    oracle.assert_same(job.result(timeout=120), EXPECTED)
    for _ in range(2):
        assert [(event.iteration, event.moved) for event in job.events()] == [*enumerate(EXPECTED.moved, 1)]
    assert job.result(timeout=0).iterations == 5
    assert job.info().state == "done"
    assert connect().datasets() == []


def test_cancelling_and_deadlines(client):
    job = client.submit(X, ENDLESS)
    assert next(job.events()).iteration >= 1
    with pytest.raises(TimeoutError):
        job.result(timeout=0.01)
    assert job.info().state == "running"
    job.cancel()
    with pytest.raises(errors.JobCancelledError):
        job.result()
    with pytest.raises(errors.DeadlineError):
        client.fit(X, ENDLESS, timeout=0.05)
    eventually(lambda: client.status().queue == {"running": 0, "queued": 0})


def test_progress(client, capsys):
    seen = []
    client.fit(X, PARAMS, progress=seen.append)
    assert [event.moved for event in seen if event.stage == MAIN_STAGE] == EXPECTED.moved
    assert capsys.readouterr().err == ""
    client.fit(X, PARAMS, progress=True)
    assert "5/5" in capsys.readouterr().err


def test_models(client, tmp_path):
    result = client.fit(X, PARAMS, save_as="m")
    assert [(model.name, model.k, model.dims) for model in client.models()] == [("m", 4, 6)]
    with pytest.raises(errors.NameTakenError):
        client.fit(X, PARAMS, save_as="m")
    client.model("m").save(tmp_path / "m")
    for model in ("m", Model.load(tmp_path / "m"), pickle.loads(pickle.dumps(result))):
        found = client.predict(model, X)
        assert found.labels.tolist() == EXPECTED.labels.tolist()
        assert found.distances.tobytes() == EXPECTED.distances.tobytes()
    assert client.fit(X, KMeansParams(2), save_as="m", replace=True).centers.shape == (2, 6)
    assert client.model("m").centers.shape == (2, 6)
    client.drop_model("m")
    with pytest.raises(errors.NotFoundError):
        client.predict("m", X)


def test_predictions_stream_before_the_input_ends(client):
    pulled = []
    blocks = (pulled.append(start) or X[start : start + 100] for start in range(0, 1500, 100))
    stream = client.predict_stream(Model(EXPECTED.centers), blocks)
    labels = [next(stream).labels]
    assert len(pulled) <= 2
    labels += [part.labels for part in stream]
    assert np.concatenate(labels).tolist() == EXPECTED.labels.tolist()


def test_a_results_warnings_are_issued(client):
    with pytest.warns(ClioWarning, match="only 2"):
        client.fit([[1], [5], [1], [5]], KMeansParams(4))


def test_a_failed_replacement_keeps_the_old_rows_and_the_callers_error(client):
    def failing():
        yield X
        raise grpc.RpcError("mine")  # as if the rows came from another service

    old = client.register(X[:10], name="d")
    with pytest.raises(grpc.RpcError, match="mine"):
        client.register(failing(), name="d", replace=True)
    with pytest.raises(grpc.RpcError, match="mine"):
        client.predict(Model(X[:2]), failing())
    unread = iter([X])
    with pytest.raises(errors.NameTakenError):
        client.register(unread, name="d")
    assert client.datasets() == [old]
    assert client.register(unread, name="d", replace=True).rows == 1500


def test_bad_input_gets_the_same_error_everywhere(client):
    bad = X.copy()
    bad[7, 1] = np.nan
    dataset = client.register(X)
    for kind, message, call in [
        (errors.DataError, "NaN at row 7, column 1", lambda: client.fit(bad, PARAMS)),
        (errors.DataError, "row 1507, column 1", lambda: client.register(iter([X, bad] + [X] * 500))),
        (errors.DataError, "row 1507, column 1", lambda: client.predict(Model(X[:2]), [X, bad, X, X])),
        (errors.DataError, "weight of row 0", lambda: client.register(X, weights=-np.ones(1500))),
        (errors.DataError, "no rows", lambda: client.register(iter([]))),
        (errors.DataError, "no rows", lambda: client.predict(Model(X[:2]), iter([]))),
        (errors.DataError, "ragged", lambda: client.fit([[1, 2], [3]])),
        (errors.InputError, "(?=.*5)(?=.*3)", lambda: client.fit(X[:3], KMeansParams(5))),
        (errors.InputError, "(?=.*6)(?=.*2)", lambda: client.fit(X, KMeansParams(4, 1, 1, X[:4, :2]))),
        (errors.InputError, "(?=.*6)(?=.*2)", lambda: client.predict(Model(X[:4, :2]), dataset)),
        (errors.ParamsError, "init_centroids", lambda: client.fit(dataset, KMeansParams(4, 5))),
        (errors.ParamsError, "params must be", lambda: client.fit(X, {"k": 4})),
        (errors.ParamsError, "own weights", lambda: client.fit(dataset, PARAMS, weights=X[:, 0])),
        (errors.ParamsError, "cache_pages", lambda: client.register(X, cache_pages=0)),
        (errors.ParamsError, "printable", lambda: client.register(X, name="a\0b")),
        (errors.ParamsError, "timeout", lambda: client.fit(X, timeout=-1)),
        (errors.NotFoundError, "missing", lambda: client.fit("missing", PARAMS)),
        (errors.NotFoundError, "missing", lambda: client.drop("missing")),
        (errors.NotFoundError, "missing", lambda: client.job("missing")),
        (errors.DeadlineError, "timeout", lambda: client.fit(X, ENDLESS, timeout=0.05)),
    ]:
        with pytest.raises(kind, match=message) as caught:
            call()
        pickling_support.install(caught.value)  # as Dask does, so that an error's causes travel with it
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (type(copy), str(copy)) == (type(caught.value), str(caught.value))
    assert client.datasets() == [dataset]


def test_status(client):
    status = client.status()
    assert "ml_kmeans" in status.modules
    assert status.devices == ("cpu",)
    assert status.memory["limit"] == MEMORY
