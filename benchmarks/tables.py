"""The `clio` command, timed as a user sees it: whole processes, from the file to the tables."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv
lazy import duckdb
lazy import polars

from benchmarks.harness import header, machine, row, target
from benchmarks.workloads import blobs
from clio_ml.tables.readers.chunks import chunks

CLIO = [sys.executable, "-m", "clio_ml.cli"]
DIMS, K, ITERS = 16, 8, 20
SHARDS, SHARD_ROWS, WIDTH, TOPICS, LISTS = 8, 81_500, 384, 5000, 1024

PANDAS = """
import sys
import numpy as np, pandas as pd
from sklearn.cluster import KMeans

path, out, k, *iters = sys.argv[1], sys.argv[2], *map(int, sys.argv[3:])
frame = pd.read_csv(path)
ids = frame.pop("id")
X = np.ascontiguousarray(frame)
same_start = dict(init=X[:k], n_init=1, max_iter=iters[0], tol=0, copy_x=False) if iters else {}
fit = KMeans(k, random_state=0, **same_start).fit(X)
distance = fit.transform(X).min(axis=1)
tables = {
    "assignments": {"id": ids, "cluster_index": fit.labels_, "distance": distance},
    "counts": {"cluster_index": range(k), "cluster_count": np.bincount(fit.labels_)},
    "centers": {"cluster_index": range(k), **dict(zip(frame, fit.cluster_centers_.T))},
}
for name, columns in tables.items():
    pd.DataFrame(columns).to_csv(f"{out}/{name}.csv", index=False)
"""

FAISS = """
import sys
import faiss, numpy as np, pyarrow as pa, pyarrow.parquet as pq

