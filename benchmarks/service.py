"""What going through a server costs: calls, uploads, and starting up.

scripts/bench service [fits] [upload] [start]
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial

import numpy as np

import clio_ml
from benchmarks.bare import bare_channel, pieces
from benchmarks.harness import header, machine, race, row, target
from benchmarks.workloads import blobs, drawn
from clio_client import ClioWarning, KMeansClient, KMeansParams
from clio_client.contract.blocks import Array
from tests.serving import ServerProcess

TRANSPORTS = {"Unix socket": (), "TCP": ("--listen", "127.0.0.1:0", "--no-auth")}
EXAMPLE = np.random.default_rng(0).normal(size=(4096, 8)).astype(np.float32)
FIRST_FIT = """
import sys, numpy as np, {0}
X = np.random.default_rng(0).normal(size=(4096, 8)).astype(np.float32)
"""
IN_PROCESS = FIRST_FIT.format("clio_ml") + "clio_ml.fit_kmeans(X, k=4, iters=5)"
REMOTE = FIRST_FIT.format("clio_client as c") + "c.KMeansClient(sys.argv[1]).fit(X, c.KMeansParams(4, 5))"


def _fit_times(client: KMeansClient, rows: Array, params: KMeansParams) -> dict[str, float]:
    dataset = client.register(rows)
    runs = {"in process": partial(clio_ml.fit, rows, params), "dataset": partial(client.fit, dataset, params)}
    times = race(runs | {"array": partial(client.fit, rows, params)}, {}, rounds=5 if rows is EXAMPLE else 3)
    client.drop(dataset)
    return {name: seconds * 1e3 for name, seconds in times.items()}


def fits() -> None:
    header("fit", "in process, ms", "registered, over gRPC", "array sent with the call", "allowed")
    example, worst = {}, 0.0
    for transport, flags in TRANSPORTS.items():
        with ServerProcess(*flags) as server:
            cases = [(f"4096 x 8, {transport}", EXAMPLE, KMeansParams(4, 5, init="first"))]
            for workload in drawn(seed=77, count=4) if flags else ():
                rows, start = workload.load()
                name = f"{workload.name}, {len(rows)} x {rows.shape[1]}, k={len(start)}"
                cases.append((name, rows, KMeansParams(len(start), workload.iters, 256, start)))
            for name, rows, params in cases:
                times = _fit_times(server.client(), rows, params)
                allowed = times["in process"] * 1.1 + 5
                row(name, *times.values(), allowed)
                worst = max(worst, times["dataset"] / allowed)
                if rows is EXAMPLE:
                    example[transport] = max(times["dataset"], times["array"])
    target("a registered fit, over the in-process time + 10% + 5 ms, at worst", worst, at_most=1)
    target("the 4096 x 8 example, remote, ms", max(example.values()), at_most=5)


def _upload_seconds(flags: tuple[str, ...], rows: Array) -> dict[str, float]:
    with ServerProcess(*flags) as server, bare_channel(server.folder, bool(flags)) as channel:
        client, store = server.client(), channel.stream_unary("/bare/Store")

        def bare() -> None:
            store(pieces(rows))

        return race(
            {"ours": lambda: client.drop(client.register(rows, name="d")), "bare": bare}, {}, rounds=5
        )


def upload() -> None:
    rows, shares = blobs(1 << 20, 64, 10).astype(np.float32), []
    header("upload of 256 MiB, synced and deleted", "register, MB/s", "bare grpcio stream", "share")
    for transport, flags in TRANSPORTS.items():
        ours, bare = (rows.nbytes / 1e6 / seconds for seconds in _upload_seconds(flags, rows).values())
        shares.append(ours / bare)
        row(transport, round(ours), round(bare), shares[-1])
    target("upload against a bare stream", min(shares), at_least=0.6)


def _in_process(env: dict[str, str]) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", IN_PROCESS], env=os.environ | env, check=True)
    return time.perf_counter() - began


def _served(env: dict[str, str]) -> float:
    """From launching a server to its first result."""
    began = time.perf_counter()
    with ServerProcess(env=env) as server:
        server.client().fit(EXAMPLE, KMeansParams(4, 5))
        return time.perf_counter() - began


def start() -> None:
    header("first result of a new process, s", "with nothing compiled", "later")
    firsts, laters = [], []
    for name, launch in {"in process": _in_process, "a server": _served}.items():
        with tempfile.TemporaryDirectory() as cache:
            env = {"NUMBA_CACHE_DIR": cache, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
            first, *later = (launch(env) for _ in range(4))
        firsts.append(first)
        laters.append(sorted(later)[1])
        row(name, firsts[-1], laters[-1])
    with ServerProcess() as server:
        client = partial(subprocess.run, [sys.executable, "-c", REMOTE, server.address], check=True)
        row("a client of a running server", "", race({"client": client}, {})["client"])
    target("the first fit after installing, s", max(firsts), at_most=10)
    target("a later process's first result, s", max(laters), at_most=1.5)


if __name__ == "__main__":
    print(machine())
    warnings.simplefilter("ignore", ClioWarning)
    for part in sys.argv[1:] or ("fits", "upload", "start"):
        {"fits": fits, "upload": upload, "start": start}[part]()
