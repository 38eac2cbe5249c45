"""The CUDA back end beside its peers, on noise, where bounds skip the least. Needs a card.

Every time is a whole fit over its iterations, so ours includes the final pass for the objective.
"""

import sys
from collections.abc import Callable
from importlib.util import find_spec

import numpy as np

import clio_ml as cm
from benchmarks import gpu_peers
from benchmarks.harness import fastest, header, machine, race, row, seconds, target
from benchmarks.workloads import blobs
from clio_client.contract.blocks import Array
from clio_client.contract.results import KMeansResult

ROWS, DIMS, K, ITERS = 1 << 20, 128, 1024, 20
STREAMED = 16  # times as many rows


def bits(result: KMeansResult) -> tuple[bytes, float]:
    return result.centers.tobytes(), result.objective


def fit(data: object, first: Array) -> Callable[[], KMeansResult]:
    return lambda: cm.fit_kmeans(data, k=len(first), iters=ITERS, init_centroids=first)


def resident(name: str, rows: Array) -> tuple[float, float]:
    """Milliseconds an iteration with the rows on the card, and how many times faster than the best peer."""
    first = rows[:K]
    cm.init(device="cpu")
    known = bits(fit(rows, first)())
    cm.finalize()
    cm.init(device="cuda")
    dataset = cm.dataset(rows)
    if bits(fit(dataset, first)()) != known:
        sys.exit(f"{name}: the card and the CPU disagree")
    peers = gpu_peers.resident(rows, first, ITERS)
    times = race({"ours": fit(dataset, first), "from the host": fit(rows, first)}, peers)
    cm.finalize()
    peer, peer_time = fastest(times, peers)
    ours, from_host, theirs = (
        1e3 * time / ITERS for time in (times["ours"], times["from the host"], peer_time)
    )
    row(name, ours, from_host, peer, theirs, theirs / ours)
    return ours, theirs / ours


def streamed(rows: Array, device_memory: int) -> tuple[float, float, KMeansResult]:
    """Seconds an iteration under this limit, the share of the rows that stay on the card, and the answer."""
    cm.init(device="cuda", device_memory=device_memory, memory=2 * rows.nbytes)
    dataset = cm.dataset(rows)
    result = fit(dataset, rows[:K])()
    time = seconds(fit(dataset, rows[:K])) / ITERS
    cached = cm.client().status().memory["device_pages"] / rows.nbytes
    cm.finalize()
    return time, cached, result


def main() -> bool:
    print(f"{gpu_peers.card()}; {machine()}")
    noise = np.random.default_rng(0).standard_normal((ROWS, DIMS), np.float32)
    header(f"{ROWS:,} x {DIMS}, k={K}", "ms an iteration", "from the host", "fastest peer", "its ms", "ratio")
    milliseconds, ratio = resident("noise", noise)
    for count in (K, K // 16):
        resident(f"{count} blobs", blobs(ROWS, DIMS, count))

    rows = np.random.default_rng(1).standard_normal((STREAMED * ROWS, DIMS), np.float32)
    link = gpu_peers.link_speed()
    header(
        f"{len(rows):,} rows; link {link / 1e9:.1f} GB/s", "cached", "ms an iteration", "share of the link"
    )
    runs, answers = {}, set()
    for name, share in (("half cached", 0.6), ("hardly cached", 0.125)):  # the fit's own arrays take some
        time, cached, result = streamed(rows, int(share * rows.nbytes))
        answers.add(bits(result))
        runs[name] = time, (1 - cached) * rows.nbytes * (ITERS + 1) / ITERS / time / link
        row(name, cached, 1e3 * time, runs[name][1])
    if len(answers) > 1:  # only copies of this size overlap kernels for long enough to show a race
        sys.exit("the answer depends on how many rows are cached")

    print()
    met = [
        target("ms an iteration", milliseconds, at_most=1.3),
        target("times the fastest peer", ratio, at_least=2),
        target("share of the link, hardly cached", runs["hardly cached"][1], at_least=0.9),
    ]
    if find_spec("flash_kmeans"):
        theirs = race({}, {"peer": gpu_peers.streaming(rows, rows[:K], ITERS)}, rounds=1)["peer"] / ITERS
        met.append(
            target(
                "times flash-kmeans' streaming, half cached", theirs / runs["half cached"][0], at_least=1.8
            )
        )
    else:
        print("not measured: flash-kmeans' streaming, which is not installed")
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
