"""Timing contenders side by side, and reporting figures against their targets.

The second interpreter imports this file too; see `second_python.py`.
"""

import os
import platform
import re
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

Run = Callable[[], object]

SETTLE_SECONDS = 0.12  # OpenMP and BLAS threads spin this long after a call, on the next contender's cores
OUTCLASSED = 1.6  # a peer this much slower than another in the first round is not run again


class SelfTimed(ABC):
    """A `Run` that happens in another process, and knows its own time."""

    @abstractmethod
    def __call__(self) -> object: ...

    @abstractmethod
    def seconds(self) -> float: ...


def seconds(run: Run) -> float:
    """One run or, if that is too short to time well, the median of those that fit in 50 ms."""
    if isinstance(run, SelfTimed):
        return run.seconds()
    time.sleep(SETTLE_SECONDS)
    times: list[float] = []
    while sum(times) < 0.05:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def race(ours: Mapping[str, Run], peers: Mapping[str, Run], rounds: int = 3) -> dict[str, float]:
    """Median seconds of each contender over interleaved rounds, after one round of warming up.

    Only the peers that might be the fastest go on past the warm-up; the rest are left out of the answer.
    """
    first = {name: seconds(run) for name, run in {**ours, **peers}.items()}
    best = min((first[name] for name in peers), default=0.0)
    left = {**ours, **{name: run for name, run in peers.items() if first[name] < OUTCLASSED * best + 0.02}}
    times = [{name: seconds(run) for name, run in left.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in left}


def fastest(times: Mapping[str, float], among: Iterable[str]) -> tuple[str, float]:
    name = min((name for name in among if name in times), key=times.__getitem__)
    return name, times[name]


def row(*cells: object) -> None:
    """One line of a Markdown table."""
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def target(
    what: str, measured: float, *, at_least: float | None = None, at_most: float | None = None
) -> bool:
    met = (at_least is None or measured >= at_least) and (at_most is None or measured <= at_most)
    goal = f"at least {at_least:g}" if at_least is not None else f"at most {at_most:g}"
    print(f"{'met   ' if met else 'MISSED'} {what}: {measured:.3g} ({goal})", flush=True)
    return met


def name_missing(*peers: str) -> None:
    print(f"MISSING peers, left out of the table: {', '.join(peers)}", flush=True)


def machine() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = named[1] if named else platform.machine()
    return f"{cpu}, {os.process_cpu_count()} cores, Python {platform.python_version()}"
