"""The Gaussian mixture against scikit-learn's, and fuzzy c-means against scikit-fuzzy's.

    scripts/bench soft [mixture] [fuzzy] [paged] [--seed N] [--count N] [--work N]

Both sides run the same iterations from the same start, on float64 rows. `--work` bounds the multiply-adds
of one iteration, and so how long the peers take.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import psutil

import clio_ml as cm
from benchmarks.harness import header, machine, row, seconds, target
from benchmarks.workloads import KINDS, blobs, generated
from clio_client.contract.blocks import Array
from clio_client.contract.soft import COVARIANCES, FuzzyParams, GaussianMixtureParams
from tests.serving import ServerProcess

ITERS = 10
FUZZINESS = 2.0, 1.5, 2.0, 3.0
MEMBERSHIP_WORK = 2000  # multiply-adds that take the peers about as long as one membership does
SERVER_MIB = 64

Fit = Callable[[], list[Array]]  # gives the fitted parameters


def drawn(
    seed: int, count: int, work: float, is_quadratic: Callable[[int], bool]
) -> Iterator[tuple[str, Array, Array]]:
    """Rows, widths and k evenly in their logarithms, and k of the rows to start from."""
    rng, number = np.random.default_rng(seed), 0
    while number < count:
        n, dims, k = (round(2 ** rng.uniform(*ends)) for ends in ((11, 20), (1, 8), (1, 6)))
        row_work = k * (MEMBERSHIP_WORK + dims * (dims if is_quadratic(number) else 8))
        if n * row_work <= work and n >= 4 * k * (dims if is_quadratic(number) else 8):
            kind = KINDS[(seed + number) % len(KINDS)]
            rows = generated(kind, n, dims, k, int(rng.integers(2**31))).astype(np.float64)
            yield f"{kind}, {n:,} x {dims}, k={k}", rows, rows[rng.choice(n, k, replace=False)]
            number += 1


def compared(name: str, ours: Fit, theirs: Fit) -> tuple[float, float]:
    """Our speed-up, and the largest difference in a parameter as a share of the largest of its kind."""
    found: dict[Fit, list[Array]] = {ours: ours()}
    times = [
        [seconds(lambda fit=fit: found.update({fit: fit()})) for fit in (ours, theirs)] for _ in range(2)
    ]
    mine, peer = np.min(times, axis=0)
    gap = max(np.abs(a - b).max() / np.abs(b).max() for a, b in zip(found[ours], found[theirs], strict=True))
    row(name, mine * 1e3, peer * 1e3, peer / mine, f"{gap:.0e}")
    return peer / mine, gap


def judged(what: str, results: list[tuple[float, float]], mean: float, least: float) -> list[bool]:
    speeds, gaps = zip(*results, strict=True)
    return [
        target(f"{what}: speed-up, geometric mean", statistics.geometric_mean(speeds), at_least=mean),
        target(f"{what}: speed-up, least", min(speeds), at_least=least),
        target(f"{what}: difference in parameters, most", max(gaps), at_most=1e-6),
    ]


def mixtures(rows: Array, start: Array, covariance: str) -> tuple[Fit, Fit]:
    from sklearn.mixture import GaussianMixture

    (k, dims), variance = start.shape, rows.var(axis=0).mean()
    unit = {"full": np.tile(np.eye(dims), (k, 1, 1)), "tied": np.eye(dims), "diag": np.ones((k, dims))}
    identity, weights = unit.get(covariance, np.ones(k)), np.full(k, 1 / k)

    def ours() -> list[Array]:
        given = {"init_centroids": start, "init_weights": weights, "init_covariances": identity * variance}
        fitted = cm.fit_gaussian_mixture(rows, k, covariance=covariance, iters=ITERS, reg_covar=1e-6, **given)
        return [fitted.weights, fitted.centers, fitted.covariances]

    def theirs() -> list[Array]:
        given = {"means_init": start, "weights_init": weights, "precisions_init": identity / variance}
        fitted = GaussianMixture(k, covariance_type=covariance, max_iter=ITERS, tol=0, **given).fit(rows)
        return [fitted.weights_, fitted.means_, fitted.covariances_]

    return ours, theirs


def mixture(seed: int, count: int, work: float) -> list[bool]:
    header("Gaussian mixture", "ours, ms", "scikit-learn, ms", "speed-up", "difference")
    forms = [COVARIANCES[number % len(COVARIANCES)] for number in range(count)]
    workloads = drawn(seed, count, work, lambda number: forms[number] == "full")
    results = [
        compared(f"{form}: {name}", *mixtures(rows, start, form))
        for form, (name, rows, start) in zip(forms, workloads, strict=True)
    ]
    return judged("mixture", results, mean=5, least=3)


def cmeans(rows: Array, start: Array, m: float) -> tuple[Fit, Fit]:
    from skfuzzy.cluster import cmeans

    # scikit-fuzzy starts from memberships, so it is given those of the start, off the clock.
    first = cm.predict(cm.fit_fuzzy_cmeans(rows, len(start), m=m, iters=0, init_centroids=start), rows)
    memberships = np.ascontiguousarray(first.memberships.T)
    return (
        lambda: [cm.fit_fuzzy_cmeans(rows, len(start), m=m, iters=ITERS, init_centroids=start).centers],
        lambda: [cmeans(rows.T, len(start), m, error=0, maxiter=ITERS, init=memberships)[0]],
    )


def fuzzy(seed: int, count: int, work: float) -> list[bool]:
    header("fuzzy c-means", "ours, ms", "scikit-fuzzy, ms", "speed-up", "difference")
    results = []
    for number, (name, rows, start) in enumerate(drawn(seed, count, work, lambda _: False)):
        m = FUZZINESS[number % len(FUZZINESS)]
        results.append(compared(f"m={m:g}: {name}", *cmeans(rows, start, m)))
    return judged("fuzzy", results, mean=8, least=5)


def paged(seed: int, *_: object) -> list[bool]:
    """Rows of ten times the server's memory give the bits of a fit in this process."""
    dims, k = 32, 8
    rows = blobs(10 * SERVER_MIB * 2**20 // (8 * dims), dims, k).astype(np.float64)
    header(f"{len(rows):,} x {dims}, --memory {SERVER_MIB}MiB", "paged, s", "in memory, s", "server, MiB")
    differing = 0
    with ServerProcess("--memory", f"{SERVER_MIB}MiB") as server:
        client, process = server.client(), psutil.Process(server.process.pid)
        dataset = client.register(rows)
        for kind in GaussianMixtureParams, FuzzyParams:
            params = kind(k, iters=3, init_centroids=rows[seed : seed + k])
            client.fit(rows[:1000], params), cm.fit(rows[:1000], params)  # loads the kernels
            start = time.perf_counter()
            there = client.fit(dataset, params)
            middle = time.perf_counter()
            here = cm.fit(rows, params)
            row(params.module, middle - start, time.perf_counter() - middle, process.memory_info().rss >> 20)
            differing += np.count_nonzero(here.centers != there.centers)
    return [target("paged: values that differ", differing, at_most=0)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {part.__name__: part for part in (mixture, fuzzy, paged)}
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seed", type=int, default=0, help="draws the workloads")
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--work", type=float, default=5e9)
    given = parser.parse_args()
    print(machine())
    warnings.simplefilter("ignore")  # that ten iterations do not converge
    met = [each for name in given.parts for each in parts[name](given.seed, given.count, given.work)]
    return int(not all(met))


if __name__ == "__main__":
    raise SystemExit(main())
