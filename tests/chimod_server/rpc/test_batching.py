"""Small calls that wait together are served together, and each gets its own answer."""

import asyncio

import numpy as np
import pytest

from chimod_server.rpc import batching
from chimod_server.runtime.runtime import Runtime
from chimod_server.runtime.settings import Settings
from clio_client import KMeansClient, Model
from clio_client.contract.blocks import Block

CENTERS = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)


@pytest.fixture
def serve(monkeypatch):
    """Makes calls of (name, rows, top) at once. Returns their answers, and the size of each batch."""
    monkeypatch.setattr(batching, "LOOP_SECONDS", 0)
    with Runtime(Settings(device="cpu")) as runtime:
        backend, sizes = runtime.backend(), []
        client = KMeansClient(backend=backend)
        for name, centers in {"forward": CENTERS, "backward": CENTERS[::-1]}.items():
            client.predict(client.save_model(Model(centers), name), CENTERS)

        async def work(function, batch):
            sizes.append(len(batch))
            return await asyncio.to_thread(function, batch)

        async def together(requests, cancelled):
            batcher = batching.Batcher(work)
            calls = [
                asyncio.create_task(batcher.predict(backend.predictor(name, top), Block(rows)))
                for name, rows, top in requests
            ]
            await asyncio.sleep(0)
            for number in cancelled:
                calls[number].cancel()
            return await asyncio.gather(*calls, return_exceptions=True), sizes

        yield lambda *requests, cancelled=(): asyncio.run(together(requests, cancelled))


def test_only_calls_of_one_kind_share_a_batch(serve):
    found, sizes = serve(
        ("forward", CENTERS[:2], None),
        ("backward", CENTERS[2:3], None),
        ("forward", CENTERS[3:6], None),
        ("forward", CENTERS[6:7], 1),
    )
    assert [each.labels.tolist() for each in found] == [[0, 1], [47], [3, 4, 5], [[6]]]
    assert sizes == [2, 1, 1]


def test_a_bad_or_cancelled_call_does_not_touch_the_others(serve):
    nan = np.full((1, 4), np.nan, np.float32)
    requests = [("forward", rows, None) for rows in (CENTERS[:1], nan, CENTERS[2:3], CENTERS[3:4])]
    (cancelled, bad, *good), sizes = serve(*requests, cancelled=[0])
    assert isinstance(cancelled, asyncio.CancelledError)
    assert bad is None
    assert [each.labels.item() for each in good] == [2, 3]
    assert sizes == [4]
