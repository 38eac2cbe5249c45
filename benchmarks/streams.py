"""partial_fit and MiniBatchKMeans, beside scikit-learn.

scripts/bench streams [partial_fit] [minibatch] [--seed N]
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import sklearn.cluster

import clio_ml as cm
from benchmarks.harness import SETTLE_SECONDS, header, machine, row, target
from benchmarks.workloads import generated
from clio_client.contract.blocks import Array
from clio_ml.estimators import MiniBatchKMeans

BATCH = 1000
STREAMS = [
    ("blobs", 200_000, 4, 8),
    ("skewed", 100_000, 12, 30),
    ("smooth", 100_000, 32, 20),
    ("blobs", 200_000, 24, 100),
    ("low-rank", 100_000, 128, 64),
    ("blobs", 50_000, 512, 16),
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


PARTS = {part.__name__: part for part in (partial_fit, minibatch)}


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
