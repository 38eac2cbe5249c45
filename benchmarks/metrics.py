"""Cosine beside faiss' spherical mode, sparse rows beside scikit-learn, and cityblock beside our Euclidean.

Arguments: any of `cosine`, `sparse` and `cityblock`; `--seed N` for drawn workloads in place of the fixed
ones; `--only TEXT` for those whose name has it; `--matrix FILE` to add one that SciPy's `save_npz` wrote.
"""

import argparse
import statistics
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

import clio_ml as cm
from benchmarks import workloads
from benchmarks.harness import Run, fastest, header, machine, race, row, target
from benchmarks.peers import ELKAN_BOUNDS
from clio_client.contract.blocks import Array

ITERS = 20


def ours(rows: Any, start: Array, iters: int, metric: str = "euclidean") -> Run:
    return lambda: cm.fit_kmeans(rows, start, k=len(start), iters=iters, metric=metric)


def spherical(rows: Array, start: Array, iters: int) -> dict[str, Run]:
    """faiss is given unit rows, free of charge: it does not scale them itself."""
    import faiss

    rows, start = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True) for vectors in (rows, start))
    options = {"spherical": True, "max_points_per_centroid": len(rows), "min_points_per_centroid": 1}
    model = partial(faiss.Kmeans, rows.shape[1], len(start), niter=iters, **options)
    return {"faiss": lambda: model().train(rows, init_centroids=start)}


def documents(n: int, dims: int, words: int, topics: int, dtype: type, seed: int = 0) -> Any:
    """Tf-idf rows: Zipf's law, with half of each document's words from its own topic's order of them."""
    from sklearn.feature_extraction.text import TfidfTransformer

    rng = np.random.default_rng(seed)
    lengths = 1 + rng.gamma(3, words / 3, n).astype(np.int64)
    owners, vocabulary = np.repeat(np.arange(n, dtype=np.int32), lengths), min(dims, 200_000)
    ranks = (vocabulary ** rng.random(len(owners))).astype(np.int64) - 1
    ranks += rng.integers(vocabulary, size=topics)[rng.integers(topics, size=n)][owners] * (
        rng.random(len(owners)) < 0.5
    )
    columns = rng.choice(dims, vocabulary, replace=False)[ranks % vocabulary].astype(np.int32)
    counts = scipy.sparse.csr_matrix((np.ones(len(owners), dtype), (owners, columns)), (n, dims))
    return TfidfTransformer().fit_transform(counts)


def sparse_workloads(files: list[Path], seed: int) -> Iterator[tuple[str, Any, int]]:
    for path in files:
        for k in (3, 50):
            yield path.stem, lambda path=path: scipy.sparse.load_npz(path).tocsr(), k
    for name, shape, k in [
        ("articles", (20_000, 30_000, 150, 40, np.float64), 20),
        ("articles", (50_000, 50_000, 100, 300, np.float32), 128),
        ("short texts", (500_000, 20_000, 10, 50, np.float32), 8),
        ("few words", (200_000, 500, 20, 100, np.float64), 64),
        ("hashed words", (30_000, 2_000_000, 60, 30, np.float32), 10),
    ]:
        yield name, partial(documents, *shape, seed), k


def race_sparse(name: str, rows: Any, k: int, rounds: int) -> float:
    from sklearn.cluster import KMeans

    start = rows[np.random.default_rng(0).choice(rows.shape[0], k, replace=False)].toarray()
    algorithms = ["lloyd", "elkan"][: 1 + (rows.shape[0] * k <= ELKAN_BOUNDS)]
    models = {
        each: KMeans(k, init=start, n_init=1, max_iter=ITERS, tol=0, algorithm=each) for each in algorithms
    }
    times = race(
        {"ours": ours(rows, start, ITERS)}, {each: partial(models[each].fit, rows) for each in models}, rounds
    )
    peer, seconds = fastest(times, models)
    row(
        name,
        f"{rows.shape[0]:,} x {rows.shape[1]:,}",
        f"{rows.nnz:,}",
        rows.dtype,
        k,
        times["ours"],
        peer,
        seconds,
        seconds / times["ours"],
    )
    return seconds / times["ours"]


def race_dense(workload: workloads.Workload, metric: str, rounds: int) -> float:
    """Our speed-up for cosine; our slow-down for cityblock."""
    rows, start = workload.load()
    if metric == "cosine":
        rows, start = (vectors[vectors.any(axis=1)] for vectors in (rows, start))
        peers = spherical(rows, start, workload.iters)
    else:
        peers = {"euclidean": ours(rows, start, workload.iters)}
    times = race({"ours": ours(rows, start, workload.iters, metric)}, peers, rounds)
    seconds = fastest(times, peers)[1]
    ratio = seconds / times["ours"] if metric == "cosine" else times["ours"] / seconds
    row(workload.name, f"{len(rows):,} x {rows.shape[1]}", len(start), times["ours"], seconds, ratio)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["cosine", "sparse", "cityblock"])
    parser.add_argument("--seed", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="")
    parser.add_argument("--matrix", type=Path, action="append", default=[])
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # of clusters left empty
    print(machine())
    dense = workloads.fixed() if options.seed is None else workloads.drawn(options.seed, 8)
    dense = [workload for workload in dense if options.only in workload.name]
    if "cosine" in options.parts:
        header("cosine", "rows x dims", "k", "ours, s", "faiss, s", "speed-up")
        target(
            "cosine over faiss, worst",
            min(race_dense(each, "cosine", options.rounds) for each in dense),
            at_least=2.5,
        )
    if "sparse" in options.parts:
        header("sparse", "rows x dims", "non-zeros", "type", "k", "ours, s", "scikit-learn", "s", "speed-up")
        chosen = (
            each for each in sparse_workloads(options.matrix, options.seed or 0) if options.only in each[0]
        )
        target(
            "sparse over scikit-learn, worst",
            min(race_sparse(name, make(), k, options.rounds) for name, make, k in chosen),
            at_least=2,
        )
    if "cityblock" in options.parts:
        header("cityblock", "rows x dims", "k", "cityblock, s", "Euclidean, s", "times as long")
        ratios = [race_dense(each, "cityblock", options.rounds) for each in dense]
        target("cityblock over Euclidean, geometric mean", statistics.geometric_mean(ratios), at_most=4)
        target("cityblock over Euclidean, worst", max(ratios), at_most=4)


if __name__ == "__main__":
    main()
