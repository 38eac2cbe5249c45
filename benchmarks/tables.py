"""The `clio` command, timed as a user sees it: whole processes, from the file to the three tables.

A folder given as the argument keeps the generated files for later runs.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.harness import header, machine, row, target
from benchmarks.workloads import blobs

CLIO = [sys.executable, "-m", "clio_ml.cli"]
DIMS, K, ITERS, ROUNDS = 16, 8, 20, 3

PEER = """
import sys
import numpy as np, pandas as pd
from sklearn.cluster import KMeans

path, out, k, iters = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
frame = pd.read_csv(path)
ids = frame.pop("id")
X = np.ascontiguousarray(frame)
fit = KMeans(k, init=X[:k], n_init=1, max_iter=iters, tol=0, copy_x=False).fit(X)
distance = fit.transform(X).min(axis=1)
tables = {
    "assignments": {"id": ids, "cluster_index": fit.labels_, "distance": distance},
    "counts": {"cluster_index": range(k), "cluster_count": np.bincount(fit.labels_)},
    "centers": {"cluster_index": range(k), **dict(zip(frame, fit.cluster_centers_.T))},
}
for name, columns in tables.items():
    pd.DataFrame(columns).to_csv(f"{out}/{name}.csv", index=False)
"""


def generated(path: Path, run_rows: int, least_bytes: int = 1) -> Path:
    """An id and overlapping blobs to six decimals."""
    if not path.exists():
        rows, rng = blobs(run_rows, DIMS, 12).astype(np.float64), np.random.default_rng(1)
        with path.open("wb") as file:
            while file.tell() < least_bytes:
                values = (rows + rng.normal(0, 0.3, rows.shape)).round(6)
                columns = {f"x{j}": values[:, j] for j in range(DIMS)}
                table = pa.table({"id": rng.integers(10**7, size=run_rows), **columns})
                csv.write_csv(table, file, csv.WriteOptions(include_header=not file.tell()))
    return path


def measured(command: list[str]) -> tuple[float, float]:
    """Seconds, and the most resident memory in MiB."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def compared(what: str, commands: dict[str, list[str]]) -> dict[str, tuple[float, float]]:
    """The medians of interleaved rounds, after one run of ours to compile its kernels."""
    measured(commands["clio"])
    rounds = [{name: measured(command) for name, command in commands.items()} for _ in range(ROUNDS)]
    found = {}
    for name in commands:
        seconds, memory = zip(*(each[name] for each in rounds), strict=True)
        found[name] = statistics.median(seconds), max(memory)
        row(what, name, found[name][0], round(found[name][1]))
    return found


def contenders(path: Path, out: str, *flags: str) -> dict[str, list[str]]:
    return {
        "clio": [
            *CLIO,
            "kmeans",
            str(path),
            "--k",
            str(K),
            "--append",
            "id",
            "--out",
            out,
            "--force",
            *flags,
        ],
        "pandas + scikit-learn": [sys.executable, "-c", PEER, str(path), out, str(K), str(ITERS)],
    }


def main() -> None:
    print(machine())
    with tempfile.TemporaryDirectory(prefix="clio-bench-") as out:
        folder = Path(sys.argv[1] if len(sys.argv) > 1 else out)
        header("job", "program", "seconds", "peak MiB")
        usage = compared("--help", {"clio": [*CLIO, "--help"]})
        small = compared("1,000 rows, our defaults", contenders(generated(folder / "small.csv", 1000), out))
        path = generated(folder / "large.csv", 100_000, 10**9)
        large = compared("1 GB, same start", contenders(path, out, "--init", "first", "--iters", str(ITERS)))
    print()
    target("clio --help, seconds", usage["clio"][0], at_most=0.3)
    target("1,000-row CSV, seconds", small["clio"][0], at_most=2)
    target("1 GB CSV, times faster", large["pandas + scikit-learn"][0] / large["clio"][0], at_least=3)
    target("1 GB CSV, peak MiB", large["clio"][1], at_most=1024)


if __name__ == "__main__":
    main()
