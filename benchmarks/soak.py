"""Ordeals for a real server: a crowd of clients, greedy tenants, a large catalog, and kills at any moment.

scripts/bench soak [crowd] [memory] [fairness] [catalog] [admitted] [kills]
"""

import itertools
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import psutil

import clio_ml
from benchmarks import pressure
from benchmarks.harness import header, machine, row, target
from chimod_server.runtime.runtime import Runtime
from chimod_server.runtime.settings import Settings
from chimod_server.storage.directory import UNFINISHED, read_format
from clio_client import KMeansClient, KMeansParams, KMeansResult, errors
from clio_client.contract.blocks import Array
from tests.serving import COMMAND, ROOT, ServerProcess

SHAPES = (4096, 8), (30_000, 20), (150_000, 8)
PARAMS = KMeansParams(k=6, iters=12, init="first")


@dataclass
class Report:
    acknowledged: int = 0
    restored: int = 0  # backups
    cut_short: int = 0
    faults: list[str] = field(default_factory=list)

    def expect(self, holds: bool, what: str) -> None:
        if not holds:
            self.faults.append(what)


@cache
def _case(index: int) -> tuple[Array, KMeansResult]:
    """Rows, and what the plain reference makes of them."""
    rows = np.random.default_rng(index).normal(size=SHAPES[index]).astype(np.float32)
    return rows, clio_ml.fit_kmeans_reference(rows, rows[: PARAMS.k], PARAMS.iters)


def _is_right(result: KMeansResult, index: int) -> bool:
    expected = _case(index)[1]
    return result.centers.tobytes() == expected.centers.tobytes() and result.objective == expected.objective


def _visit(client: KMeansClient, chance: random.Random) -> bool:
    """One piece of work, chosen at random. Returns whether its answers were right."""
    index = chance.randrange(len(SHAPES))
    rows, kind = _case(index)[0], chance.choice(["array", "dataset", "job", "cancel", "predict"])
    if kind == "array":
        return _is_right(client.fit(rows, PARAMS), index)
    dataset = client.register(rows, cache_pages=chance.choice([None, 1]))
    try:
        if kind == "dataset":
            return _is_right(client.fit(dataset, PARAMS), index)
        if kind == "predict":
            result = client.fit(dataset, PARAMS, labels=True)
            return _is_right(result, index) and np.array_equal(
                client.predict(result, rows).labels, result.labels
            )
        job = client.submit(dataset, PARAMS)
        if kind == "job":
            return len(list(job.events())) == PARAMS.iters and _is_right(job.result(), index)
        job.cancel()
        with suppress(errors.JobCancelledError):
            return _is_right(job.result(), index)
        return True
    finally:
        client.drop(dataset)


def crowd(clients: Sequence[KMeansClient], seconds: float) -> Report:
    """A thread for each client, all working for this long."""
    report = Report()
    for index in range(len(SHAPES)):
        _case(index)
    deadline = time.monotonic() + seconds

    def work(seed: int) -> int:
        chance, visits = random.Random(seed), 0
        while not visits or time.monotonic() < deadline:
            try:
                report.expect(_visit(clients[seed], chance), "a wrong result")
            except errors.ClioError as error:
                report.faults.append(repr(error))
            visits += 1
        return visits

    with ThreadPoolExecutor(len(clients)) as pool:
        report.acknowledged = sum(pool.map(work, range(len(clients))))
    return report


@dataclass
class _Promises:
    """What a server has acknowledged. Something that is in neither set may or may not exist."""

    datasets: dict[str, int] = field(default_factory=dict)
    dropped: set[str] = field(default_factory=set)
    jobs: dict[str, int] = field(default_factory=dict)

    def gather(self, client: KMeansClient, numbers: Iterator[int], report: Report) -> None:
        """Upload, submit and drop until the server is killed."""
        for number in numbers:
            index = number % len(SHAPES)
            name = client.register(_case(index)[0], name=f"{number} {index}", page_rows=3000).name
            self.datasets[name] = index
            job = client.submit(name, PARAMS, save_as=name)
            self.jobs[job.id] = index
            report.acknowledged += 2
            if len(self.datasets) > 2:
                del self.datasets[oldest := next(iter(self.datasets))]
                client.drop(oldest)
                self.dropped.add(oldest)
                report.acknowledged += 1
                job.result()  # or jobs would pile up

    def audit(self, client: KMeansClient, report: Report) -> None:
        found = {dataset.name for dataset in client.datasets()}
        report.expect(found >= self.datasets.keys(), "a dataset was lost")
        report.expect(not found & self.dropped, "a dropped dataset came back")
        for name in found:
            report.expect(_is_right(client.fit(name, PARAMS), int(name[-1])), "a dataset is not whole")
            if name not in self.datasets:
                client.drop(name)
        while self.jobs:
            job_id, index = self.jobs.popitem()
            job = client.job(job_id)
            report.expect(_is_right(job.result(), index), "a resumed job is wrong")
            saved = client.model(job.info().dataset).centers
            report.expect(np.array_equal(saved, _case(index)[1].centers), "a job's model is wrong")


