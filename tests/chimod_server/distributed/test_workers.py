"""Fits on one real cluster, which the tests share, give the bits of a fit in this process."""

import asyncio
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from distributed import Client, futures_of, wait

import clio_ml as cm
from chimod_server.devices.cpu.thread_pool import CORES
from chimod_server.distributed import chunks, tree
from chimod_server.distributed.connection import WATCH_SECONDS
from chimod_server.passes.resources import Resources
from clio_client import KMeansParams
from clio_client.contract.params import METRICS, STARTS
from clio_client.errors import (
    ConfigError,
    DataError,
    JobCancelledError,
    ParamsError,
    ResourceError,
    UnavailableError,
)
from tests import oracle
from tests.chimod_server.distributed.local import at_iterations, held, holdings, local_cluster
from tests.chimod_server.modules.scattered import bits
from tests.serving import ServerProcess, eventually

ROWS = np.random.default_rng(0).normal(size=(1201, 6)).astype(np.float32)
WEIGHTS = np.random.default_rng(1).choice([0, 0.1, 1, 30], len(ROWS))
SPARSE = scipy.sparse.csr_array(np.where(ROWS > 0, ROWS, 0) + np.eye(6, dtype=np.float32)[0])
LARGE = np.random.default_rng(2).normal(size=(200_000, 48)).astype(np.float32)  # 37 MiB
UNEVEN = (0, 700, 1, 0, 300, 150, 50, 0)
OPTIONS = {"k": 7, "iters": 8, "labels": True, "seed": 3}


@pytest.fixture(scope="module")
def client():
    with local_cluster(3) as client:
        yield client


@pytest.fixture
def workers(request, client):
    """Three, unless the test asks for another number. Each test must leave them with nothing."""
    count = getattr(request, "param", 3)
    client.cluster.scale(count)
    eventually(lambda: len(client.nthreads()) == count)
    yield sorted(client.nthreads())
    eventually(lambda: not any(any(found.values()) for found in client.run(holdings).values()))


@pytest.fixture
def cluster(client, workers):
    return cm.ClusterExchange(client)


def same(cluster, data, rows=ROWS, weights=None, progress=False, **options):
    found = cm.fit_kmeans(data, cluster=cluster, weights=weights, progress=progress, **OPTIONS | options)
    weights = None if weights is None else np.asarray(weights)
    return bits(found) == bits(cm.fit_kmeans(rows, weights=weights, **OPTIONS | options))


def dealt(client, workers, rows=ROWS, lengths=UNEVEN):
    """A Dask array whose chunks are dealt round the workers, and can be computed again."""
    parts = [
        client.submit(
            np.copy, part, workers=[workers[i % len(workers)]], allow_other_workers=True, pure=False
        )
        for i, part in enumerate(np.split(rows, np.cumsum(lengths[:-1])))
    ]
    wait(parts)
    arrays = [da.from_delayed(p, (n, rows.shape[1]), rows.dtype) for p, n in zip(parts, lengths, strict=True)]
    return client.persist(da.concatenate(arrays))


@pytest.mark.parametrize(
    "options",
    [
        *({"init": init} for init in STARTS),
        *({"metric": metric, "init": "kmeans++"} for metric in METRICS[1:]),
        {"init": "random", "n_init": 2, "tol": 1e-3, "accuracy": 1e-3},
        {"init": "uniform", "on_empty": "largest_sse", "center": "median"},
        {"k": 4, "refine": True, "weights": WEIGHTS},
    ],
    ids=lambda options: "-".join(map(str, [*options.values()][:2])),
)
@pytest.mark.filterwarnings("ignore:only")
def test_every_option(client, workers, cluster, options, monkeypatch):
    monkeypatch.setattr(tree, "FAN_OUT", 1)  # so that results pass through other workers
    assert same(cluster, dealt(client, workers, abs(ROWS)), abs(ROWS), **options)


@pytest.mark.parametrize("fit", [cm.fit_bisecting_kmeans, cm.fit_kmedoids])
def test_the_other_modules(client, workers, cluster, fit):
    options = {"k": 5, "seed": 1, "labels": True, "weights": WEIGHTS}
    assert bits(fit(dealt(client, workers), cluster=cluster, **options)) == bits(fit(ROWS, **options))


