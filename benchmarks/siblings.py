"""Bisecting k-means, k-medoids, balanced k-means and the silhouette, beside their peers.

    scripts/bench siblings [memory] [bisecting] [kmedoids] [balanced] [large] [silhouette]
                           [--pmed DIR] [--seed N] [--count N]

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
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
lazy from k_means_constrained import KMeansConstrained
lazy from kmedoids import fasterpam
lazy from scipy.optimize import linear_sum_assignment
lazy from scipy.spatial.distance import cdist
lazy from sklearn.cluster import BisectingKMeans
lazy from sklearn.metrics import pairwise_distances, silhouette_score

import clio_ml as cm
from benchmarks.harness import header, machine, name_missing, row, seconds, target
from benchmarks.streams import timed, workloads
from benchmarks.workloads import KINDS, blobs, generated
from clio_client.contract.blocks import Array

Fit = Callable[[int], Any]  # from a seed to an answer
SEEDS = range(3)
MOST_ASSIGNED = 3000  # rows for SciPy's optimal assignment
BALANCED = [
    ("blobs", 1500, 8, 6),
    ("smooth", 2000, 16, 10),
    ("low-rank", 2400, 32, 16),
    ("skewed", 2000, 4, 12),
    ("smooth", 8000, 12, 25),
]
SILHOUETTES = [
    ("blobs", 12_000, 2, 10),
    ("skewed", 12_000, 16, 1000),
    ("blobs", 12_000, 64, 20),
    ("noise", 8000, 512, 10),
]


def drawn(seed: int, count: int, most_rows: int, most_values: float) -> Iterator[tuple[str, Array, int]]:
    """Rows, widths and k evenly in their logarithms; every third workload is float64."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        dims = round(2 ** rng.uniform(1, 10))
        n = round(2 ** rng.uniform(8, np.log2(min(most_rows, most_values / dims))))
        k, kind = round(2 ** rng.uniform(1, np.log2(min(n / 16, 256)))), KINDS[(seed + number) % len(KINDS)]
        rows = generated(kind, n, dims, k, int(rng.integers(2**31))).astype("f4" if number % 3 else "f8")
        yield f"{kind}, {n:,} x {dims} {rows.dtype}, k={k}", rows, k


def compared(
    name: str, ours: Fit, *peers: Fit, objective_of: Callable[[Any], float] = float
) -> tuple[float, float]:
    """Our speed and objective, as multiples of the fastest peer's. Each is taken over the same seeds."""

    def run(fit: Fit, seed: int) -> tuple[float, float]:
        found: list[Any] = []
        return seconds(lambda: found.append(fit(seed))), objective_of(found[0])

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
    def ours(rows: Array, k: int, metric: str, seed: int) -> Any:
        return cm.fit_kmedoids(rows, k, metric=metric, seed=seed, labels=True).medoids

    def theirs(rows: Array, k: int, metric: str, cores: int, seed: int) -> Any:
        return fasterpam(pairwise_distances(rows, metric=metric), k, random_state=seed, n_cpu=cores).medoids

    def loss(rows: Array, metric: str, medoids: Array) -> float:
        """In float64 for both sides: far from the origin, the peer's float32 matrix understates its loss."""
        return float(
            cdist(rows.astype(np.float64), rows[medoids].astype(np.float64), metric).min(axis=1).sum()
        )

    header("k-medoids from rows", "ours, ms", "matrix and FasterPAM, ms", "speed-up", "loss / theirs")
    results = []
    for number, (name, rows, k) in enumerate(drawn(seed, count, 10_000, 3e6)):
        metric = ("euclidean", "cosine", "euclidean", "cityblock", "euclidean")[number % 5]
        peers = (partial(theirs, rows, k, metric, cores) for cores in (1, -1))
        results.append(
            compared(
                f"{name}, {metric}",
                partial(ours, rows, k, metric),
                *peers,
                objective_of=partial(loss, rows, metric),
            )
        )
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


def balanced_peers(k: int, size: int, **options: Any) -> dict[str, Any]:
    """k-means-constrained has no wheel for our Python, so `scripts/bench` does not install it."""
    if not find_spec("k_means_constrained"):
        name_missing("k-means-constrained")
        return {}
    return {"k-means-constrained": KMeansConstrained(k, size, size, random_state=0, n_jobs=-1, **options)}


