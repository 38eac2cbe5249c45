"""The `clio` command, timed as a user sees it: whole processes, from the file to the tables."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
lazy import polars as pl

from benchmarks.harness import header, machine, row, target

CLIO = [sys.executable, "-m", "clio_ml.cli"]
PEER = [sys.executable, "-c", "from benchmarks.table_peers import main; main()"]
# In a process of its own, since a child's peak memory is at least its parent's.
MAKE = [
    sys.executable,
    "-c",
    "import sys, pathlib, benchmarks.table_files as f; f.file_of(pathlib.Path(sys.argv[1]), sys.argv[2])",
]


@dataclass(frozen=True)
class Job:
    file: str  # one of `table_files.MAKERS`
    peers: tuple[tuple[str, float], ...] = (("with_polars", 1),)  # of `table_peers`, and our target over each
    command: str = "kmeans --k {k} --append id --out {out} --force"
    k: int = 8
    most_seconds: float | None = None
    most_mib: float | None = None


FIT = Job.command
JOBS = {
    "small": Job("small.csv", most_seconds=0.8),
    "csv": Job("large.csv", (("with_pandas", 3), ("with_polars", 1)), most_mib=1024),
    "embeddings": Job("embeddings", (("with_faiss", 5),), f"{FIT} --format parquet", k=1024),
    "wide": Job("wide.csv"),
    "mixed": Job(
        "customers.csv",
        (("with_categories", 1),),
        f"{FIT} --categorical plan,region --standardize --missing mean",
    ),
    "gzip": Job("medium.csv.gz"),
    "zstd": Job("medium.csv.zst"),
    "parquet": Job("medium.parquet"),
    "jsonl": Job("medium.jsonl"),
    "json": Job("medium.json"),
    "json-vectors": Job("vectors.jsonl"),
    "libsvm": Job("documents.svm", (("from_libsvm", 1),), FIT.replace("id", "label")),
    "workbook": Job("book.xlsx"),
    "to-workbook": Job("book.xlsx", (("to_workbook", 1),), f"{FIT} --format xlsx"),
    "predict": Job("large.csv", (("predict", 1),), "predict --model {model} --append id --out {out} --force"),
    "sweep": Job("sweep.csv", (("sweep", 1),), "choose-k --k 2-{k}", k=10),
}


def measured(command: list[object]) -> tuple[float, float]:
    """Seconds, and the most resident memory in MiB."""
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def objective(out: Path) -> str:
    for path in out.glob("assignments.*"):
        table = pl.scan_parquet(path) if path.suffix == ".parquet" else pl.scan_csv(path)
        return f"{table.select(pl.col('distance').cast(float).pow(2).sum()).collect().item():.5g}"
    return ""


def compare(name: str, job: Job, folder: Path, rounds: int, warm: bool) -> None:
    """Medians of interleaved rounds."""
    path, model = folder / job.file, folder / "fit" / "model"
    if not path.exists():
        measured([*MAKE, folder, job.file])
    if "{model}" in job.command and not model.exists():
        measured([*CLIO, "kmeans", path, "--k", job.k, "--out", model.parent, "--save-model", model])
    with tempfile.TemporaryDirectory() as scratch:
        outs = {program: Path(scratch, program) for program in ("clio", *dict(job.peers))}
        for out in outs.values():
            out.mkdir()
        flags = [each.format(k=job.k, out=outs["clio"], model=model) for each in shlex.split(job.command)]
        commands = [[*CLIO, *flags, path], *([*PEER, peer, path, outs[peer], job.k] for peer, _ in job.peers)]
        if warm:
            measured(commands[0])
        runs = np.array([list(map(measured, commands)) for _ in range(rounds)])
        seconds, memory = np.median(runs[..., 0], axis=0), runs[..., 1].max(axis=0)
        header("job", "program", "seconds", "peak MiB", "objective")
        for at, (program, out) in enumerate(outs.items()):
            row(name, program, seconds[at], round(memory[at]), objective(out))
    for (peer, lead), theirs in zip(job.peers, seconds[1:], strict=True):
        target(f"{name}, times faster than {peer}", theirs / seconds[0], at_least=lead)
    if job.most_seconds:
        target(f"{name}, seconds", seconds[0], at_most=job.most_seconds)
    if job.most_mib:
        target(f"{name}, peak MiB", memory[0], at_most=job.most_mib)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", choices=list(JOBS), help="by default, all")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the files here for later runs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compiled", action="store_true", help="skip the run that compiles the kernels")
    arguments = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory(prefix="clio-bench-") as scratch:
        for name in arguments.jobs or JOBS:
            compare(
                name, JOBS[name], arguments.keep or Path(scratch), arguments.rounds, not arguments.compiled
            )


if __name__ == "__main__":
    main()
