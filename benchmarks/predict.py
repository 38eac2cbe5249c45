"""Prediction: in process beside faiss and NumPy, and through a server beside bare grpcio.

scripts/bench predict [labels] [top] [calls] [flood] [bulk] [--seed N] [--rounds N]
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context

import faiss
import numpy as np

import clio_ml
from benchmarks.bare import bare_channel, pieces
from benchmarks.harness import Run, fastest, header, machine, race, row, target
from clio_client import AsyncKMeansClient, KMeansParams, Model
from clio_client.contract.blocks import Array
from tests.serving import ServerProcess

SHAPES = (16, 2), (16, 1024), (128, 24), (1024, 128), (4096, 384), (16384, 6), (16384, 1024)  # k, dims
ROWS = 1, 16, 256, 1_000_000
MOST_PRODUCTS, MOST_VALUES = 1.5e10, 1 << 26  # a million rows are cut down to these
TOP = 32
NUMPY_SCORES = 1 << 22  # that NumPy works out at once: few enough to stay in cache, enough for its threads
CALLERS, CALL_SECONDS = 16, 1.0
FLOOD = 500  # calls that one tenant keeps in flight


def _data(seed: int, k: int, dims: int, rows: int) -> tuple[Array, Array]:
    """Centres and rows from one mixture of 50 overlapping blobs."""
    rng = np.random.default_rng([seed, k, dims])
    points = rng.standard_normal((k + rows, dims), np.float32)
    points += rng.standard_normal((50, dims), np.float32)[rng.integers(50, size=len(points))]
    return points[:k], points[k:]


def _most_rows(k: int, dims: int, most: int) -> int:
    return int(min(most, MOST_PRODUCTS / (k * (dims + 32)), MOST_VALUES // dims))


def _faiss_peers(centers: Array, rows: Array, top: int) -> dict[str, Run]:
    index = faiss.IndexFlatL2(centers.shape[1])
    index.add(centers)
    peers: dict[str, Run] = {"faiss": partial(index.search, rows, top)}
    if 1 < len(rows) <= 256:  # by default faiss uses no BLAS for so few, which is often the wrong choice
        peers["faiss with BLAS"] = partial(_with_blas, peers["faiss"])
    return peers


def _with_blas(search: Run) -> None:
    default, faiss.cvar.distance_compute_blas_threshold = faiss.cvar.distance_compute_blas_threshold, 0
    search()
    faiss.cvar.distance_compute_blas_threshold = default


def _numpy_peer(centers: Array, rows: Array) -> Run:
    """Labels alone, in float32, with all that depends only on the centres done beforehand."""
    scaled, norms = np.ascontiguousarray(-2 * centers.T), (centers * centers).sum(axis=1)
    step = NUMPY_SCORES // len(centers)

    def labels(some: Array) -> Array:
        scores = some @ scaled
        scores += norms
        return scores.argmin(axis=1)

    if len(rows) <= step:
        return partial(labels, rows)
    return lambda: np.concatenate([labels(rows[at : at + step]) for at in range(0, len(rows), step)])


def _table(seed: int, rounds: int, top: int | None, counts: tuple[int, ...]) -> list[tuple[int, float]]:
    header("k", "dims", "rows", "ours, µs", "fastest peer", "its µs", "speed-up")
    leads = []
    for k, dims in SHAPES:
        k = max(k, 2 * (top or 0))
        centers, all_rows = _data(seed, k, dims, _most_rows(k, dims, counts[-1]))
        model = Model(centers)
        for count in counts:
            rows = all_rows[:count]
            peers = _faiss_peers(centers, rows, top or 1)
            if top is None:
                peers["NumPy"] = _numpy_peer(centers, rows)
            ours = partial(clio_ml.predict, model, rows, top=top)
            ours()
            times = race({"ours": ours}, peers, rounds)
            name, theirs = fastest(times, peers)
            leads.append((len(rows), theirs / times["ours"]))
            row(k, dims, len(rows), round(times["ours"] * 1e6, 1), name, round(theirs * 1e6, 1), leads[-1][1])
    return leads


def labels(seed: int, rounds: int) -> None:
    leads = _table(seed, rounds, None, ROWS)
    target("against the faster of faiss and NumPy, at worst", min(lead for _, lead in leads), at_least=1)
    many = statistics.geometric_mean(lead for rows, lead in leads if rows >= 256)
    target("from 256 rows, geometric mean", many, at_least=3)


def top(seed: int, rounds: int) -> None:
    leads = _table(seed, rounds, TOP, (1, 256, 100_000))
    target(
        f"top={TOP} against faiss, geometric mean", statistics.geometric_mean(x for _, x in leads), at_least=3
    )


def _latencies(call: Run, seconds: float = CALL_SECONDS) -> list[float]:
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        call()
        times.append(time.perf_counter() - start)
    return times


def _rate(*calls: Run) -> float:
    """Calls a second, from so many threads, which each make one of these."""
    with ThreadPoolExecutor(CALLERS) as pool:
        return sum(map(len, pool.map(_latencies, calls * (CALLERS // len(calls))))) / CALL_SECONDS


async def _async_rate(client: AsyncKMeansClient, name: str, rows: Array) -> float:
    async def caller(end: float) -> int:
        count = 0
        while time.perf_counter() < end:
            await client.predict(name, rows)
            count += 1
        return count

    async with client:
        await client.predict(name, rows)
        end = time.perf_counter() + CALL_SECONDS
        return sum(await asyncio.gather(*(caller(end) for _ in range(CALLERS)))) / CALL_SECONDS


def calls(seed: int, rounds: int) -> None:
    header(
        *("k", "dims", "status, ms", "one row, ms", "echo, calls/s", "threads, calls/s"),
        *("threads with a client each", "asyncio, calls/s", "p99 beside a fit, ms"),
    )
    extras, shares, apart, tails = [], [], [], []
    flags = "--listen", "127.0.0.1:0"
    with (
        ServerProcess(*flags, tenants=["a", "b"]) as server,
        bare_channel(server.folder, tcp=True) as channel,
    ):
        client, other = server.client("a"), server.client("b")
        clients = [server.client("a") for _ in range(CALLERS)]
        dataset = other.register(_data(seed, 0, 64, 400_000)[1])
        endless = KMeansParams(256, 20, init="random", n_init=10_000)
        other.fit(dataset, KMeansParams(256, 2, init="random"))  # compiles it
        for k, dims in (16, 8), (4096, 384), (16384, 1024):
            centers, rows = _data(seed, k, dims, 1)
            name = client.save_model(Model(centers), f"{k} x {dims}").name
            predict = partial(client.predict, name, rows)
            echo = partial(channel.unary_unary("/bare/Echo"), rows.tobytes())
            predict()
            times = race({"status": client.status, "predict": predict}, {}, rounds)
            rates = (
                _rate(echo),
                _rate(predict),
                _rate(*(partial(each.predict, name, rows) for each in clients)),
            )
            asynchronous = asyncio.run(
                _async_rate(AsyncKMeansClient(server.address, server.tokens["a"]), name, rows)
            )
            job = other.submit(dataset, endless)
            tails.append(float(np.quantile(_latencies(predict, 2 * CALL_SECONDS), 0.99)) * 1e3)
            assert job.info().state == "running"
            job.cancel()
            extras.append((times["predict"] - times["status"]) * 1e3)
            shares.append(rates[1] / rates[0])
            apart.append(rates[2] / rates[0])
            row(
                k,
                dims,
                *(each * 1e3 for each in times.values()),
                *map(round, (*rates, asynchronous)),
                tails[-1],
            )
    target("one row by name, above a status call, ms", max(extras), at_most=1)
    target(f"{CALLERS} callers, against an echo server", min(shares), at_least=0.5)
    target("the same, with a client each", min(apart), at_least=0.5)
    target("p99 beside another tenant's fit, ms", max(tails), at_most=10)


def _flood(address: str, token: str, seconds: float) -> None:
    async def caller(client: AsyncKMeansClient, end: float) -> None:
        while time.perf_counter() < end:
            await client.status()  # which a client cannot combine

    async def callers() -> None:
        async with AsyncKMeansClient(address, token) as client:
            await asyncio.gather(*(caller(client, time.perf_counter() + seconds) for _ in range(FLOOD)))

    asyncio.run(callers())


def flood(seed: int, rounds: int) -> None:
    centers, rows = _data(seed, 1024, 128, 1)
    with (
        ServerProcess("--listen", "127.0.0.1:0", tenants=["a", "b"]) as server,
        ProcessPoolExecutor(1, get_context("spawn")) as other,
    ):
        client = server.client("a")
        predict = partial(client.predict, client.save_model(Model(centers), "m"), rows)
        predict()
        other.submit(_flood, server.address, server.tokens["b"], 0).result()  # starts the process
        flooding = other.submit(_flood, server.address, server.tokens["b"], 3 * CALL_SECONDS)
        time.sleep(CALL_SECONDS)
        times = _latencies(predict)
        flooding.result()
    header(f"beside another tenant's {FLOOD} calls in flight", "median, ms", "p99, ms")
    row("one row by name", *(np.quantile(times, (0.5, 0.99)) * 1e3))


def bulk(seed: int, rounds: int) -> None:
    header("256 MiB of rows", "k", "dims", "predict, MB/s", "bare grpcio stream", "share")
    shares = []
    for transport, flags in {"Unix socket": (), "TCP": ("--listen", "127.0.0.1:0", "--no-auth")}.items():
        with ServerProcess(*flags) as server, bare_channel(server.folder, bool(flags)) as channel:
            client, drain = server.client(), channel.stream_unary("/bare/Drain")
            for k, dims in (16, 32), (256, 128):
                centers, rows = _data(seed, k, dims, MOST_VALUES // dims)
                name = client.save_model(Model(centers), f"{k} x {dims}").name
                runs = {"ours": partial(client.predict, name, rows), "bare": partial(_sent, drain, rows)}
                ours, bare = (rows.nbytes / 1e6 / seconds for seconds in race(runs, {}, rounds).values())
                shares.append(ours / bare)
                row(transport, k, dims, round(ours), round(bare), shares[-1])
    target("bulk prediction against a bare stream", min(shares), at_least=0.7)


def _sent(call: Callable[..., object], rows: Array) -> None:
    call(pieces(rows))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (labels, top, calls, flood, bulk)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(machine())
    for part in arguments.parts or parts:
        parts[part](arguments.seed, arguments.rounds)