@pytest.mark.parametrize("fit", [cm.fit_gaussian_mixture, cm.fit_fuzzy_cmeans])
def test_soft_clustering_over_tiles_that_span_workers(cluster, fit):
    chunks = da.from_array(ROWS, chunks=(UNEVEN, -1))
    options = {"iters": 3, "init_centroids": ROWS[:3], "weights": WEIGHTS, "labels": True}
    here, there = fit(ROWS, 3, **options), fit(chunks, 3, cluster=cluster, **options)
    assert bits(there) == bits(here)
    memberships = cm.predict(here, chunks, cluster=cluster).memberships
    assert memberships.tobytes() == cm.predict(here, ROWS).memberships.tobytes()


def test_every_kind_of_data(client, cluster):
    frame = pd.DataFrame(ROWS).assign(weight=WEIGHTS)
    spread = dd.from_pandas(frame, npartitions=11)
    kept, spread = (
        frame[frame.index % 400 > 250],
        client.persist(spread[spread.index.to_series() % 400 > 250]),
    )
    features, whole = list(range(6)), (ROWS * 100).astype(np.int16)
    assert same(cluster, spread[features], kept[features], spread["weight"])
    assert same(cluster, da.from_array(ROWS, 500), weights=da.from_array(WEIGHTS, 77))
    assert same(cluster, da.from_array(whole, 500), whole)
    assert same(cluster, np.asfortranarray(whole), whole)
    assert same(cluster, SPARSE, SPARSE, WEIGHTS, metric="cosine")
    assert same(cluster, da.from_array(ROWS, (500, 6)).map_blocks(scipy.sparse.csr_array), ROWS)
    assert same(cluster, ROWS[:2], ROWS[:2], k=2)  # fewer rows than workers


@pytest.mark.parametrize("memory", [None, "4MiB"])
def test_narrow_rows_stay_narrow(client, workers, memory):
    rows, used = (LARGE * 20).astype(np.int8), []
    cluster = cm.ClusterExchange(client, memory=memory)
    for data in rows, dealt(client, workers, rows, (70_000, 60_000, 70_000)):
        assert same(cluster, data, rows, init="kmeans++", iters=2)
        look = at_iterations({1: lambda: used.append(sum(held(client)))})
        cm.fit_kmeans(data, rows[:3], iters=1, cluster=cluster, progress=look)
    assert max(used) < LARGE.nbytes / 2


def test_work_beside_the_workers_has_the_jobs_threads(cluster, monkeypatch):
    asked, team = [], Resources.team
    monkeypatch.setattr(
        Resources, "team", lambda self, *more: asked.append(self.threads) or team(self, *more)
    )
    params = cm.SilhouetteParams(np.arange(len(ROWS)) % 5)
    there = cm.fit(ROWS, params, cluster=cluster).silhouette
    assert asked[-1] == CORES
    assert there == cm.fit(ROWS, params).silhouette
    params = cm.PartialFitParams(k=5)
    assert cm.fit(ROWS, params, cluster=cluster).centers.tobytes() == cm.fit(ROWS, params).centers.tobytes()


def test_datasets_and_predictions(cluster):
    result = cm.fit_kmeans(ROWS, **OPTIONS)
    cm.init(memory="16MiB")
    try:
        dataset = cm.dataset(ROWS, page_rows=100, cache_pages=2)
        assert same(cluster, dataset, init="first")
        for data in (ROWS, dataset, da.from_array(ROWS, 500)):
            found = cm.predict(result, data, cluster=cluster)
            assert found.labels.tobytes() == result.labels.tobytes()
            assert found.distances.tobytes() == result.distances.tobytes()
        with pytest.raises(ParamsError, match="needs a start"):
            cm.fit_kmeans(dataset, iters=5, cluster=cluster)
    finally:
        cm.finalize()


def test_a_models_columns_and_scaling_are_applied(cluster):
    frame = pd.DataFrame(ROWS, columns=[*"abcdef"])
    means, scales = np.arange(6.0) / 9, np.arange(1.0, 7)
    model = cm.Model(ROWS[:7], columns=tuple(frame), column_means=means, column_scales=scales)
    expected = (((ROWS - means) / scales)[:, None] - ROWS[:7]) ** 2
    backwards = frame[frame.columns[::-1]]
    for data in backwards, dd.from_pandas(backwards, npartitions=3), da.from_array(ROWS, chunks=500):
        assert np.array_equal(cm.predict(model, data, cluster=cluster).labels, expected.sum(2).argmin(1))


