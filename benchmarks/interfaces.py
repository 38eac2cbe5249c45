"""Each feature through each interface, on a small and a large input, as its speed over the fastest peer's.

The clients fit a registered dataset, but send the rows of a prediction or an update. The command is a
whole process, from a .npy file to tables. Its peer is a script that does the same with scikit-learn.
"""

import argparse
import asyncio
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from sklearn import cluster
from sklearn.metrics import pairwise_distances, silhouette_score
from sklearn.mixture import GaussianMixture
lazy import faiss
lazy from bkmeans import BKMeans
lazy from kmedoids import fasterpam
lazy from skfuzzy.cluster import cmeans

import clio_ml as cm
from benchmarks.harness import Run, fastest, header, machine, race, row
from benchmarks.metrics import documents, spherical
from benchmarks.peers import lloyd_peers, print_peers
from benchmarks.siblings import balanced_peers
from benchmarks.workloads import blobs
from clio_client import (
    AsyncKMeansClient,
    BalancedParams,
    BisectingParams,
    FuzzyParams,
    GaussianMixtureParams,
    KMeansClient,
    KMeansParams,
    KMedoidsParams,
    SilhouetteParams,
)
from clio_client.contract.options import Params
from clio_client.contract.params import STARTS
from clio_ml import estimators
from tests.serving import ServerProcess

SIZES = {"small": (3000, 12, 8), "large": (200_000, 48, 100)}
ITERS = 10
WAYS = ("clio_ml", "estimator", "client", "async client")
PEER_SCRIPT = """
import sys, numpy, pandas, sklearn.cluster
rows = numpy.load(sys.argv[1])
model = sklearn.cluster.KMeans(int(sys.argv[2]), max_iter={iters}, tol=0, random_state=0).fit(rows)
distance = numpy.linalg.norm(rows - model.cluster_centers_[model.labels_], axis=1)
pandas.DataFrame({{"cluster_index": model.labels_, "distance": distance}}).to_csv(sys.argv[3], index=False)
"""


@dataclass
class Feature:
    name: str
    rows: Any
    params: Params | None  # None: only an estimator has it
    estimator: Any = None
    peers: dict[str, Run] = field(default_factory=dict)
    weights: Any = None


