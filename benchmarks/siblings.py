"""Bisecting k-means against scikit-learn, and k-medoids against the `kmedoids` package's FasterPAM.

    scripts/bench siblings [bisecting] [kmedoids] [memory] [--pmed DIR] [--seed N] [--count N]

DIR holds OR-Library p-median problems as .npz files of `D`, `k` and `optimum`.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
lazy from kmedoids import fasterpam
lazy from sklearn.cluster import BisectingKMeans
lazy from sklearn.metrics import pairwise_distances

import clio_ml as cm
from benchmarks.harness import header, machine, row, seconds, target
from benchmarks.workloads import KINDS, blobs, generated
from clio_client.contract.blocks import Array

Fit = Callable[[int], float]  # from a seed to the objective
SEEDS = range(3)


def drawn(seed: int, count: int, most_rows: int, most_values: float) -> Iterator[tuple[str, Array, int]]:
    """Rows, widths and k evenly in their logarithms; every third workload is float64."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        dims = round(2 ** rng.uniform(1, 10))
        n = round(2 ** rng.uniform(8, np.log2(min(most_rows, most_values / dims))))
        k, kind = round(2 ** rng.uniform(1, np.log2(min(n / 16, 256)))), KINDS[(seed + number) % len(KINDS)]
        rows = generated(kind, n, dims, k, int(rng.integers(2**31))).astype("f4" if number % 3 else "f8")
        yield f"{kind}, {n:,} x {dims} {rows.dtype}, k={k}", rows, k


def compared(name: str, ours: Fit, *peers: Fit) -> tuple[float, float]:
    """Our speed and objective, as multiples of the fastest peer's. Each is taken over the same seeds."""

    def run(fit: Fit, seed: int) -> tuple[float, float]:
        found: list[float] = []
        return seconds(lambda: found.append(fit(seed))), found[0]

    run(ours, 0)
    peer = min(peers, key=lambda fit: run(fit, 0)[0])
    runs = np.array([[run(fit, seed) for fit in (ours, peer)] for seed in SEEDS])
    (mine, theirs), (objective, rival) = np.median(runs[:, :, 0], axis=0), runs[:, :, 1].mean(axis=0)
    row(name, mine * 1e3, theirs * 1e3, theirs / mine, f"{objective / rival:.4f}")
    return theirs / mine, objective / rival


def judged(what: str, results: list[tuple[float, float]], allowance: float) -> list[bool]:
    speeds, objectives = zip(*results, strict=True)
    return [
        target(f"{what}: speed-up, geometric mean", statistics.geometric_mean(speeds), at_least=2),
        target(f"{what}: speed-up, least", min(speeds), at_least=2),
        target(
            f"{what}: objective above the peer's, most, %", 100 * (max(objectives) - 1), at_most=allowance
        ),
    ]


def bisecting(seed: int, count: int) -> list[bool]:
    def ours(rows: Array, k: int, seed: int) -> float:
        return cm.fit_bisecting_kmeans(rows, k, seed=seed, labels=True).objective

    def theirs(rows: Array, k: int, seed: int) -> float:
        return float(BisectingKMeans(k, random_state=seed).fit(rows).inertia_)

    header("bisecting k-means", "ours, ms", "scikit-learn, ms", "speed-up", "objective / theirs")
    workloads = drawn(seed, count, 2_000_000, 2e7)
    results = [compared(name, partial(ours, *given), partial(theirs, *given)) for name, *given in workloads]
    return judged("bisecting", results, 1e-3)  # their float32 sum is no more exact than that


def kmedoids(seed: int, count: int) -> list[bool]:
    def ours(rows: Array, k: int, metric: str, seed: int) -> float:
        return cm.fit_kmedoids(rows, k, metric=metric, seed=seed, labels=True).objective

    def theirs(rows: Array, k: int, metric: str, cores: int, seed: int) -> float:
        return float(
            fasterpam(pairwise_distances(rows, metric=metric), k, random_state=seed, n_cpu=cores).loss
        )

    header("k-medoids from rows", "ours, ms", "matrix and FasterPAM, ms", "speed-up", "loss / theirs")
    results = []
    for number, (name, rows, k) in enumerate(drawn(seed, count, 10_000, 3e6)):
        metric = ("euclidean", "cosine", "euclidean", "cityblock", "euclidean")[number % 5]
        peers = (partial(theirs, rows, k, metric, cores) for cores in (1, -1))
        results.append(compared(f"{name}, {metric}", partial(ours, rows, k, metric), *peers))
    return judged("k-medoids", results, 0.5)


def pmed(folder: Path) -> list[bool]:
    header("p-median, 20 seeds", "our gap, %", "FasterPAM's gap, %", "ours, ms", "FasterPAM, ms")
    gaps = []
    for path in sorted(folder.glob("*.npz")):
        problem = np.load(path)
        matrix, k, optimum = problem["D"].astype(np.float64), int(problem["k"]), float(problem["optimum"])
        fits = (
            lambda seed, m=matrix, k=k: cm.fit_kmedoids(m, k, metric="precomputed", seed=seed).objective,
            lambda seed, m=matrix, k=k: fasterpam(m, k, random_state=seed).loss,
        )
        gaps.append([100 * (statistics.mean(map(fit, range(20))) / optimum - 1) for fit in fits])
        row(
            f"{path.stem}, {len(matrix)} rows, k={k}",
            *gaps[-1],
            *(seconds(partial(fit, 0)) * 1e3 for fit in fits),
        )
    mine, theirs = np.mean(gaps, axis=0)
    return [target("mean gap to the optimum, %", mine, at_most=round(theirs, 3))]


def _million() -> tuple[float, float]:
    rows = blobs(1_000_000, 16, 50)
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=cm.ClioWarning):
        cm.fit_kmedoids(rows, 50, seed=0, labels=True)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory() -> list[bool]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        elapsed, peak = pool.submit(_million).result()
    print(f"\nk-medoids, 1,000,000 x 16, k=50, in a new process: {elapsed:.2f} s")
    return [target("peak memory of that process, MiB", peak, at_most=1024)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["memory", "bisecting", "kmedoids"])
    parser.add_argument("--pmed", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="draws the workloads")
    parser.add_argument("--count", type=int, default=16)
    given = parser.parse_args()
    parts = {part.__name__: partial(part, given.seed, given.count) for part in (bisecting, kmedoids)}
    print(machine())
    met = [each for name in given.parts for each in {**parts, "memory": memory}[name]()]
    return int(not all(met + (pmed(given.pmed) if given.pmed else [])))


if __name__ == "__main__":
    raise SystemExit(main())
