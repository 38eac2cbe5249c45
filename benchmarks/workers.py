"""Fits on Dask workers: speed-up, the overhead of an iteration, dask-ml, and the cost model."""

import statistics
import sys
from functools import partial
from typing import Any
from unittest import mock

import dask.array as da
import numpy as np
from distributed import Client, wait

import clio_ml as cm
from benchmarks.harness import header, machine, race, row, target
from benchmarks.workloads import generated
from chimod_server.distributed.tree import AgentAddress
from clio_client.contract.blocks import Array
from tests.chimod_server.distributed.local import local_cluster

K, DIMS, ITERS = 256, 128, 40


def noise(rows: int) -> Array:
    """Its labels keep changing, so every iteration is a real pass."""
    return generated("noise", rows, DIMS, K, seed=0)


def on_workers(client: Client, rows: Array, chunks: int = 8) -> da.Array:
    """Chunks dealt round the workers in turn, as Dask's own placement tends to leave them."""
    workers, parts = sorted(client.nthreads()), []
    for number, part in enumerate(np.array_split(rows, chunks)):
        future = client.scatter(part, workers=[workers[number % len(workers)]], hash=False)
        parts.append(da.from_delayed(future, part.shape, part.dtype))
    data = client.persist(da.concatenate(parts))
    wait(data)
    return data


def iteration_ms(rows: Array, k: int, **options: Any) -> float:
    """The median, over fits whose first iteration is left out."""
    gaps: list[float] = []
    for _ in range(4):
        events: list[Any] = []
        cm.fit_kmeans(rows, k=k, iters=8, progress=events.append, **options)
        gaps += np.diff([event.elapsed for event in events if event.moved]).tolist()
    return statistics.median(gaps) * 1e3


def exchanged(rows: Array, k: int, cluster: cm.ClusterExchange) -> tuple[int, int]:
    """The bytes to one worker and back, in the second iteration: the first pass fetches the start."""
    sizes, real = [], AgentAddress.call

    async def counted(self: AgentAddress, rpc: Any, method: str, *arguments: Any) -> Any:
        reply = await real(self, rpc, method, *arguments)
        if method == "run" and arguments[0] == 3:
            sizes.append((len(arguments[1]), len(reply)))
        return reply

    with mock.patch.object(AgentAddress, "call", counted):
        cm.fit_kmeans(rows, k=k, iters=2, cluster=cluster)
    return sizes[0]


def overhead(cluster: cm.ClusterExchange) -> dict[int, float]:
    """Milliseconds by k: an iteration on two workers, less one on half of the rows in this process."""
    header("k", "bytes to a worker", "bytes back", "iteration on two workers, ms", "overhead, ms")
    found = {}
    for k in (16, K, 1024):
        rows = noise(16 * max(k, K))
        spread = iteration_ms(rows, k, cluster=cluster)
        found[k] = spread - iteration_ms(rows[: len(rows) // 2], k, threads=1)
        row(k, *(f"{size:,}" for size in exchanged(rows, k, cluster)), spread, found[k])
    return found


def fit_seconds(workers: int, rows: Array) -> dict[str, float]:
    """On a cluster that runs alone, since even an idle one takes a little of the cores."""
    with local_cluster(workers) as client:
        fit = partial(
            cm.fit_kmeans, init_centroids=rows[:K], k=K, iters=ITERS, cluster=cm.ClusterExchange(client)
        )
        return race(
            {"Dask array": partial(fit, on_workers(client, rows)), "NumPy array": partial(fit, rows)}, {}
        )


def scaling(overhead_ms: float) -> bool:
    rows, exchange = noise(1_000_000), (ITERS + 1) * overhead_ms / 1e3
    one, two = fit_seconds(1, rows), fit_seconds(2, rows)
    header(
        f"{len(rows):,} x {DIMS}, k={K}, {ITERS} iterations", "one worker, s", "two, s", "model, s", "ratio"
    )
    for name in one:
        row(name, one[name], two[name], (one[name] - exchange) / 2 + exchange, one[name] / two[name])
    return target("two workers over one", min(one[name] / two[name] for name in one), at_least=1.7)


def against_dask_ml(client: Client) -> bool:
    from dask_ml.cluster import KMeans

    header("rows x dims, k, 10 iterations", "dask-ml, s", "ours, s", "ratio")
    ratios = []
    for kind, n, dims, k in (
        ("noise", 200_000, DIMS, K),
        ("blobs", 2_000_000, 16, 32),
        ("skewed", 10**6, 8, 8),
    ):
        rows = generated(kind, n, dims, k, seed=1)
        data, start = on_workers(client, rows), rows[:k]
        peer = KMeans(k, init=start, max_iter=10, tol=0)
        ours = partial(cm.fit_kmeans, data, start, k=k, iters=10, cluster=cm.ClusterExchange(client))
        times = race({"ours": ours}, {"dask-ml": partial(peer.fit, data)}, rounds=2)
        ratios.append(times["dask-ml"] / times["ours"])
        row(f"{kind} {n:,} x {dims}, {k}", times["dask-ml"], times["ours"], ratios[-1])
    return target("the least lead over dask-ml", min(ratios), at_least=3)


def main(parts: list[str]) -> bool:
    print(machine())
    met = []
    with local_cluster(2) as two:
        overheads = overhead(cm.ClusterExchange(two))
        met.append(target(f"ms of overhead an iteration at k={K}, d={DIMS}", overheads[K], at_most=30))
        if "dask-ml" in parts:
            met.append(against_dask_ml(two))
    if "scaling" in parts:
        met.append(scaling(overheads[K]))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or ["dask-ml", "scaling"]))
