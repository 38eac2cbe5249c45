"""The parts of `scripts/bench soak` in which tenants take all that their quotas allow."""

import asyncio
import itertools
import re
import signal
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import grpc
import numpy as np

from benchmarks.harness import header, row, target
from benchmarks.workloads import blobs
from chimod_server.engine.modules import Modules
from chimod_server.runtime.objects.ledger import Account
from chimod_server.runtime.runtime import Runtime
from chimod_server.runtime.settings import Settings
from chimod_server.storage.database import Database
from chimod_server.storage.directory import Directory, new_id
from clio_client import KMeansClient, KMeansParams, Model, errors
from clio_client.contract.backend import FitRequest
from clio_client.contract.blocks import Array
from clio_client.wire.codec import encode
from clio_client.wire.schema import method
from tests.chimod_server.runtime import awkward
from tests.serving import ServerProcess

MIB = 1 << 20
MEMORY = 256  # MiB
OVERHEAD = 350  # MiB: what the process may have beyond `--memory`
TENANTS = [f"tenant{number}" for number in range(8)]
QUEUED = 32  # a tenant's quota, so that full queues of large requests fit on a small disk
STALLED = 60  # calls of each of four kinds that a tenant leaves hanging; its quota of streams is 256
ENDLESS = {"iters": 10, "init": "random", "seed": 0, "n_init": 1_000_000}  # restarts keep the work steady


def _server(warm: bool = False) -> ServerProcess:
    server = ServerProcess("--memory", f"{MEMORY}MiB", warm=warm)
    for name in TENANTS:
        server.add_tenant(name, queued=QUEUED)
    return server


def _peak(server: ServerProcess) -> int:
    """Resident MiB."""
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) >> 10


def _fill_queue(client: KMeansClient, centroids: Array) -> list[str]:
    """Large requests, behind endless fits that take the tenant's four places. Returns the ids of those."""
    endless = [client.submit("wide", KMeansParams(50, **ENDLESS)).id for _ in range(4)]
    for _ in range(QUEUED):
        client.submit("wide", KMeansParams(len(centroids), 2, init_centroids=centroids))
    return endless


def _send_awkward(client: KMeansClient, seed: int, until: float) -> Counter[str]:
    """Requests for every module, from the test of admitted memory. Counts how they ended."""
    rng, modules, outcomes = np.random.default_rng(seed), Modules(), Counter[str]()
    while time.monotonic() < until:
        params = modules.get(rng.choice(modules.names())).params
        if request := awkward.draw(rng, params, rng.choice(awkward.variants(params))):
            try:
                rows = client.register(request.rows, weights=request.weights, page_rows=request.page_rows)
                try:
                    client.predict(client.fit(rows, request.params, labels=request.labels), rows)
                finally:
                    client.drop(rows)
                outcomes["answered"] += 1
            except errors.DeadlineError:
                outcomes["out of time"] += 1
            except errors.InputError, errors.ResourceError:
                outcomes["refused"] += 1
    return outcomes


async def _leave_hanging(server: ServerProcess, jobs: Sequence[str], seconds: float) -> None:
    """Each tenant reads no fit, result or model, and stops in the middle of large requests."""

    async def hang(channel: grpc.aio.Channel, name: str, verb: str, messages: list[bytes]) -> None:
        call = channel.stream_stream(method(verb).path)(
            metadata=[("authorization", f"Bearer {server.tokens[name]}")]
        )
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # it was refused
            for message in messages:
                await call.write(message)
        await asyncio.sleep(seconds)
        call.cancel()

    def messages(verb: str, **content: object) -> tuple[str, list[bytes]]:
        return verb, list(encode(method(verb).request, content))

    large = KMeansParams(1000, init_centroids=np.ones((1000, 1000), np.float32))
    chunks = messages("Jobs.Fit", request=FitRequest("wide", large))[1][:-1]
    fit = messages("Jobs.Fit", request=FitRequest("tall", KMeansParams(2, 1, init="first"), labels=True))
    async with asyncio.TaskGroup() as calls:
        for name, job in zip(TENANTS, jobs, strict=True):
            channel = grpc.aio.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)])
            kinds = (
                fit,
                messages("Jobs.GetResult", id=job),
                messages("Models.Get", name="large"),
                ("Jobs.Fit", chunks),
            )
            for verb, sent in kinds * STALLED:
                calls.create_task(hang(channel, name, verb, sent))