path, out, k = sys.argv[1], sys.argv[2], int(sys.argv[3])
table = pq.read_table(path)
X = table["embedding"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
fit = faiss.Kmeans(X.shape[1], k)
fit.train(X)
squares, labels = fit.assign(X)
centers = pa.FixedSizeListArray.from_arrays(fit.centroids.ravel(), X.shape[1])
tables = {
    "assignments": {"id": table["id"], "cluster_index": labels, "distance": np.sqrt(squares.clip(0))},
    "counts": {"cluster_index": range(k), "cluster_count": np.bincount(labels, minlength=k)},
    "centers": {"cluster_index": range(k), "embedding": centers},
}
for name, columns in tables.items():
    pq.write_table(pa.table(columns), f"{out}/{name}.parquet")
"""


def numbers(path: Path, run_rows: int, least_bytes: int = 1) -> Path:
    """A CSV file of an id and overlapping blobs to six decimals."""
    if not path.exists():
        rows, rng = blobs(run_rows, DIMS, 12).astype(np.float64), np.random.default_rng(1)
        with path.open("wb") as file:
            while file.tell() < least_bytes:
                values = (rows + rng.normal(0, 0.3, rows.shape)).round(6)
                columns = {f"x{j}": values[:, j] for j in range(DIMS)}
                table = pa.table({"id": rng.integers(10**7, size=run_rows), **columns})
                csv.write_csv(table, file, csv.WriteOptions(include_header=not file.tell()))
    return path


def embeddings(folder: Path) -> Path:
    """Parquet shards of unit vectors: overlapping topics of unequal sizes, with a falling spectrum."""
    if not folder.exists():
        folder.mkdir()
        rng = np.random.default_rng(2)
        basis = np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0] / np.sqrt(np.arange(WIDTH)[:, None] + 10)
        topics, sizes = rng.standard_normal((TOPICS, WIDTH), np.float32), rng.lognormal(size=TOPICS)
        for shard in range(SHARDS):
            rows = rng.standard_normal((SHARD_ROWS, WIDTH), np.float32)
            rows += topics[rng.choice(TOPICS, SHARD_ROWS, p=sizes / sizes.sum())]
            rows = rows @ basis.astype(np.float32)
            rows /= np.linalg.norm(rows, axis=1, keepdims=True)
            vectors = pa.FixedSizeListArray.from_arrays(rows.ravel(), WIDTH)
            ids = np.arange(SHARD_ROWS) + shard * SHARD_ROWS
            pq.write_table(pa.table({"id": ids, "embedding": vectors}), folder / f"part-{shard}.parquet")
    return folder


def measured(command: list[str]) -> tuple[float, float]:
    """Seconds, and the most resident memory in MiB."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def objective(out: Path) -> float:
    (path,) = out.glob("assignments.*")
    table = pq.read_table(path) if path.suffix == ".parquet" else csv.read_csv(path)
    return float(np.square(table["distance"].to_numpy(), dtype=np.float64).sum())


def compared(job: str, ours: list[object], peer: str, theirs: list[object], rounds: int) -> list[float]:
    """Our seconds and peak memory, and how many times faster we are: medians of interleaved rounds.

    `ours` follows `clio kmeans`. `theirs` is a script, its input, and what follows its output folder.
    """
    with tempfile.TemporaryDirectory() as our_out, tempfile.TemporaryDirectory() as their_out:
        commands = (
            [*CLIO, "kmeans", *map(str, ours), "--append", "id", "--out", our_out, "--force"],
            [sys.executable, "-c", *map(str, [*theirs[:2], their_out, *theirs[2:]])],
        )
        measured(commands[0])  # compiles the kernels
        runs = np.array([list(map(measured, commands)) for _ in range(rounds)])
        seconds, memory = np.median(runs[..., 0], axis=0), runs[..., 1].max(axis=0)
        header("job", "program", "seconds", "peak MiB", "objective")
        for at, (name, out) in enumerate((("clio", our_out), (peer, their_out))):
            row(job, name, seconds[at], round(memory[at]), f"{objective(Path(out)):.6g}")
    return [seconds[0], memory[0], seconds[1] / seconds[0]]


def small(folder: Path, rounds: int) -> None:
    path = numbers(folder / "small.csv", 1000)
    seconds, _, _ = compared(
        "1,000 rows", [path, "-k", K], "pandas + scikit-learn", [PANDAS, path, K], rounds
    )
    target("1,000-row CSV, seconds", seconds, at_most=0.8)
    usage = statistics.median(measured([*CLIO, "--help"])[0] for _ in range(rounds))
    target("clio --help, seconds", usage, at_most=0.3)


def large(folder: Path, rounds: int, same_start: bool = False) -> None:
    path = numbers(folder / "large.csv", 100_000, 10**9)
    job, ours, theirs = "1 GB of CSV, defaults", [path, "-k", K], [PANDAS, path, K]
    if same_start:
        job, ours, theirs = (
            "1 GB of CSV, same start",
            [*ours, "--init=first", "--iters", ITERS],
            [*theirs, ITERS],
        )
    _, memory, lead = compared(job, ours, "pandas + scikit-learn", theirs, rounds)
    target(f"{job}, times faster", lead, at_least=3)
    target(f"{job}, peak MiB", memory, at_most=1024)


def vectors(folder: Path, rounds: int) -> None:
    path, job = embeddings(folder / "embeddings"), "1 GB of embeddings, defaults"
    ours = [path, "-k", LISTS, "--format", "parquet"]
    _, _, lead = compared(job, ours, "pyarrow + faiss", [FAISS, path, LISTS], rounds)
    target(f"{job}, times faster", lead, at_least=5)


def parsers(folder: Path, rounds: int) -> None:
    """Three libraries on the same 150 MB, in this process. The first two get the chunks that we would."""
    path = numbers(folder / "medium.csv", 100_000, 15 * 10**7)
    names = ["id", *(f"x{j}" for j in range(DIMS))]
    with path.open("rb") as file:
        file.readline()
        pieces = [chunk.data for chunk in chunks(file, path.name)]

    def types(text: object, number: object) -> dict[str, object]:
        return dict.fromkeys(names, number) | {"id": text}

    reading = csv.ReadOptions(use_threads=False, block_size=16 << 20, column_names=names)
    converting = csv.ConvertOptions(column_types=types(pa.string(), pa.float64()))
    schema = types(polars.String, polars.Float64)
    libraries = {
        "pyarrow": lambda: (csv.read_csv(pa.py_buffer(each), reading, None, converting) for each in pieces),
        "Polars": lambda: (polars.read_csv(each, has_header=False, schema=schema) for each in pieces),
        "DuckDB": lambda: duckdb.read_csv(path, columns=types("VARCHAR", "DOUBLE")).to_arrow_reader(100_000),
    }
    header("parser", "processor seconds for each GB")
    for name, batches in libraries.items():
        times = []
        for _ in range(rounds):
            start = time.process_time()
            sum(map(len, batches()))
            times.append(time.process_time() - start)
        row(name, statistics.median(times) / path.stat().st_size * 1e9)


JOBS = {
    "parsers": parsers,
    "small": small,
    "csv": large,
    "same-start": partial(large, same_start=True),
    "embeddings": vectors,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", choices=list(JOBS), help="by default, all")
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keep the generated files here for later runs"
    )
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory(prefix="clio-bench-") as scratch:
        for job in arguments.jobs or JOBS:
            JOBS[job](arguments.keep or Path(scratch), arguments.rounds)


if __name__ == "__main__":
    main()
