"""Dense Lloyd beside the fastest peer: in process, over gRPC, and with a tenth of the pages cached."""

import argparse
import statistics
import warnings
from collections.abc import Iterable
from functools import partial
from itertools import islice

import numpy as np

import clio_ml as cm
from benchmarks.harness import fastest, header, machine, race, row, target
from benchmarks.limits import Limits
from benchmarks.peers import lloyd_peers, print_peers
from benchmarks.workloads import Workload, drawn, fixed, tiny
from clio_client import ClioWarning, KMeansClient, KMeansParams
from tests.serving import ServerProcess

TARGETS = {"in process": (6, 3), "gRPC": (5, 2.5), "a tenth cached": (3, 1)}  # the mean, and the worst
WAYS = tuple(TARGETS)


def measure(
    workload: Workload, dtype: type, client: KMeansClient, limits: Limits, rounds: int
) -> list[float]:
    """Print the workload's line, and return its speed over the fastest peer's in each of the WAYS."""
    rows, start = workload.load(dtype)
    params = KMeansParams(workload.k, workload.iters, init_centroids=start)
    whole = client.register(rows)
    tenth = client.register(rows, cache_pages=max(1, whole.pages // 10))
    runs = (
        partial(cm.fit, rows, params),
        partial(client.fit, whole, params),
        partial(client.fit, tenth, params),
    )
    assert len({run().centers.tobytes() for run in runs}) == 1

    peers = lloyd_peers(rows, start, workload.iters)
    times = race(dict(zip(WAYS, runs, strict=True)), peers, rounds)
    client.drop(whole)
    client.drop(tenth)
    (peer, theirs), ours = fastest(times, peers), times[WAYS[0]]
    ratios = [theirs / times[way] for way in WAYS]
    floors = (ours / floor for floor in limits.floors(rows, workload.k, workload.iters))
    shape = f"{len(rows):,} x {rows.shape[1]}, {workload.k}, {workload.iters}"
    row(workload.name, shape, f"{theirs * 1e3:.4g} {peer}", f"{ours * 1e3:.4g}", *ratios, *floors)
    return ratios


def report(workloads: Iterable[Workload], dtype: type, rounds: int) -> dict[str, tuple[float, ...]]:
    limits = Limits.measured()
    print(f"{machine()}; {limits.products / 1e9:.0f} G products/s, {limits.bandwidth / 1e9:.0f} GB/s")
    print_peers()
    header(
        "workload",
        "rows x dims, k, iterations",
        "fastest peer, ms",
        "ours, ms",
        *WAYS,
        "/ products",
        "/ reads",
    )
    with ServerProcess() as server:
        client = server.client()
        lines = [measure(workload, dtype, client, limits, rounds) for workload in workloads]
    print()
    return dict(zip(WAYS, zip(*lines, strict=True), strict=True))


def judge(ratios: dict[str, tuple[float, ...]], dtype: type, small: bool) -> None:
    if small:
        target(f"{WAYS[0]}, worst", min(ratios[WAYS[0]]), at_least=1)
        return
    for way, (mean, worst) in TARGETS.items():
        if dtype is np.float32:
            target(f"{way}, geometric mean", statistics.geometric_mean(ratios[way]), at_least=mean)
        target(f"{way}, worst", min(ratios[way]), at_least=worst)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench lloyd", description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--seed", type=int, help="draw the workloads from this seed, in place of the fixed nine"
    )
    which.add_argument("--tiny", action="store_true", help="fits that take a few milliseconds or less")
    parser.add_argument("--count", type=int, default=16, help="how many workloads to run at most")
    parser.add_argument("--skip", type=int, default=0, help="how many of those to leave out, from the first")
    parser.add_argument("--float64", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    workloads = tiny() if given.tiny else fixed() if given.seed is None else drawn(given.seed, given.count)
    warnings.simplefilter("ignore", ClioWarning)
    cm.init(device="cpu")
    dtype = np.float64 if given.float64 else np.float32
    judge(report(islice(workloads, given.skip, given.count), dtype, given.rounds), dtype, given.tiny)


if __name__ == "__main__":
    main()