def test_chunks_stay_where_they_are(client, workers):
    def sent():
        return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())

    rows = LARGE[:20_000]
    wait(data := dealt(client, workers, rows, (2_000,) * 10))
    holders, before = client.who_has(futures_of(data)), sent()
    with cm.ClusterExchange(client.scheduler.address) as cluster:
        assert same(cluster, data, rows)
    assert client.who_has(futures_of(data)) == holders
    assert sent() - before < rows[:2_000].nbytes / 10


def test_many_small_chunks_are_joined(client, workers, cluster, monkeypatch):
    monkeypatch.setattr(chunks, "STATE_BYTES", 0)
    data, used = dealt(client, workers, lengths=(100,) * 11 + (101,)), []
    assert same(cluster, data, progress=lambda _: used.extend(held(client)), iters=1)
    assert 0 < max(used) < 4 << 20  # a shard needs 2 MiB


def _with(value, dtype=np.float32):
    rows = abs(ROWS).astype(dtype)
    rows[[1050, 1190], 2] = value
    return rows


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (_with(np.nan), {}),
        (_with(-1), {"metric": "kl"}),
        (_with("x", object), {}),
        (pd.DataFrame(_with(None, object)), {}),
        (ROWS, {"weights": np.where(np.arange(1201) == 1050, -1.0, 1.0)}),
        (ROWS, {"weights": WEIGHTS[1:]}),
        (ROWS, {"k": 2000}),
        (ROWS[:, 0], {}),
        (ROWS[:0], {}),
    ],
)
def test_bad_data_gives_the_same_error(cluster, rows, options):
    with pytest.raises(ValueError) as expected:  # noqa: PT011
        cm.fit_kmeans(rows, **options)
    with dask.config.set({"dataframe.convert-string": False}):
        data = dd.from_pandas(rows, chunksize=100) if hasattr(rows, "iloc") else da.from_array(rows, 100)
        with pytest.raises(expected.type) as found:
            cm.fit_kmeans(data, cluster=cluster, **options)
    assert str(found.value) == str(expected.value)


def test_other_dask_collections_are_refused(cluster):
    with pytest.raises(DataError, match="Dask array or data frame, not a Delayed"):
        cm.fit_kmeans(dask.delayed(ROWS), cluster=cluster)


def test_a_chunk_that_cannot_be_computed(cluster):
    data = da.from_array(ROWS, 500).map_blocks(lambda _: 1 / 0, meta=ROWS[:0])
    with pytest.raises(DataError, match=r"could not compute a chunk.*division by zero"):
        cm.fit_kmeans(data, cluster=cluster)


def test_a_worker_pages_what_its_budget_cannot_hold(client, workers):
    seen = []
    look = at_iterations({2: lambda: seen.extend([held(client), held(client, "files")])})
    assert same(cm.ClusterExchange(client, memory="4MiB"), LARGE, LARGE, progress=look, iters=3, init="first")
    assert 3 << 20 < max(seen[0]) <= 4 << 20
    assert seen[1] == [1, 1, 1]
    with pytest.raises(ResourceError, match="budget of 1,048,576"):
        cm.fit_kmeans(ROWS, cluster=cm.ClusterExchange(client, memory="1MiB"))


def test_an_interrupt_frees_the_workers(client, cluster):
    def interrupt():
        assert all(held(client))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cm.fit_kmeans(ROWS, cluster=cluster, progress=at_iterations({2: interrupt}))
    eventually(lambda: not any(held(client)))


def test_a_tenants_disk_quota_holds_on_a_worker(client, cluster):
    cluster.workers = cluster.workers.limited(tenant="bo", memory=4 << 20, disk=1 << 20)
    with pytest.raises(ResourceError, match="more disk than this tenant's 1,048,576"):
        cm.fit_kmeans(LARGE, init="first", cluster=cluster)


def test_fits_at_once_and_tasks_that_run_twice(client, workers, cluster, monkeypatch):
    def twice(self, rpc, method, *arguments):
        return first_of(call(self, rpc, method, *arguments), call(self, rpc, method, *arguments))

    async def first_of(*calls):
        return (await asyncio.gather(*calls))[0]

    call = tree.AgentAddress.call
    monkeypatch.setattr(tree.AgentAddress, "call", twice)
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda k: same(cluster, ROWS, k=k, init="kmeans++", tol=0), [3, 5, 9]))


