"""The call with only k, and the quick starts, beside each peer at its own defaults.

scripts/bench defaults [fits] [tree] [sampled] [sipu] [ivf] [chart] [--seed N] [--sipu FOLDER]

Every side labels every row. Each objective is measured exactly, from the centroids that the side returns.
"""

import argparse
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np
from huggingface_hub import hf_hub_download
from matplotlib.figure import Figure
from safetensors import safe_open
from sklearn.datasets import load_sample_images

import clio_ml as cm
from benchmarks import sipu as known
from benchmarks import workloads
from benchmarks.default_peers import estimator, with_faiss, with_superkmeans
from benchmarks.harness import SETTLE_SECONDS, header, machine, name_missing, row, target
from benchmarks.peers import FAISS_PRUNED_DIMS, print_peers
from benchmarks.second_python import Elsewhere, elsewhere
from clio_client.contract.blocks import Array

PICTURE = Path(__file__).parent.parent / "docs" / "defaults.png"
LARGE_K = 256
# Rows x k x (dims + 30) beyond which a peer's default takes minutes, and is left out unless --patient.
SKLEARN_WORK, FAISS_WORK = 1.3e10, 6e10
SEED_SECONDS, MOST_SEEDS = 0.4, 9  # a side that is quick is run with several seeds
QUERIES, NEIGHBOURS, SHARE = 1000, 10, 0.02

type Side = Callable[[int], Callable[[], Array] | None]  # from a seed to a run; None if the peer is missing


class Case(NamedTuple):
    name: str
    make: Callable[[], Array]
    k: int


class Outcome(NamedTuple):
    seconds: float  # the median over the seeds
    objective: float  # likewise
    centroids: list[Array]


def _tokens(model: str, tensor: str, step: int = 1) -> Array:
    with safe_open(hf_hub_download(model, "model.safetensors"), "np") as tensors:
        return tensors.get_tensor(tensor)[::step]


def _flower(side: int, count: int) -> Array:
    windows = np.lib.stride_tricks.sliding_window_view(load_sample_images().images[1], (side, side, 3))[
        :, :, 0
    ]
    picks = np.random.default_rng(1).choice(windows.shape[0] * windows.shape[1], count, replace=False)
    return windows[np.unravel_index(picks, windows.shape[:2])].reshape(count, -1)


MULTILINGUAL = partial(_tokens, workloads.EMBEDDINGS, "embeddings.word_embeddings.weight")
MINILM = partial(_tokens, "sentence-transformers/all-MiniLM-L6-v2", "embeddings.word_embeddings.weight")
T5 = partial(_tokens, "google-t5/t5-small", "shared.weight")


def cases(seed: int) -> Iterator[Case]:
    """`auto` was tuned on the multilingual tokens and Fashion-MNIST; `tree` on the other tokens too."""
    yield Case("multilingual tokens", partial(MULTILINGUAL, 4), 512)
    yield Case("multilingual tokens", MULTILINGUAL, 4096)
    yield from (Case("MiniLM tokens", MINILM, k) for k in (20, 300, 2048))
    yield from (Case("T5 tokens", T5, k) for k in (100, 1024))
    yield from (Case("flower patches", partial(_flower, 5, 150_000), k) for k in (2, 32, 512))
    yield Case("flower pixels", partial(_flower, 1, 270_000), 16)
    if workloads.FASHION.exists():
        yield from (Case("Fashion-MNIST", workloads.fashion_mnist, k) for k in (10, 256))
    else:
        print(f"Fashion-MNIST is left out: {workloads.FASHION} is missing")
    for each in workloads.drawn(seed, 2 * len(workloads.KINDS)):
        yield Case(each.name, each.make, each.k)
    yield Case("smooth", partial(workloads.generated, "smooth", 524_288, 16, 65_536, seed), 65_536)


def _loaded(options: argparse.Namespace, wanted: Callable[[int], bool]) -> Iterator[tuple[str, Array, int]]:
    for number, case in enumerate(cases(options.seed)):
        if wanted(case.k) and (options.cases is None or number in options.cases):
            rows = np.ascontiguousarray(case.make(), np.float32)
            yield f"{case.name}, {len(rows):,} x {rows.shape[1]}, k={case.k:,}", rows, case.k


