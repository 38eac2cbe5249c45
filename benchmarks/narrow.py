"""Fits on narrow rows beside the same rows as float32. Arguments: `time`, `memory`, or by default both."""

import multiprocessing
import re
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import clio_ml as cm
from benchmarks.harness import Run, header, machine, race, row, target
from benchmarks.workloads import blobs
from clio_client.contract.blocks import Array

# Rows, dims, k and the start, which is followed by ten iterations.
SHAPES = [
    (1_000_000, 16, 32, "first"),
    (400_000, 128, 16, "first"),
    (200_000, 128, 256, "first"),
    (20_000, 768, 512, "first"),
    (200_000, 128, 64, "auto"),
]
TYPES = {"float32": np.float32, "int8": np.int8, "float16": np.float16}


def whole_numbers(rows: int, dims: int, k: int) -> Array:
    """Rows that every type holds, so that all the fits do the same work."""
    values = blobs(rows, dims, 2 * k, spread=4 / dims**0.5)
    return np.rint(values * (127 / np.abs(values).max()))


def fit_of(values: Array, k: int, init: str) -> Run:
    return partial(cm.fit_kmeans, values, k=k, init=init, iters=10)


def times() -> None:
    header("rows", *(f"{name}, s" for name in TYPES))
    ratios = []
    for rows, dims, k, init in SHAPES:
        values = whole_numbers(rows, dims, k)
        seconds = race({name: fit_of(values.astype(dtype), k, init) for name, dtype in TYPES.items()}, {})
        row(f"{rows:,} x {dims}, k={k}, {init}", *seconds.values())
        wide = seconds.pop("float32")
        ratios += [each / wide for each in seconds.values()]
    target("time over float32's, geometric mean", statistics.geometric_mean(ratios), at_most=1)
    target("the same, worst", max(ratios), at_most=1)


def _status_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _peak_mib(rows: int, dims: int, k: int, init: str, dtype: Any) -> float:
    """Above the input and the loaded kernels."""
    values = whole_numbers(rows, dims, k).astype(dtype)
    fit_of(values[: rows // 8], k, init)()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status_mib("VmRSS")
    fit_of(values, k, init)()
    return _status_mib("VmHWM") - before


def memory() -> None:
    header("rows", "float32, MiB", "int8, MiB", "float16, MiB")
    extra = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        for rows, dims, k, init in SHAPES:
            dtypes = np.float32, np.int8, np.float16
            wide, *narrow = (fresh.apply(_peak_mib, (rows, dims, k, init, dtype)) for dtype in dtypes)
            row(f"{rows:,} x {dims}, k={k}, {init}", wide, *narrow)
            extra.append(max(narrow) - wide)
    target("MiB above float32's peak, worst", max(extra), at_most=0)


if __name__ == "__main__":
    print(machine())
    for part in sys.argv[1:] or ["time", "memory"]:
        {"time": times, "memory": memory}[part]()