def balanced(seed: int, _: int) -> list[bool]:
    if not balanced_peers(2, 1):
        return []
    header(
        "workload",
        "k-means-constrained, s",
        "ours, s",
        "speed",
        "objective over theirs",
        "over the best labels",
    )
    speeds, objectives, gaps = [], [], []
    for name, rows, k in workloads(BALANCED, seed, np.float64):
        rows = rows[: (size := len(rows) // k) * k]
        cm.fit_balanced_kmeans(rows, k, n_init=2)
        (peer,) = balanced_peers(k, size).values()
        slow, theirs = timed(partial(peer.fit, rows))
        fast, ours = timed(partial(cm.fit_balanced_kmeans, rows, k, labels=True))
        speeds.append(slow / fast)
        objectives.append(ours.objective / theirs.inertia_)
        gap = "-"
        if len(rows) <= MOST_ASSIGNED:
            places = cdist(rows, ours.centers, "sqeuclidean").repeat(size, axis=1)
            gaps.append(ours.objective / places[linear_sum_assignment(places)].sum())
            gap = f"{gaps[-1]:.6f}"
        row(name, slow, fast, speeds[-1], f"{objectives[-1]:.4f}", gap)
    return [
        target("balanced, times k-means-constrained's speed", statistics.geometric_mean(speeds), at_least=20),
        target("worst objective over theirs, %", 100 * max(objectives) - 100, at_most=0),
        target("worst objective over the best labels', %", 100 * max(gaps) - 100, at_most=0.1),
    ]


def large(seed: int, _: int) -> list[bool]:
    rows, k = blobs(1_000_000, 128, 1000, seed=seed), 1024
    cm.fit_kmeans(rows[:20_000], 128)
    cm.fit_balanced_kmeans(rows[:20_000], 128, iters=1, n_init=1)
    header("1,000,000 x 128, k=1,024", "seconds", "iterations", "objective", "sizes")
    times = []
    for name, fit in (("plain", cm.fit_kmeans), ("balanced", cm.fit_balanced_kmeans)):
        taken, result = timed(partial(fit, rows, k))
        times.append(taken)
        row(
            name,
            taken,
            result.iterations,
            f"{result.objective:.5g}",
            f"{result.counts.min()} to {result.counts.max()}",
        )
    return [target("balanced, times the plain fit's time", times[1] / times[0], at_most=4)]


def silhouette(seed: int, _: int) -> list[bool]:
    header("workload", "type", "scikit-learn, s", "ours, s", "speed", "difference")
    speeds, differences = [], []
    for dtype in (np.float64, np.float32):
        for name, rows, k in workloads(SILHOUETTES, seed, dtype):
            labels = cm.fit_kmeans(rows, k, iters=2, labels=True).labels
            cm.silhouette(rows[:500], np.arange(500) % 2)
            (slow, theirs), (fast, ours) = (
                timed(partial(f, rows, labels)) for f in (silhouette_score, cm.silhouette)
            )
            speeds.append(slow / fast)
            differences += [abs(ours - theirs)] if dtype is np.float64 else []
            row(name, rows.dtype, slow, fast, speeds[-1], float(abs(ours - theirs)))
    return [
        target("silhouette, times scikit-learn's speed", statistics.geometric_mean(speeds), at_least=5),
        target("largest difference on float64", max(differences), at_most=1e-6),
    ]


def _million() -> tuple[float, float]:
    rows = blobs(1_000_000, 16, 50)
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=cm.ClioWarning):
        cm.fit_kmedoids(rows, 50, seed=0, labels=True)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory(*_: int) -> list[bool]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        elapsed, peak = pool.submit(_million).result()
    print(f"\nk-medoids, 1,000,000 x 16, k=50, in a new process: {elapsed:.2f} s")
    return [target("peak memory of that process, MiB", peak, at_most=1024)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {part.__name__: part for part in (memory, bisecting, kmedoids, balanced, large, silhouette)}
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--pmed", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="draws the workloads")
    parser.add_argument("--count", type=int, default=16)
    given = parser.parse_args()
    print(machine())
    met = [each for name in given.parts for each in parts[name](given.seed, given.count)]
    return int(not all(met + (pmed(given.pmed) if given.pmed else [])))


if __name__ == "__main__":
    raise SystemExit(main())
