"""Prediction through a server: the path with no job, large answers, and the asyncio client's threads."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from clio_client import AsyncKMeansClient, KMeansParams, Model, errors
from clio_client.contract.blocks import Csr
from tests import oracle

RNG = np.random.default_rng(0)
CENTERS, ROWS = (RNG.normal(size=(count, 128)).astype(np.float32) for count in (3072, 60))


def unary_calls(server):
    ended = (record for record in server.records() if record.get("code") == "OK")
    return sum(record["method"].endswith("/PredictOnce") for record in ended)


def test_concurrent_calls_get_their_own_answers_and_take_no_threads(shared, tenant):
    token = shared.tokens[tenant()]
    centers, rows = CENTERS, ROWS.copy()
    table = (centers.astype(float) ** 2).sum(axis=1) - 2 * rows.astype(float) @ centers.T
    rows[7, 3] = np.nan

    async def scenario():
        async with AsyncKMeansClient(shared.address, token) as client:
            await client.save_model(Model(centers), "m")
            await client.predict("m", rows[:1])
            job = await client.submit(ROWS, KMeansParams(4, 20, init="random", n_init=1_000_000))
            before, threads = unary_calls(shared), threading.active_count()
            waits = [asyncio.create_task(job.result()) for _ in range(20)]
            calls = (client.predict("m", rows[at : at + 1], top=1 + at % 2) for at in range(len(rows)))
            found = await asyncio.gather(*calls, return_exceptions=True)
            assert threading.active_count() == threads
            await job.cancel()
            ends = await asyncio.gather(*waits, return_exceptions=True)
            assert all(isinstance(end, errors.JobCancelledError) for end in ends)
            assert unary_calls(shared) > before
            return found

    for at, found in enumerate(asyncio.run(asyncio.wait_for(scenario(), 120))):
        if at == 7:
            assert "NaN at row 0, column 3" in str(found)
        else:
            assert found.labels.tolist() == [table[at].argsort()[: 1 + at % 2].tolist()]


def test_threads_that_share_a_client_share_its_calls(shared, tenant):
    client = shared.client(tenant())
    client.save_model(Model(CENTERS[:300]), "m")
    before, starts = unary_calls(shared), range(0, 300, 2)
    with ThreadPoolExecutor(30) as pool:
        parts = pool.map(lambda at: client.predict("m", CENTERS[at : at + 2]).labels, starts)
    assert np.concatenate(list(parts)).tolist() == list(range(300))
    assert unary_calls(shared) - before < len(starts)


def test_many_first_calls_share_one_reading_of_a_model(shared, tenant):
    token = shared.tokens[tenant(memory=32 << 20)]

    async def scenario():
        async with AsyncKMeansClient(shared.address, token) as client:
            await client.save_model(Model(CENTERS), "m")
            calls = (
                client.predict("m", CENTERS[at : at + 1], top=1 + at) for at in range(40)
            )  # none combine
            return await asyncio.gather(*calls)

    assert [found.labels[0, 0] for found in asyncio.run(scenario())] == list(range(40))


def test_one_asyncio_client_serves_one_loop_after_another(shared, tenant):
    client = AsyncKMeansClient(shared.address, shared.tokens[tenant()])
    for _ in range(2):
        assert asyncio.run(client.models()) == []
    asyncio.run(client.close())
    with pytest.raises(errors.InputError, match="closed"):
        asyncio.run(client.models())


def test_a_large_answer_comes_in_pieces(shared, tenant):
    client = shared.client(tenant(memory=16 << 20))
    centers, rows = CENTERS[:100, :2], RNG.normal(size=(3000, 2)).astype(np.float32)
    client.save_model(Model(centers), "m")
    for data in rows, iter(np.split(rows, 3)), client.register(rows):
        parts = list(client.predict_stream("m", data, top=100))
        assert max(part.labels.nbytes + part.distances.nbytes for part in parts) <= 1 << 19
        labels = np.concatenate([part.labels for part in parts])
        assert labels[:, 0].tolist() == oracle.nearest(rows, centers)[0].tolist()
        assert (np.sort(labels) == np.arange(100)).all()


def test_a_saved_model_ignores_the_columns_that_it_does_not_use(shared, tenant):
    client = shared.client(tenant())
    frame = pd.DataFrame({"id": list("abc"), "y": [9.0, 0, 9], "x": [0.0, 9, 0]})
    client.save_model(Model([[9, 0], [0, 9]], columns=("x", "y")), "named")
    for data in frame, [frame[:1], frame[1:]], iter([frame[:1], frame[1:]]):
        assert client.predict("named", data).labels.tolist() == [1, 0, 1]
    client.save_model(Model([[9, 0], [0, 9]]), "plain")
    with pytest.raises(errors.DataError, match="'id'"):
        client.predict("plain", frame)


def test_bare_centres_are_a_model_and_swapped_arguments_are_named(shared, tenant):
    client = shared.client(tenant())
    assert client.predict(CENTERS[:5], CENTERS[3:5]).labels.tolist() == [3, 4]
    with pytest.raises(errors.ParamsError, match="the model comes first"):
        client.predict(ROWS, Model(CENTERS[:5]))


def test_a_sparse_row_far_wider_than_its_model_is_cheap_or_refused(shared, tenant):
    def row(count):
        columns = np.arange(2_000_000 - count, 2_000_000, dtype=np.int32)
        return Csr(np.ones(count, np.float32), columns, np.array([0, count]), 2_000_000)

    client = shared.client(tenant(memory=64 << 20))
    client.save_model(Model(np.arange(300, 0, -1, np.float32)[:, None]), "m")
    for send in (lambda rows: rows), client.register:
        found = client.predict("m", send(row(3)))
        assert (found.labels.item(), found.distances.item()) == (299, 2)
        with pytest.raises(errors.ResourceError, match="this needs"):
            client.predict("m", send(row(20_000)))


def test_the_asyncio_client_outlives_a_fork_and_needs_nothing_that_windows_lacks(shared, tenant):
    code = """
import asyncio, os, signal, sys
import concurrent.futures.thread, random, numpy  # these use what follows only because `os.fork` is there
del signal.SIGHUP, os.getuid, os.register_at_fork
from clio_client import AsyncKMeansClient, KMeansClient
client = AsyncKMeansClient(*sys.argv[1:])
assert asyncio.run(client.models()) == KMeansClient(*sys.argv[1:]).models() == []
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(len(asyncio.run(client.models())))
assert os.waitpid(child, 0)[1] == 0
"""
    command = [sys.executable, "-c", code, shared.address, shared.tokens[tenant()]]
    subprocess.run(command, env=os.environ | shared.env, check=True, timeout=120)
