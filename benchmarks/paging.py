"""What paging costs. Arguments: any of `tenth` (or `tenth:0,3` for some workloads), `wide` and `narrow`."""

import re
import statistics
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import clio_ml as cm
from benchmarks.harness import fastest, header, machine, race, row, target
from benchmarks.peers import lloyd_peers, print_peers
from benchmarks.workloads import blobs, fixed
from clio_client import KMeansParams
from clio_client.contract.blocks import Array
from tests.serving import ServerProcess

MEMORY_MIB = 256
LARGE_BYTES = 4 << 30
SHAPES = {"wide": (768, 16), "narrow": (4, 8)}  # dims and k


def tenth(numbers: list[int]) -> None:
    cm.init(device="cpu")
    print_peers()
    header("workload", "pages", "array, s", "all cached, s", "a tenth, s", "fastest peer in RAM, s", "ratio")
    ratios, overheads = [], []
    for number, workload in enumerate(fixed()):
        if numbers and number not in numbers:
            continue
        rows, start = workload.load()
        whole = cm.dataset(rows)
        sources = {
            "array": rows,
            "all": whole,
            "tenth": cm.dataset(rows, cache_pages=max(1, whole.pages // 10)),
        }
        fit = partial(cm.fit_kmeans, init_centroids=start, k=workload.k, iters=workload.iters)
        peers = lloyd_peers(rows, start, workload.iters)
        times = race({name: partial(fit, source) for name, source in sources.items()}, peers)
        peer, seconds = fastest(times, peers)
        ratios.append(seconds / times["tenth"])
        overheads.append((times["all"] - 0.005) / times["array"])
        name = f"{workload.name}, k={workload.k}"
        row(name, whole.pages, *(times[source] for source in sources), f"{seconds:.3g} {peer}", ratios[-1])
        for dataset in cm.client().datasets():
            cm.client().drop(dataset)
    target("a tenth cached against the peer, geometric mean", statistics.geometric_mean(ratios), at_least=1)
    target("all cached, less 5 ms, over an array, worst", max(overheads), at_most=1.1)
    cm.finalize()


def _stream(base: Array, nbytes: int) -> Iterator[Array]:
    """Distinct blocks, made faster than they can be sent."""
    for number in range(nbytes // base.nbytes):
        yield base + np.float32(number * 1e-4)


def _peak_mib(server: ServerProcess) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def large(shape: str) -> None:
    dims, k = SHAPES[shape]
    base = blobs((4 << 20) // (4 * dims), dims, 2 * k, spread=4 / dims**0.5)
    params = KMeansParams(k, iters=5, init_centroids=base[:k])
    header(f"{shape} rows", "GiB", "register, s", "fit, s", "faults", "server's peak, MiB")
    with ServerProcess("--memory", f"{MEMORY_MIB}MiB") as server:
        client, seconds = server.client(), []
        client.fit(base, params)
        # Much of the small dataset stays cached, so it is also timed with the large one's share of pages.
        small = LARGE_BYTES // 10
        for nbytes, pages in (small, None), (small, MEMORY_MIB // 40), (LARGE_BYTES + base.nbytes, None):
            times = [time.perf_counter()]
            dataset = client.register(_stream(base, nbytes), cache_pages=pages)
            for _ in range(4):
                times.append(time.perf_counter())
                result = client.fit(dataset, params)
            upload, *fits = np.diff([*times, time.perf_counter()]).tolist()
            seconds.append(statistics.median(fits) / dataset.rows)
            figures = dataset.nbytes / 2**30, upload, statistics.median(fits), result.stats.faults
            row(f"{dataset.rows:,} x {dims}, k={k}", *figures, _peak_mib(server))
            client.drop(dataset)
        target("peak memory above the limit, MiB", _peak_mib(server) - MEMORY_MIB, at_most=400)
    target("time for ten times the rows", 10 * seconds[2] / seconds[0], at_most=12)
    target("the same, with an equal share of pages cached", 10 * seconds[2] / seconds[1], at_most=12)


def main(arguments: list[str]) -> None:
    print(machine())
    for argument in arguments or ["tenth", *SHAPES]:
        part, _, numbers = argument.partition(":")
        if part == "tenth":
            tenth([int(number) for number in numbers.split(",") if number])
        else:
            large(part)


if __name__ == "__main__":
    main(sys.argv[1:])