def memory(seconds: float = 40) -> None:
    warnings.simplefilter("ignore", errors.ClioWarning)  # awkward rows leave clusters empty
    rng, peaks = np.random.default_rng(0), {}
    wide, tall = rng.random((2000, 1000), np.float32), rng.random((900_000, 2), np.float32)
    with _server(warm=True) as server, ThreadPoolExecutor(2 * len(TENANTS)) as threads:
        clients, jobs = [server.client(name) for name in TENANTS], []

        hasty = [server.client(name, timeout=20) for name in TENANTS]

        def send_awkward(first_seed: int) -> Counter[str]:
            send = partial(_send_awkward, until=time.monotonic() + seconds)
            return sum(threads.map(send, hasty * 2, itertools.count(first_seed)), Counter())

        for client in clients:
            client.register(wide, "wide")
            client.save_model(Model(wide), "large")
            job = client.submit(client.register(tall, "tall"), KMeansParams(2, 1, init="first"), labels=True)
            job.result()
            jobs.append(job.id)
        header(f"--memory {MEMORY}MiB, eight tenants", "peak so far, MiB", "awkward requests")

        def note(phase: str, outcomes: Counter[str]) -> None:
            peaks[phase] = _peak(server)
            row(phase, peaks[phase], ", ".join(f"{count} {how}" for how, count in sorted(outcomes.items())))

        note("awkward requests", send_awkward(0))
        with ThreadPoolExecutor(1) as aside:
            hanging = aside.submit(asyncio.run, _leave_hanging(server, jobs, seconds))
            note(f"and {4 * STALLED * len(TENANTS)} calls left hanging", send_awkward(100))
            hanging.result()
        endless = [_fill_queue(client, wide[:1000]) for client in clients]
        note("full queues of 4 MiB requests", Counter())
        server.stop(signal.SIGKILL)
        server.start()
        for client, ids in zip(clients, endless, strict=True):
            for job_id in ids:
                client.job(job_id).cancel()
        note("those queues after a kill, and awkward requests", send_awkward(200))
        compiled_inside = server.log().count("compiled in the server itself")
    target("kernels compiled in the server itself", compiled_inside, at_most=0)
    target("peak beyond --memory, MiB", max(peaks.values()) - MEMORY, at_most=OVERHEAD)


def fairness(seconds: float = 15) -> None:
    """Seven tenants keep their queues full of fits that take all the memory; the eighth sends small ones."""
    rows, small = np.random.default_rng(0).random((2000, 1000), np.float32), blobs(4096, 8, 4)
    header("beside seven tenants with full queues", "4096 x 8 fit: median, ms", "p95, ms", "gap in work, %")
    p95s, gaps = [], []
    for what, k, restarts in (
        ("long fits", 600, ENDLESS["n_init"]),
        ("short fits that wait for memory", 1000, 2),
    ):
        with _server() as server:
            quick, *busy = (server.client(name) for name in TENANTS)
            params = KMeansParams(k, **ENDLESS | {"n_init": restarts, "iters": 1})
            for client in busy:
                client.register(rows, "rows")
            busy[0].fit("rows", KMeansParams(k, 2, init="random"))
            quick.fit(small, KMeansParams(4, 5))
            for _ in range(QUEUED):  # in turn, as the order of arrival decides among fits that never end
                for client in busy:
                    client.submit("rows", params)
            times, until = [], time.monotonic() + seconds
            while time.monotonic() < until:
                time.sleep(0.005)
                times.append(1e3 * _seconds(partial(quick.fit, small, KMeansParams(4, 5))))
            work = _iterations(server, busy)
        median, p95 = np.percentile(times, [50, 95]).tolist()
        p95s.append(p95)
        gaps.append(100 * (max(work) - min(work)) / max(work))
        row(f"{what}: {min(work)} to {max(work)} iterations each", median, p95, gaps[-1])
    target("p95 of a small fit, ms", max(p95s), at_most=25)
    target("gap between equal tenants, %", max(gaps), at_most=10)