def ours(rows: Array, k: int, **options: Any) -> Side:
    return lambda seed: lambda: cm.fit_kmeans(rows, k=k, seed=seed, labels=True, **options).centers


def here(function: Callable[..., Array], *arguments: Any) -> Side:
    return lambda seed: partial(function, *arguments, seed)


def there(function: Callable[..., Array], *arguments: Any) -> Side:
    return lambda seed: elsewhere(function, *arguments, seed)


def measured(side: Side, rows: Array) -> Outcome | None:
    times: list[float] = []
    found: list[Array] = []
    time.sleep(SETTLE_SECONDS)
    while len(times) < MOST_SEEDS and sum(times) < SEED_SECONDS:
        if (run := side(len(times))) is None:
            return None
        seconds, centroids = run.timed() if isinstance(run, Elsewhere) else _timed(run)
        times.append(seconds)
        found.append(centroids)
    objectives = [cm.fit_kmeans(rows, centroids, iters=0).objective for centroids in found]
    return Outcome(statistics.median(times), statistics.median(objectives), found)


def _timed(run: Callable[[], Array]) -> tuple[float, Array]:
    start = time.perf_counter()
    centroids = run()
    return time.perf_counter() - start, centroids


class Table:
    """Our side beside some peers: a row for each case, and then the targets."""

    def __init__(self, *peers: str) -> None:
        self._ratios: dict[str, list[tuple[float, float]]] = {peer: [] for peer in peers}
        header(
            "rows, k", "ours, ms", *(f"{peer}: {what}" for peer in peers for what in ("speed", "objective"))
        )

    def add(self, name: str, rows: Array, our_side: Side, *sides: Side | None) -> None:
        mine, cells = measured(our_side, rows), []
        assert mine is not None
        for ratios, side in zip(self._ratios.values(), sides, strict=True):
            if theirs := side and measured(side, rows):
                objective = mine.objective / theirs.objective if theirs.objective else 1.0 + mine.objective
                ratios.append((theirs.seconds / mine.seconds, objective))
            cells += [f"{ratios[-1][0]:.2f}x", f"{ratios[-1][1]:.4f}"] if theirs else ["", ""]
        row(name, f"{mine.seconds * 1e3:.1f}", *cells)

    def met(self, peer: str, mean_speed: float, least_speed: float, worst_objective: float) -> bool:
        if not self._ratios[peer]:
            name_missing(peer)
            return False
        speeds, objectives = zip(*self._ratios[peer], strict=True)
        outcomes = [
            target(f"speed over {peer}, mean", statistics.geometric_mean(speeds), at_least=mean_speed),
            target(f"speed over {peer}, least", min(speeds), at_least=least_speed),
            target(
                f"objective beside {peer}, mean excess in %",
                100 * statistics.geometric_mean(objectives) - 100,
                at_most=0,
            ),
            target(
                f"objective beside {peer}, most excess in %",
                100 * max(objectives) - 100,
                at_most=worst_objective,
            ),
        ]
        return all(outcomes)


def fits(options: argparse.Namespace) -> bool:
    table = Table("scikit-learn", "faiss", "faiss SuperKMeans")
    for name, rows, k in _loaded(options, lambda k: True):
        work = 0 if options.patient else len(rows) * k * (rows.shape[1] + 30)
        large = k >= LARGE_K and work < FAISS_WORK
        table.add(
            name,
            rows,
            ours(rows, k),
            here(estimator, "sklearn", "KMeans", rows, k) if work < SKLEARN_WORK else None,
            here(with_faiss, "Kmeans", rows, k) if large else None,
            here(with_faiss, "SuperKmeans", rows, k)
            if large and rows.shape[1] >= FAISS_PRUNED_DIMS
            else None,
        )
    goals = ("scikit-learn", 8, 1, 0.5), ("faiss", 12, 8, 0.1), ("faiss SuperKMeans", 12, 8, 0.1)
    return all([table.met(*goal) for goal in goals])  # noqa: C419 - print every target


