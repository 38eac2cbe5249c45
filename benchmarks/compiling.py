"""A first sitting with an empty kernel cache: what each call loses to compiling."""

import os
import tempfile
import time
from collections.abc import Callable

import numpy as np

from benchmarks.harness import header, machine, row, target
lazy import clio_ml as cm


def lost(call: Callable[[], object]) -> float:
    """The seconds by which the first call is slower than the second."""
    times = [time.perf_counter()]
    for _ in range(2):
        call()
        times.append(time.perf_counter())
    first, second = np.diff(times).tolist()
    return first - second


def sitting(rows: np.ndarray) -> dict[str, float]:
    model = cm.Model(rows[:8])
    return {
        "the first fit, with its imports": lost(lambda: cm.fit_kmeans(rows, k=8, iters=5)),
        "predict": lost(lambda: cm.predict(model, rows)),
        "k-means++": lost(lambda: cm.fit_kmeans(rows, k=8, iters=5, init="kmeans++", seed=0)),
        "k=1000": lost(lambda: cm.fit_kmeans(rows, k=1000, iters=5)),
        "float64": lost(lambda: cm.fit_kmeans(rows.astype(np.float64), k=8, iters=5)),
    }


def main() -> None:
    print(machine())
    with tempfile.TemporaryDirectory() as empty:
        os.environ["NUMBA_CACHE_DIR"] = empty  # Numba has not been imported yet
        rows = np.random.default_rng(0).standard_normal((50_000, 32), np.float32)
        seconds = sitting(rows)
        default_start = lost(lambda: cm.fit_kmeans(rows, k=8))
    header("call", "seconds lost")
    for name, each in seconds.items():
        row(name, each)
    row("afterwards, the default start", default_start)
    print()
    target("the first fit, s", next(iter(seconds.values())), at_most=5)
    target("the five calls, s", sum(seconds.values()), at_most=12)


if __name__ == "__main__":
    main()