def _iterations(server: ServerProcess, clients: Sequence[KMeansClient]) -> list[int]:
    """How many each tenant's jobs have made. Lowered quotas stop them all at once."""
    lower = "UPDATE tenants SET quota = json_set(quota, '$.memory', 1, '$.job_seconds', 1e-9)"
    with closing(Database(Directory(server.data_dir))) as database, database.write() as change:
        change.execute(lower)  # in one transaction, or the last tenant would work on after the first
    return [sum(len(list(client.job(info.id).events())) for info in client.jobs()) for client in clients]


def _seconds(run: Callable[[], object]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def _seconds_again(run: Callable[[], object]) -> float:
    """Of a second call in a row, which does not depend on what ran before the first."""
    run()
    return _seconds(run)


def catalog(count: int = 10_000, rounds: int = 30) -> None:
    rows, params = blobs(256, 8, 4), KMeansParams(4, 2, init="first")

    def stock(server: ServerProcess, objects: int) -> None:
        """One of each is made, and the rest are copies of its entry and links to its files."""
        with Runtime(Settings(server.data_dir, device="cpu")) as runtime:
            client, store = KMeansClient(backend=runtime.backend(runtime.tenants.get("ada"))), runtime.store
            client.submit(client.register(rows, "0"), params, save_as="0").result()
            files = store.directory.files()
            for entry, number in itertools.product(store.catalog.find(), range(1, objects)):
                copy = entry._replace(id=new_id(), name=str(number), request_id=str(number))
                if entry.kind == "job":
                    copy = copy._replace(name=copy.id, details=entry.details | {"id": copy.id})
                for part in (part for object_id, part in files if object_id == entry.id):
                    store.directory.path(copy.id, part).hardlink_to(store.directory.path(entry.id, part))
                store.publish(copy, synced=False)

    def calls(server: ServerProcess) -> dict[str, Callable[[], object]]:
        client = server.client("ada")
        job = client.submit("1", params)

        def connect() -> None:
            with KMeansClient(server.address, server.tokens["ada"]) as brief:
                brief.register(rows)

        return {
            "look up a dataset": partial(client.dataset, "1"),
            "register and drop": lambda: client.drop(client.register(rows, "new")),
            "connect, register and close": connect,
            "fit": partial(client.fit, "1", params),
            "fit and save": partial(client.fit, "1", params, save_as="new", replace=True),
            "submit and collect": lambda: client.submit("1", params).result(),
            "fetch an old result": job.result,
            "predict by name": partial(client.predict, "1", rows),
            "status": client.status,
        }

    few, many = ServerProcess(tenants=["ada"]), ServerProcess(tenants=["ada"])
    stock(few, 10)
    stock(many, count)
    with few, many:
        many.stop()
        start = _seconds(many.start)
        header("call", "10 of each, ms", f"{count:,} of each, ms", "ratio")
        ratios, with_many = [], calls(many)
        for name, call in calls(few).items():
            times = [(_seconds_again(call), _seconds_again(with_many[name])) for _ in range(rounds)]
            small, large = (1e3 * statistics.median(each) for each in zip(*times, strict=True))
            ratios.append(large / small)
            row(name, small, large, ratios[-1])
    target("slowest call against ten objects", max(ratios), at_most=2)
    target("start, s", start, at_most=3)


def admitted(requests: int = 40, seconds: float = 2) -> None:
    """The test of memory allocated against admitted, with more draws, more types and more time."""
    header("module", "calls", "most beyond what was admitted, MiB")
    over = []
    with Runtime(Settings(memory=2 * MEMORY * MIB, device="cpu")) as runtime:
        for name in runtime.modules.names():
            params, rng, measured = runtime.modules.get(name).params, np.random.default_rng(0), []
            variants = itertools.cycle(awkward.variants(params))
            for _ in range(requests):
                if request := awkward.draw(rng, params, next(variants)):
                    with mock.patch.object(Account, "spare", Account.spare if rng.integers(2) else 0):
                        measured += awkward.measure_calls(runtime, request, seconds)
            row(name, len(measured), max(each.allocated - each.admitted for each in measured) / MIB)
            over += [each for each in measured if not each.is_within]
    for each in over:
        print(each)
    target("calls that allocated more than was admitted", len(over), at_most=0)