def tree(options: argparse.Namespace) -> bool:
    table = Table("SuperKMeans' tree")
    for name, rows, k in _loaded(options, lambda k: k >= LARGE_K):
        table.add(name, rows, ours(rows, k, init="tree", iters=0), there(with_superkmeans, True, rows, k))
    return table.met("SuperKMeans' tree", 3, 2.5, 0)


def sampled(options: argparse.Namespace) -> bool:
    table = Table("faiss")
    for name, rows, k in _loaded(options, lambda k: k < LARGE_K):
        if len(rows) >= 1000 * k:
            table.add(name, rows, ours(rows, k, init="auto", iters=0), here(with_faiss, "Kmeans", rows, k))
    return table.met("faiss", 1, 1, 0)


def sipu(options: argparse.Namespace) -> bool:
    header("set", "scikit-learn finds all", "we find all", "scikit-learn, ms", "ours, ms", "speed")
    misses, speeds = 0, []
    for name, rows, true in [
        *(known.stored(options.sipu) if options.sipu else ()),
        *known.drawn(options.seed),
    ]:
        cm.fit_kmeans(rows, k=len(true))  # float64 rows have kernels of their own to load
        theirs = measured(here(estimator, "sklearn", "KMeans", rows, len(true)), rows)
        mine = measured(ours(rows, len(true)), rows)
        assert theirs is not None
        assert mine is not None
        found = [[not known.missed(each, true) for each in side.centroids] for side in (theirs, mine)]
        misses += found[1].count(False)
        speeds.append(theirs.seconds / mine.seconds)
        row(
            name,
            *(f"{sum(each)} of {len(each)}" for each in found),
            theirs.seconds * 1e3,
            mine.seconds * 1e3,
            speeds[-1],
        )
    met = target("runs that missed a cluster", misses, at_most=0)
    return target("speed over scikit-learn, least", min(speeds), at_least=1) and met


def _index_figures(centroids: Array, rows: Array, queries: Array, truth: Array) -> tuple[float, float, float]:
    """The lists' imbalance; the recall with a share of the lists probed, and of the rows scanned."""
    quantizer = faiss.IndexFlatL2(rows.shape[1])
    quantizer.add(centroids)
    index = faiss.IndexIVFFlat(quantizer, rows.shape[1], len(centroids))
    index.add(rows)
    sizes = np.array([index.invlists.list_size(label) for label in range(len(centroids))])
    scanned = sizes[quantizer.search(queries, len(centroids))[1]].mean(axis=0).cumsum() / len(rows)

    def recall(probes: int) -> float:
        index.nprobe = probes
        return float((index.search(queries, NEIGHBOURS)[1][:, :, None] == truth[:, None]).any(axis=1).mean())

    below = max(1, int(scanned.searchsorted(SHARE)))
    at_share = np.interp(SHARE, scanned[below - 1 : below + 1], [recall(below), recall(below + 1)])
    return index.invlists.imbalance_factor(), recall(round(SHARE * len(centroids))), float(at_share)


def ivf(options: argparse.Namespace) -> bool:
    header(
        "rows, k", "centroids", "imbalance", f"recall, {SHARE:.0%} of lists", f"recall, {SHARE:.0%} of rows"
    )
    recalls, imbalances = [], []
    for name, make, k in (
        ("MiniLM tokens", MINILM, 256),
        ("flower patches", partial(_flower, 5, 100_000), 512),
    ):
        everything = np.random.default_rng(options.seed).permutation(np.asarray(make(), np.float32))
        queries, rows = everything[:QUERIES], everything[QUERIES:]
        truth = faiss.knn(queries, rows, NEIGHBOURS)[1]
        sides = {
            "faiss": with_faiss("Kmeans", rows, k, 0),
            "only k": cm.fit_kmeans(rows, k=k).centers,
            "tree": cm.fit_kmeans(rows, k=k, init="tree", iters=0).centers,
        }
        figures = {side: _index_figures(found, rows, queries, truth) for side, found in sides.items()}
        for side, each in figures.items():
            row(f"{name}, k={k}", side, *map(float, each))
        imbalances.append(figures["only k"][0] / figures["faiss"][0])
        recalls.append(figures["only k"][1] / figures["faiss"][1])
    met = target("imbalance over faiss', most", max(imbalances), at_most=1)
    return target("recall over faiss' with equal probes, least", min(recalls), at_least=1) and met