def features(n: int, dims: int, k: int, seed: int) -> Iterator[Feature]:
    rows = blobs(n, dims, 2 * k, 0.7, seed)
    same = {"n_init": 1, "max_iter": ITERS, "tol": 0, "random_state": 0}

    def from_start(name: str, data: Any, metric: str = "euclidean", weights: Any = None) -> Feature:
        start = data[:k].toarray() if scipy.sparse.issparse(data) else data[:k]
        if metric != "euclidean":
            peers = spherical(data, start, ITERS) if metric == "cosine" else {}
        elif weights is None and not scipy.sparse.issparse(data):
            peers = lloyd_peers(data, start, ITERS)
        else:
            peers = {"scikit-learn": partial(cluster.KMeans(k, init=start, **same).fit, data, None, weights)}
        estimator = estimators.KMeans(k, init=start, metric=metric, **same)
        return Feature(
            name, data, KMeansParams(k, ITERS, 256, start, metric=metric), estimator, peers, weights
        )

    yield from_start("Euclidean", rows)
    yield from_start("float64", rows.astype(np.float64))
    yield from_start("weights", rows, weights=np.random.default_rng(seed).exponential(size=n))
    yield from_start("sparse", documents(n // 4, 20_000, dims, k, np.float32, seed))
    for metric in ("cosine", "cityblock", "kl", "itakura_saito"):
        yield from_start(metric, np.exp(rows) if metric in ("kl", "itakura_saito") else rows, metric)
    for init in STARTS[1:]:
        # A start that no peer has is set beside the one that they would use instead.
        theirs = "random" if init in ("random", "uniform") else "k-means++"
        peers = {f"scikit-learn {theirs}": partial(cluster.KMeans(k, init=theirs, **same).fit, rows)}
        estimator = estimators.KMeans(k, init=theirs, **same) if init in ("random", "kmeans++") else None
        yield Feature(f"start: {init}", rows, KMeansParams(k, ITERS, init=init, seed=0), estimator, peers)

    some, few = rows[:20_000], rows[:5000]
    refined = KMeansParams(k, 300, init="kmeans++", seed=0, tol=1e-4, refine=True)
    peers = {"bkmeans": lambda: BKMeans(n_clusters=k, random_state=0).fit(some)}
    yield Feature("refine", some, refined, estimators.KMeans(k, refine=True, random_state=0), peers)
    peers = {"scikit-learn": partial(cluster.BisectingKMeans(k, random_state=0).fit, rows)}
    yield Feature(
        "bisecting", rows, BisectingParams(k, seed=0), estimators.BisectingKMeans(k, random_state=0), peers
    )
    peers = {"FasterPAM": lambda: fasterpam(pairwise_distances(few), k, random_state=0)}
    yield Feature("k-medoids", few, KMedoidsParams(k, seed=0), estimators.KMedoids(k, random_state=0), peers)
    matrix = pairwise_distances(few[: n // 10])
    yield Feature(
        "k-medoids, precomputed",
        matrix,
        KMedoidsParams(k, "precomputed", seed=0),
        estimators.KMedoids(k, metric="precomputed", random_state=0),
        {
            f"FasterPAM, n_cpu={cores}": partial(fasterpam, matrix, k, n_cpu=cores, random_state=0)
            for cores in (1, -1)
        },
    )


def other_features(n: int, dims: int, k: int, seed: int) -> Iterator[Feature]:
    """The peers of these are slow, so the large input is cut to what they do in about a second."""
    rows = blobs(n, dims, 2 * k, 0.7, seed)
    peers = {"scikit-learn": partial(cluster.MiniBatchKMeans(k, random_state=0).fit, rows)}
    yield Feature("mini-batch", rows, None, estimators.MiniBatchKMeans(k, random_state=0), peers)

    some, few = rows[:20_000], min(k, 16)
    for covariance in "full", "diag":
        same = {"covariance_type": covariance, "max_iter": ITERS, "tol": 0, "random_state": 0}
        peers = {"scikit-learn": partial(GaussianMixture(few, **same).fit, some)}
        params = GaussianMixtureParams(few, covariance=covariance, iters=ITERS)
        yield Feature(f"mixture, {covariance}", some, params, estimators.GaussianMixture(few, **same), peers)
    peers = {"scikit-fuzzy": partial(cmeans, some.T, k, 2.0, error=0, maxiter=ITERS, seed=0)}
    yield Feature("fuzzy", some, FuzzyParams(k, iters=ITERS, init="random", seed=0), None, peers)

    labels = cm.fit_kmeans(some := rows[:12_000], k, labels=True).labels
    peers = {"scikit-learn": partial(silhouette_score, some, labels)}
    yield Feature("silhouette", some, SilhouetteParams(labels), None, peers)
    size = min(n, 6400) // few
    some = rows[: size * few].astype(np.float64)
    peers = {name: partial(peer.fit, some) for name, peer in balanced_peers(few, size, n_init=1).items()}
    yield Feature("balanced", some, BalancedParams(few, n_init=1), None, peers)


def line(name: str, ours: dict[str, Run], peers: dict[str, Run], rounds: int) -> None:
    """With no peer, the cells are milliseconds."""
    times = race(ours, peers, rounds)
    peer, theirs = fastest(times, peers) if peers else ("", 0.0)
    cells = {way: f"{theirs / times[way]:.1f}x" if peers else f"{times[way] * 1e3:.3g} ms" for way in ours}
    row(name, f"{theirs * 1e3:.4g} {peer}" if peers else "none", *(cells.get(way, "") for way in WAYS))


def fits(
    feature: Feature, client: KMeansClient, waiting: AsyncKMeansClient, runner: asyncio.Runner
) -> dict[str, Run]:
    if feature.params is None:
        return {"estimator": partial(feature.estimator.fit, feature.rows)}
    dataset = client.register(feature.rows, "bench", weights=feature.weights, replace=True)
    weighted = {} if feature.weights is None else {"sample_weight": feature.weights}
    runs = (
        partial(cm.fit, feature.rows, feature.params, weights=feature.weights),
        feature.estimator and partial(feature.estimator.fit, feature.rows, **weighted),
        partial(client.fit, dataset, feature.params),
        lambda: runner.run(waiting.fit(dataset, feature.params)),
    )
    return {way: run for way, run in zip(WAYS, runs, strict=True) if run}


def predictions(
    rows: Any, k: int, client: KMeansClient, waiting: AsyncKMeansClient, runner: asyncio.Runner
) -> tuple[dict[str, Run], dict[str, Run]]:
    ours, theirs = (
        kind.KMeans(k, init=rows[:k], n_init=1, max_iter=2).fit(rows) for kind in (estimators, cluster)
    )
    model, index = cm.Model(ours.cluster_centers_), faiss.IndexFlatL2(rows.shape[1])
    index.add(model.centers)
    runs = (
        partial(cm.predict, model, rows),
        partial(ours.predict, rows),
        partial(client.predict, model, rows),
        lambda: runner.run(waiting.predict(model, rows)),
    )
    peers = {"scikit-learn": partial(theirs.predict, rows), "faiss": partial(index.search, rows, 1)}
    return dict(zip(WAYS, runs, strict=True)), peers


def updates(
    rows: Any, k: int, client: KMeansClient, waiting: AsyncKMeansClient, runner: asyncio.Runner
) -> tuple[dict[str, Run], dict[str, Run]]:
    """One more batch for a model that has had one. The clients update a saved model."""
    first, batch = rows[: len(rows) // 2], rows[-len(rows) // 3 :]
    ours, theirs = (
        kind.MiniBatchKMeans(k, random_state=0).partial_fit(first) for kind in (estimators, cluster)
    )
    client.save_model(model := cm.partial_fit(None, first, k=k).model, "bench", replace=True)
    runs = (
        partial(cm.partial_fit, model, batch),
        partial(ours.partial_fit, batch),
        partial(client.partial_fit, "bench", batch),
        lambda: runner.run(waiting.partial_fit("bench", batch)),
    )
    return dict(zip(WAYS, runs, strict=True)), {"scikit-learn": partial(theirs.partial_fit, batch)}


def command(rows: Any, k: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "rows.npy"), rows)
        flags = f"--k {k} --iters {ITERS} --init kmeans++ --seed 0 --force --out".split()
        ours = [sys.executable, "-m", "clio_ml.cli", "kmeans", path, *flags, f"{folder}/out"]
        theirs = [sys.executable, "-c", PEER_SCRIPT.format(iters=ITERS), path, str(k), f"{folder}/theirs.csv"]
        run = partial(subprocess.run, check=True, capture_output=True)
        times = race({"ours": partial(run, ours)}, {"theirs": partial(run, theirs)}, rounds)
    print(f"\nthe command: {times['ours']:.2f} s, against {times['theirs']:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench interfaces", description=__doc__)
    parser.add_argument("sizes", nargs="*", default=list(SIZES), help="small, large, or both")
    parser.add_argument("--only", type=re.compile, default="", help="a pattern for the features' names")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    warnings.simplefilter("ignore")  # of clusters left empty
    print(machine())
    print_peers()
    with ServerProcess() as server, asyncio.Runner() as runner:
        clients = server.client(), AsyncKMeansClient(server.address), runner
        for n, dims, k in map(SIZES.__getitem__, given.sizes):
            header(f"{n:,} x {dims}, k={k}", "fastest peer, ms", *WAYS)
            for feature in chain(features(n, dims, k, given.seed), other_features(n, dims, k, given.seed)):
                if given.only.search(feature.name):
                    line(feature.name, fits(feature, *clients), feature.peers, given.rounds)
            rows = blobs(n, dims, 2 * k, 0.7, given.seed)
            for name, calls in ("predict", predictions), ("partial_fit", updates):
                if given.only.search(name):
                    line(name, *calls(rows, k, *clients), given.rounds)
            if given.only.search("command"):
                command(rows, k, given.rounds)
        runner.run(clients[1].close())


if __name__ == "__main__":
    main()