def test_a_server_spreads_large_datasets_within_quotas(client, workers):
    params = KMeansParams(k=7, iters=2, init="first")
    with ServerProcess("--scheduler", client.scheduler.address) as server:
        server.add_tenant("ada", memory=32 << 20)
        ada, tasks = server.client("ada"), client.cluster.scheduler.n_tasks
        ada.fit(ada.register(ROWS), params)
        assert client.cluster.scheduler.n_tasks == tasks
        large = ada.register(LARGE)
        assert bits(ada.fit(large, params, labels=True)) == bits(cm.fit(LARGE, params, labels=True))
        endless = KMeansParams(k=200, iters=10**9, init="first")
        job = ada.submit(large, endless)
        next(job.events())
        assert 12 << 20 < min(held(client)) <= max(held(client)) <= 32 << 20
        job.cancel()
        with pytest.raises(JobCancelledError):
            job.result()
        eventually(lambda: not any(held(client)))
        next(ada.submit(large, endless).events())
        server.stop(signal.SIGKILL)  # the fixture checks that the workers are freed even so


def test_a_silent_scheduler_is_an_error(client, workers):
    silent, speak = threading.Event(), threading.Event()
    with Client(client.scheduler.address, set_as_default=False) as other:  # on an event loop of its own
        client.loop.add_callback(lambda: (silent.set(), speak.wait(60)))
        silent.wait(60)
        try:
            with pytest.raises(UnavailableError, match=r"not answered for 0\.3 s"):
                cm.fit_kmeans(ROWS, cluster=cm.ClusterExchange(other, timeout=0.3))
        finally:
            speak.set()


def killing(client, worker):
    pid = client.run(os.getpid)[worker]
    return lambda: os.kill(pid, signal.SIGKILL)


def test_a_worker_is_killed_and_a_new_one_takes_its_shards(client, workers, cluster):
    def await_the_new_one():
        eventually(lambda: len({*client.nthreads(), *workers}) == 4)
        time.sleep(2 * WATCH_SECONDS)

    seen = []
    actions = {2: killing(client, workers[1]), 4: await_the_new_one, 30: lambda: seen.extend(held(client))}
    rows = LARGE[:20_000]
    data = dealt(client, workers, rows, (5_000, 0, 1, 9_999, 3_000, 2_000))
    assert same(cluster, data, rows, progress=at_iterations(actions), iters=30)
    assert np.count_nonzero(seen) == 3


def test_a_worker_is_killed_in_the_middle_of_a_pass(client, workers, cluster, monkeypatch):
    async def call(self, rpc, method, *arguments):
        reply = asyncio.ensure_future(real(self, rpc, method, *arguments))
        if method == "run" and arguments[0] == 3:
            await asyncio.sleep(0.001)
            kill()
        return await reply

    real, kill = tree.AgentAddress.call, killing(client, workers[2])
    monkeypatch.setattr(tree, "FAN_OUT", 1)  # another worker is the one to find it gone
    monkeypatch.setattr(tree.AgentAddress, "call", call)
    assert same(cluster, LARGE, LARGE, k=100, iters=5)
    eventually(lambda: len({*client.nthreads(), *workers}) == 4)


@pytest.mark.parametrize("workers", [3, 2, 1], indirect=True)
def test_any_number_of_workers_gives_the_oracles_bits(client, workers, cluster):
    expected = oracle.fit(ROWS, ROWS[:7], 8)
    for data in (ROWS, da.from_array(ROWS, (UNEVEN, 4))):
        oracle.assert_same(cm.fit_kmeans(data, cluster=cluster, init="first", **OPTIONS), expected)
    busy = []
    cm.fit_kmeans(ROWS, k=2, iters=1, cluster=cluster, progress=lambda _: busy.extend(held(client)))
    assert np.count_nonzero(busy) == len(workers)


@pytest.mark.parametrize("scheduler", [None, "", 8786])
def test_what_is_no_scheduler_is_refused(scheduler):
    with pytest.raises(ConfigError, match="address or a Client"):
        cm.ClusterExchange(scheduler)
    with pytest.raises(ParamsError, match="must be a ClusterExchange"):
        cm.fit_kmeans(ROWS, cluster="tcp://127.0.0.1:8786")
