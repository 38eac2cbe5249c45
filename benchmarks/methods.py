"""Seeding, the default estimator and refinement, beside scikit-learn and bkmeans.

scripts/bench methods [seeding] [estimator] [fitted] [refine] [--sipu FOLDER]
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import cluster, datasets
lazy from bkmeans import BKMeans

from benchmarks import sipu
from benchmarks.harness import SETTLE_SECONDS, header, machine, race, row, target
from benchmarks.workloads import generated
from chimod_server.modules.ml_kmeans import first_centroids, metric_for
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.resources import Resources
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import finish
from clio_client.contract.blocks import Array
from clio_ml.estimators import KMeans

SHAPES = [  # kind, rows, dims, k
    ("blobs", 5000, 2, 15),
    ("skewed", 20_000, 16, 26),
    ("smooth", 5000, 128, 64),
    ("noise", 2000, 2048, 20),
    ("blobs", 100_000, 3, 200),
    ("low-rank", 20_000, 784, 10),
    ("blobs", 100_000, 32, 50),
    ("blobs", 1_000_000, 8, 8),
]


def workloads(seed: int) -> Iterator[tuple[str, Array, int]]:
    sets = [("iris", datasets.load_iris().data, 3), ("digits", datasets.load_digits().data, 10)]
    sets += [(kind, generated(kind, n, dims, k, seed + n + dims), k) for kind, n, dims, k in SHAPES]
    for name, rows, k in sets:
        for dtype in ("float32", "float64"):
            yield (
                f"{name} {len(rows):,} x {rows.shape[1]}, k={k}, {dtype}",
                np.ascontiguousarray(rows, dtype),
                k,
            )


def _seeds(rows: Array, k: int) -> Array:
    resources = Resources()
    with closing(Shard(ArraySource(rows, None, resources), resources)) as shard:
        return finish(first_centroids(shard, metric_for("euclidean"), "kmeans++", k, 0))


def seeding(options: argparse.Namespace) -> bool:
    header("k-means++ alone", "scikit-learn, ms", "clio, ms", "ratio")
    ratios = []
    for name, rows, k in workloads(options.seed):
        peer = partial(cluster.kmeans_plusplus, rows, k, random_state=0)
        times = race({"ours": partial(_seeds, rows, k)}, {"peer": peer}, rounds=1)
        ratios.append(times["peer"] / times["ours"])
        row(name, times["peer"] * 1e3, times["ours"] * 1e3, ratios[-1])
    return target("seeding, the least ratio", min(ratios), at_least=2)


def _fits(make: Callable[..., Any], rows: Array, seeds: int) -> tuple[float, list[Any]]:
    """The mean seconds of a fit over the seeds, after one to warm up, and the fitted estimators."""
    time.sleep(SETTLE_SECONDS)
    make(random_state=seeds).fit(rows)
    start = time.perf_counter()
    fitted = [make(random_state=seed).fit(rows) for seed in range(seeds)]
    return (time.perf_counter() - start) / seeds, fitted


def estimator(options: argparse.Namespace) -> bool:
    header("default fit", "seeds", "scikit-learn, ms", "clio, ms", "ratio", "objective, clio / scikit-learn")
    ratios, objectives = [], []
    for name, rows, k in workloads(options.seed):
        seeds = int(np.clip(3e8 / (len(rows) * (rows.shape[1] + 30) * k), 3, 100))
        kinds = partial(cluster.KMeans, k), partial(KMeans, k)
        # Fits this short are soon over, so a change in the machine's pace could fall on one side alone.
        rounds = [[_fits(kind, rows, seeds) for kind in kinds] for _ in range(5 if seeds == 100 else 1)]
        theirs, ours = (statistics.median(each[side][0] for each in rounds) for side in (0, 1))
        (_, peers), (_, mine) = rounds[0]
        ratios.append(theirs / ours)
        objectives.append(sum(fit.inertia_ for fit in mine) / sum(fit.inertia_ for fit in peers))
        row(name, seeds, theirs * 1e3, ours * 1e3, ratios[-1], f"{objectives[-1]:.4f}")
    return all(
        [
            target("default fit, geometric mean ratio", statistics.geometric_mean(ratios), at_least=2.5),
            target("default fit, the least ratio", min(ratios), at_least=2.5),
            target("objective, geometric mean ratio", statistics.geometric_mean(objectives), at_most=1),
        ]
    )


def fitted(options: argparse.Namespace) -> bool:
    methods = ("predict", "score", "transform")
    header("scikit-learn's time over clio's", *methods)
    least = np.inf
    for name, rows, k in workloads(options.seed):
        ours, peer = (kind(k, init=rows[:k], max_iter=1).fit(rows) for kind in (KMeans, cluster.KMeans))
        calls = [[partial(getattr(each, method), rows) for each in (ours, peer)] for method in methods]
        times = [race({"ours": mine}, {"peer": theirs}, rounds=1) for mine, theirs in calls]
        row(name, *(ratios := [each["peer"] / each["ours"] for each in times]))
        least = min(least, *ratios)
    return target("a fitted estimator, the least ratio", least, at_least=1)


def refine(options: argparse.Namespace) -> bool:
    header(
        "every cluster found", "seeds", "scikit-learn", "bkmeans", "clio", "bkmeans, ms", "clio, ms", "ratio"
    )
    misses, ratios = 0, []
    for name, rows, true in [*(sipu.stored(options.sipu) if options.sipu else ()), *sipu.drawn(options.seed)]:
        seeds, kinds = (
            10 if len(rows) < 50_000 else 2,
            (cluster.KMeans, BKMeans, partial(KMeans, refine=True)),
        )
        times, fits = zip(
            *(_fits(partial(kind, n_clusters=len(true)), rows, seeds) for kind in kinds), strict=True
        )
        found = [sum(not sipu.missed(fit.cluster_centers_, true) for fit in each) for each in fits]
        misses += seeds - found[2]
        ratios.append(times[1] / times[2])
        row(name, seeds, *found, times[1] * 1e3, times[2] * 1e3, ratios[-1])
    met = target("runs that missed a cluster", misses, at_most=0)
    return target("bkmeans' time over ours, the least ratio", min(ratios), at_least=2) and met


def main() -> bool:
    parts = {part.__name__: part for part in (seeding, estimator, fitted, refine)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--sipu", type=Path, help="a folder of SIPU sets, as .npz files with X and centroids")
    parser.add_argument("--seed", type=int, default=0, help="of the generated data")
    options = parser.parse_args()
    print(machine())
    return all([parts[name](options) for name in options.parts or parts])  # noqa: C419 - run every part


if __name__ == "__main__":
    sys.exit(not main())