def _audit_backup(folder: Path, promises: _Promises, report: Report) -> None:
    """It must hold what was promised before it began, and whatever else it holds must be whole."""
    if read_format(folder) in ("", UNFINISHED):
        report.cut_short += 1
    else:
        with Runtime(Settings(folder, device="cpu")) as runtime:
            client = KMeansClient(backend=runtime.backend())
            for info in client.jobs():
                report.expect(
                    _is_right(client.job(info.id).result(), int(info.dataset[-1])), "a restored job is wrong"
                )
            promises.audit(client, report)
        report.restored += 1
    shutil.rmtree(folder, ignore_errors=True)


def kills(count: int, seed: int, backup_every: int = 4) -> Report:
    """Kill a busy server this many times, and check after each that it has kept its word.

    Now and then a backup is being taken too. Every other one is killed with the server.
    """
    report, promises, chance, numbers = Report(), _Promises(), random.Random(seed), itertools.count()
    with ServerProcess("--checkpoint-seconds", "0.001") as server:
        with KMeansClient(server.address) as client:
            promises.gather(client, itertools.islice(numbers, 3), report)  # which compiles the kernels
        copy = server.folder / "backup"

        def kill(seconds: float, backup: subprocess.Popen[bytes] | None, too: bool) -> None:
            while backup and backup.poll() is None and not copy.exists():
                time.sleep(0.001)
            time.sleep(seconds)
            server.stop(signal.SIGKILL)
            if backup and too:
                backup.kill()

        for number in range(count):
            backup, before, seconds = None, deepcopy(promises), chance.uniform(0, 0.3)
            if number % backup_every == 0:
                command = [*COMMAND, "backup", copy, "--data-dir", server.data_dir]
                backup, seconds = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=ROOT), seconds / 10
            killer = threading.Thread(target=kill, args=(seconds, backup, number % (2 * backup_every) > 0))
            with KMeansClient(server.address, retry_seconds=0) as client, suppress(errors.UnavailableError):
                killer.start()
                promises.gather(client, numbers, report)
            killer.join()
            with KMeansClient(server.start().address) as client:
                promises.audit(client, report)
            if backup:
                report.expect(backup.wait() in (0, -signal.SIGKILL), "a backup failed")
                still = {name: index for name, index in before.datasets.items() if name in promises.datasets}
                _audit_backup(copy, _Promises(still, before.dropped, before.jobs), report)
    return report


def _holdings(server: ServerProcess) -> tuple[float, int, int]:
    time.sleep(25)  # gRPC lets its spare threads go after 20 s
    process = psutil.Process(server.process.pid)
    return process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()


def _run_crowd(seconds: float = 120) -> None:
    tenants = [f"tenant{number}" for number in range(8)]
    with ServerProcess("--listen", "127.0.0.1:0", "--memory", "512MiB", tenants=tenants) as server:

        def gathering(size: int, length: float) -> Report:
            clients = [server.client(tenants[number % 8]) for number in range(size)]
            report = crowd(clients, length)
            for client in clients:
                client.close()
            return report

        gathering(8, 5)
        before = _holdings(server)
        report = gathering(64, seconds)
        after = _holdings(server)
    header(f"64 clients, {seconds} s", "memory, MiB", "threads", "descriptors")
    row("before", *before)
    row(f"after {report.acknowledged} pieces of work", *after)
    target(f"wrong results and errors {sorted(set(report.faults))}", len(report.faults), at_most=0)
    target("memory against its baseline", after[0] / before[0], at_most=1.1)
    target("threads left over", after[1] - before[1], at_most=0)
    target("descriptors left over", after[2] - before[2], at_most=0)


def _run_kills() -> None:
    report = kills(100, seed=1)
    print(f"\n100 kills, {report.acknowledged} acknowledged uploads, jobs and drops")
    print(f"{report.restored} backups restored, and {report.cut_short} were cut short")
    target(f"broken promises {sorted(set(report.faults))}", len(report.faults), at_most=0)


PARTS = {
    "crowd": _run_crowd,
    "memory": pressure.memory,
    "fairness": pressure.fairness,
    "catalog": pressure.catalog,
    "admitted": pressure.admitted,
    "kills": _run_kills,
}

if __name__ == "__main__":
    print(machine())
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