def chart(options: argparse.Namespace) -> bool:
    rows, k = np.ascontiguousarray(MINILM()), 512
    sides = {
        "clio, only k": ours(rows, k),
        'clio, init="tree", iters=0': ours(rows, k, init="tree", iters=0),
        "scikit-learn": here(estimator, "sklearn", "KMeans", rows, k),
        "scikit-learn MiniBatch": here(estimator, "sklearn", "MiniBatchKMeans", rows, k),
        "sklearnex": there(estimator, "sklearnex", "KMeans", rows, k),
        "faiss": here(with_faiss, "Kmeans", rows, k),
        "faiss SuperKMeans": here(with_faiss, "SuperKmeans", rows, k),
        "SuperKMeans, flat": there(with_superkmeans, False, rows, k),
        "SuperKMeans, tree": there(with_superkmeans, True, rows, k),
    }
    outcomes = {name: outcome for name, side in sides.items() if (outcome := measured(side, rows))}
    if missing := sides.keys() - outcomes.keys():
        name_missing(*sorted(missing))
    best = min(outcome.objective for outcome in outcomes.values())
    points = {name: (seconds, objective / best) for name, (seconds, objective, _) in outcomes.items()}
    header("side", "seconds", "objective over the best")
    for name, (seconds, ratio) in points.items():
        row(name, seconds, f"{ratio:.4f}")
    draw(points, f"Each at its defaults: {len(rows):,} x {rows.shape[1]} token embeddings, k={k}")
    return not missing


def draw(points: dict[str, tuple[float, float]], title: str) -> None:
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots()
    for name, (seconds, ratio) in points.items():
        point, colour = (seconds, 100 * ratio - 100), "#1f5fa8" if "clio" in name else "#666666"
        offset = 0, -15 if name in ("sklearnex", "faiss") else 7  # these lie beside their relatives
        axes.scatter(*point, color=colour)
        axes.annotate(name, point, xytext=offset, textcoords="offset points", ha="center", color=colour)
    axes.set(xscale="log", xlabel="seconds, with every row labelled", ylabel="objective above the best, %")
    axes.set_title(title, loc="left")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.15, y=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PICTURE, dpi=100)


def _warm_up() -> None:
    """Load each side's code, so that no timed run does."""
    for dims, dtype, k in (4, np.float32, 4), (4, np.float64, 4), (384, np.float32, 300):
        rows = workloads.blobs(6000, dims, 8).astype(dtype)
        cm.fit_kmeans(rows, k=k)
    estimator("sklearn", "KMeans", rows[:500], 4, 0)
    with_faiss("Kmeans", rows[:500], 4, 0)
    for side in (
        there(with_superkmeans, True, rows, 256),
        there(estimator, "sklearnex", "KMeans", rows[:500], 4),
    ):
        if run := side(0):
            run()


def main() -> bool:
    parts = {part.__name__: part for part in (fits, tree, sampled, sipu, ivf, chart)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all but chart")
    parser.add_argument("--seed", type=int, default=0, help="of the generated data")
    parser.add_argument("--cases", type=int, nargs="+", help="the numbers of the cases to run, from 0")
    parser.add_argument("--patient", action="store_true", help="run the peers where they take minutes, too")
    parser.add_argument("--sipu", type=Path, help="a folder of SIPU sets, as .npz files with X and centroids")
    options = parser.parse_args()
    print(machine())
    print_peers()
    warnings.simplefilter("ignore", cm.ClioWarning)  # a peer's centroids may leave clusters empty
    _warm_up()
    return all([parts[name](options) for name in options.parts or list(parts)[:-1]])  # noqa: C419 - run all


if __name__ == "__main__":
    sys.exit(not main())
