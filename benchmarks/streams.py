"""partial_fit, MiniBatchKMeans, balanced k-means and the silhouette, beside their peers.

scripts/bench streams [partial_fit] [minibatch] [balanced] [large] [silhouette] [--seed N]
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import sklearn.cluster
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from sklearn.metrics import silhouette_score

import clio_ml as cm
from benchmarks.harness import SETTLE_SECONDS, header, machine, name_missing, row, target
from benchmarks.workloads import blobs, generated
from clio_client.contract.blocks import Array
from clio_ml.estimators import MiniBatchKMeans

BATCH = 1000
MOST_ASSIGNED = 3000  # rows for SciPy's optimal assignment
STREAMS = [
    ("blobs", 200_000, 4, 8),
    ("skewed", 100_000, 12, 30),
    ("smooth", 100_000, 32, 20),
    ("blobs", 200_000, 24, 100),
    ("low-rank", 100_000, 128, 64),
    ("blobs", 50_000, 512, 16),
]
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


def timed[T](run: Callable[[], T]) -> tuple[float, T]:
    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result


def workloads(
    shapes: list[tuple[str, int, int, int]], seed: int, dtype: type
) -> Iterator[tuple[str, Array, int]]:
    for number, (kind, n, dims, k) in enumerate(shapes):
        yield f"{kind}, {n:,} x {dims}, k={k}", generated(kind, n, dims, k, seed + number).astype(dtype), k


def objective(rows: Array, centers: Array) -> float:
    return float((cm.predict(centers, rows).distances ** 2).sum())


def by_estimator(kind: Any, rows: Array, k: int, **options: Any) -> Array:
    estimator = kind(k, random_state=0, **options)
    for start in range(0, len(rows), BATCH):
        estimator.partial_fit(rows[start : start + BATCH])
    return estimator.cluster_centers_


def by_function(rows: Array, k: int) -> Array:
    model = None
    for start in range(0, len(rows), BATCH):
        model = cm.partial_fit(model, rows[start : start + BATCH], k=k)
    return model.centers


def partial_fit(seed: int) -> None:
    """Objectives are of all the rows, as multiples of a full fit's."""
    theirs = sklearn.cluster.MiniBatchKMeans
    header(
        "workload",
        "scikit-learn, s",
        "without labels",
        "estimator",
        "function",
        "their objective",
        "estimator's",
        "function's",
    )
    speeds, over_full, over_theirs = [], [], []
    for name, rows, k in workloads(STREAMS, seed, np.float32):
        runs = [partial(by_estimator, theirs), partial(by_estimator, theirs, compute_labels=False)]
        runs += [partial(by_estimator, MiniBatchKMeans), by_function]
        for run in runs:
            run(rows[: 3 * BATCH], k)
        times, centers = zip(*(timed(partial(run, rows, k)) for run in runs), strict=True)
        full = cm.fit_kmeans(rows, k).objective
        peer, _, *ours = (objective(rows, each) / full for each in centers)
        row(name, *times, *(f"{each:.3f}" for each in (peer, *ours)))
        speeds.append((times[0] / times[2], times[0] / times[3]))
        over_full.append(max(ours))
        over_theirs.append(max(ours) / peer)
    for what, ratios in zip(
        ("MiniBatchKMeans.partial_fit", "cm.partial_fit"), zip(*speeds, strict=True), strict=True
    ):
        target(f"{what}, times scikit-learn's speed", statistics.geometric_mean(ratios), at_least=3)
    target("worst objective over scikit-learn's, %", 100 * max(over_theirs) - 100, at_most=0)
    target("worst objective over a full fit's, %", 100 * max(over_full) - 100, at_most=1)


def minibatch(seed: int) -> None:
    header("workload", "scikit-learn, s", "ours, s", "speed", "objective over theirs")
    speeds, objectives = [], []
    for name, rows, k in workloads(STREAMS, seed, np.float32):
        kinds = sklearn.cluster.MiniBatchKMeans, MiniBatchKMeans
        kinds[0](k).fit(rows[:BATCH])
        kinds[1](k).fit(rows)
        (slow, theirs), (fast, ours) = (timed(partial(kind(k, random_state=0).fit, rows)) for kind in kinds)
        speeds.append(slow / fast)
        objectives.append(ours.inertia_ / objective(rows, theirs.cluster_centers_))
        row(name, slow, fast, speeds[-1], f"{objectives[-1]:.3f}")
    target("MiniBatchKMeans.fit, times scikit-learn's speed", statistics.geometric_mean(speeds), at_least=3)
    target("worst objective over scikit-learn's, %", 100 * max(objectives) - 100, at_most=0)


def balanced(seed: int) -> None:
    try:
        from k_means_constrained import KMeansConstrained
    except ImportError:
        return name_missing("k-means-constrained")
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
        slow, theirs = timed(partial(KMeansConstrained(k, size, size, random_state=0, n_jobs=-1).fit, rows))
        fast, ours = timed(partial(cm.fit_balanced_kmeans, rows, k, labels=True))
        speeds.append(slow / fast)
        objectives.append(ours.objective / theirs.inertia_)
        gap = "-"
        if len(rows) <= MOST_ASSIGNED:
            places = cdist(rows, ours.centers, "sqeuclidean").repeat(size, axis=1)
            gaps.append(ours.objective / places[linear_sum_assignment(places)].sum())
            gap = f"{gaps[-1]:.6f}"
        row(name, slow, fast, speeds[-1], f"{objectives[-1]:.4f}", gap)
    target("balanced, times k-means-constrained's speed", statistics.geometric_mean(speeds), at_least=20)
    target("worst objective over theirs, %", 100 * max(objectives) - 100, at_most=0)
    target("worst objective over the best labels', %", 100 * max(gaps) - 100, at_most=0.1)


def large(seed: int) -> None:
    rows, k = blobs(1_000_000, 128, 1000, seed=seed), 1024
    cm.fit_kmeans(rows[:20_000], 128)
    cm.fit_balanced_kmeans(rows[:20_000], 128, iters=1, n_init=1)
    header("1,000,000 x 128, k=1,024", "seconds", "iterations", "objective", "sizes")
    times = []
    for name, fit in (("plain", cm.fit_kmeans), ("balanced", cm.fit_balanced_kmeans)):
        seconds, result = timed(partial(fit, rows, k))
        times.append(seconds)
        row(
            name,
            seconds,
            result.iterations,
            f"{result.objective:.5g}",
            f"{result.counts.min()} to {result.counts.max()}",
        )
    target("balanced, times the plain fit's time", times[1] / times[0], at_most=4)


def silhouette(seed: int) -> None:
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
    target("silhouette, times scikit-learn's speed", statistics.geometric_mean(speeds), at_least=5)
    target("largest difference on float64", max(differences), at_most=1e-6)


PARTS = {part.__name__: part for part in (partial_fit, minibatch, balanced, large, silhouette)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(PARTS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(machine())
    for name in arguments.parts or PARTS:
        PARTS[name](arguments.seed)


if __name__ == "__main__":
    main()
