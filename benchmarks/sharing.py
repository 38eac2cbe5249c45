"""Two tenants on one server: latency beside long fits, equal shares, throughput and cancelling."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np

from benchmarks.harness import header, machine, race, row, target
from benchmarks.workloads import blobs, generated
from clio_client import Job, KMeansClient, KMeansParams
from tests.serving import ServerProcess

# Each tenant registers these under their names: rows, and k.
DATASETS = {
    "narrow": (blobs(1_000_000, 8, 12), 16),
    "wide": (generated("noise", 100_000, 128, 256, 0), 256),
    "many centroids": (generated("noise", 60_000, 256, 4096, 0), 4096),
}
SECONDS = 3.0


def params_for(name: str, iters: int) -> KMeansParams:
    return KMeansParams(DATASETS[name][1], iters, init="first")


@contextmanager
def kept_busy(client: KMeansClient, name: str, jobs: int) -> Iterator[list[Job]]:
    """Restarts keep the work from fading as a fit converges."""
    params = KMeansParams(DATASETS[name][1], 10, init="random", seed=0, n_init=1_000_000)
    submitted = [client.submit(name, params) for _ in range(jobs)]
    time.sleep(0.3)
    yield submitted
    for job in submitted:
        job.cancel()


def latency(quick: KMeansClient, busy: KMeansClient) -> None:
    rows, params, worst, cancels = blobs(4096, 8, 4), KMeansParams(4, 5), 0.0, []
    quick.fit(rows, params)
    header("beside four long fits on", "4096 x 8 fit: median, ms", "p95, ms", "most, ms", "cancel, ms")
    for name in DATASETS:
        with kept_busy(busy, name, 4) as jobs:
            times = []
            for _ in range(100):
                time.sleep(0.005)
                began = time.perf_counter()
                quick.fit(rows, params)
                times.append(1e3 * (time.perf_counter() - began))
            for job in jobs:  # `cancel` returns when the job has ended
                began = time.perf_counter()
                job.cancel()
                cancels.append(1e3 * (time.perf_counter() - began))
                assert job.info().state == "cancelled"
        median, p95, most = np.percentile(times, [50, 95, 100]).tolist()
        row(name, median, p95, most, max(cancels[-4:]))
        worst = max(worst, p95)
    target("p95 of a small fit, ms", worst, at_most=50)
    target("slowest cancel, ms", max(cancels), at_most=200)


def shares(greedy: KMeansClient, modest: KMeansClient) -> None:
    def iterations(client: KMeansClient, name: str) -> int:
        """Fit after fit until the time is up, counting unfinished ones too."""
        seen: list[float] = []
        while time.monotonic() < end:
            client.fit(name, params_for(name, 10), progress=lambda _: seen.append(time.monotonic()))
        return sum(at < end for at in seen)

    header("dataset", "iterations with ten jobs at a time", "with one")
    gaps = []
    for name in "narrow", "wide":
        end = time.monotonic() + 2 * SECONDS
        with ThreadPoolExecutor(11) as threads:
            one, *ten = threads.map(partial(iterations, name=name), [modest] + [greedy] * 10)
        row(name, sum(ten), one)
        gaps.append(100 * abs(sum(ten) - one) / max(sum(ten), one))
    target("gap between two equal tenants, %", max(gaps), at_most=15)


def throughput(clients: list[KMeansClient]) -> None:
    def fit_all(width: int, name: str) -> None:
        with ThreadPoolExecutor(width) as threads:
            list(threads.map(lambda client: client.fit(name, params_for(name, 15)), clients * 2))

    header("four fits on", "in turn, s", "at once, s", "throughput kept")
    kept = []
    for name in "narrow", "wide":
        times = race({"turn": partial(fit_all, 1, name), "once": partial(fit_all, 4, name)}, {}, rounds=5)
        kept.append(times["turn"] / times["once"])
        row(name, times["turn"], times["once"], kept[-1])
    target("throughput kept by concurrent fits", min(kept), at_least=0.9)


def main() -> None:
    print(machine())
    with ServerProcess() as server:
        for tenant in "ada", "bob":
            server.add_tenant(tenant, jobs=16)
        clients = [server.client(tenant) for tenant in server.tokens]
        for client in clients:
            for name, (rows, _) in DATASETS.items():
                client.fit(client.register(rows, name), params_for(name, 2))
        latency(*clients)
        shares(*clients)
        throughput(clients)


if __name__ == "__main__":
    main()
