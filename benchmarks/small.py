"""Fits of 150 to 5,000 rows in process, through each interface, beside the fastest peer."""

import argparse
import statistics
import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np

import clio_ml as cm
from benchmarks.harness import fastest, header, machine, race, row, target
from benchmarks.peers import lloyd_peers, print_peers
from benchmarks.workloads import KINDS, Workload, generated
from clio_ml.estimators import KMeans

WAYS = "fit", "fit_kmeans", "KMeans"
ROWS, DIMS, CENTROIDS = (150, 5000), (1, 256), (2, 90)


def drawn(seed: int, count: int) -> Iterator[Workload]:
    """Each size is even in its logarithm."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        rows, dims, k = (round(np.exp(rng.uniform(*np.log(ends)))) for ends in (ROWS, DIMS, CENTROIDS))
        kind, k = KINDS[number % len(KINDS)], min(k, rows // 4)
        make = partial(generated, kind, rows, dims, k, int(rng.integers(2**31)))
        yield Workload(kind, make, k, int(rng.choice([5, 10, 20])))


def measure(workload: Workload, rounds: int) -> list[float]:
    (rows, start), k, iters = workload.load(), workload.k, workload.iters
    runs = (
        partial(cm.fit, rows, cm.KMeansParams(k, iters, init_centroids=start)),
        partial(cm.fit_kmeans, rows, start, iters=iters),
        lambda: KMeans(k, init=start, n_init=1, max_iter=iters, tol=0).fit(rows),
    )
    peers = lloyd_peers(rows, start, iters)
    times = race(dict(zip(WAYS, runs, strict=True)), peers, rounds)
    peer, theirs = fastest(times, peers)
    ratios = [theirs / times[way] for way in WAYS]
    row(
        workload.name, f"{len(rows):,} x {rows.shape[1]}, {k}, {iters}", f"{theirs * 1e3:.3g} {peer}", *ratios
    )
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench small", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=24, help="how many workloads to draw")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    warnings.simplefilter("ignore")  # of clusters left empty
    cm.init(device="cpu")
    print(machine())
    print_peers()
    header("workload", "rows x dims, k, iterations", "fastest peer, ms", *WAYS)
    lines = [measure(workload, given.rounds) for workload in drawn(given.seed, given.count)]
    print()
    for way, ratios in zip(WAYS, zip(*lines, strict=True), strict=True):
        target(f"{way}, worst (the mean is {statistics.geometric_mean(ratios):.2f})", min(ratios), at_least=1)


if __name__ == "__main__":
    main()
