"""A server put together: the runtime, its modules, gRPC and monitoring."""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any

from chimod_server.config import part
from chimod_server.engine.compiling import ChildCompiler
from chimod_server.heap import recycle_memory
from chimod_server.monitoring import histogram, serving_metrics, start_logging
from chimod_server.rpc.certificates import Certificates
from chimod_server.rpc.gate import Gate
from chimod_server.rpc.listening import Listening
from chimod_server.rpc.server import Server
from chimod_server.runtime.metrics import Metric, gauge
from chimod_server.runtime.runtime import Runtime
from chimod_server.runtime.settings import Settings
from clio_client.contract.options import Params
from clio_client.errors import ClioError
from clio_client.scope import SECONDS

log = logging.getLogger(__name__)

CERTIFICATE_SECONDS = 6 * 3600  # between warnings that a certificate will expire


@dataclass(frozen=True)
class Operation:
    metrics: str | None = None
    log_level: str = "info"
    drain_seconds: float = 10.0
    no_warm: bool = False

    def __post_init__(self) -> None:
        SECONDS.accept("drain_seconds", self.drain_seconds)


def serve(values: Mapping[str, Any]) -> None:
    """Until a signal, or until a device fault, which is raised: only a new process can recover from one."""
    operation = part(Operation, values)
    start_logging(operation.log_level)
    os.umask(0o077)
    asyncio.run(_serve(part(Settings, values), part(Listening, values), operation))


async def _serve(settings: Settings, listening: Listening, operation: Operation) -> None:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()

    def stop(*_: object) -> None:
        loop.call_soon_threadsafe(stopping.set)

    recycle_memory(loop, settings.memory)
    for number in signal.SIGTERM, signal.SIGINT:
        loop.add_signal_handler(number, stop)
    certificates = listening.certificates
    loop.add_signal_handler(signal.SIGHUP, certificates.reload if certificates else lambda: None)
    if certificates:
        _keep_warning(loop, certificates)
    # The data directory's lock comes first, so that a second server cannot disturb the first one's socket.
    with (
        closing(ChildCompiler()) as compiler,
        Runtime(settings, on_fatal=stop) as runtime,
        ExitStack() as extras,
    ):
        listening.check_access(runtime.tenants.required())
        server = Server(runtime, list(_load_modules(runtime)))
        if operation.metrics:
            extras.enter_context(_metrics(operation.metrics, runtime, server.gate, certificates))
        address = await server.start(listening)
        gc.freeze()  # or every full collection would walk all of Numba, with calls waiting
        log.info("serving", extra={"fields": {"address": address, "data_dir": settings.data_dir}})
        print(f"listening on {address}", flush=True)
        if not operation.no_warm:
            compiler.warm_in_background()

        await stopping.wait()
        log.info("draining", extra={"fields": {"fault": runtime.fault}})
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait
        await server.stop(0 if runtime.fault else operation.drain_seconds)
    log.info("stopped")
    if runtime.fault:
        raise runtime.fault


def _keep_warning(loop: asyncio.AbstractEventLoop, certificates: Certificates) -> None:
    certificates.warn_of_expiry()
    loop.call_later(CERTIFICATE_SECONDS, _keep_warning, loop, certificates)


def _metrics(
    where: str, runtime: Runtime, gate: Gate, certificates: Certificates | None
) -> AbstractContextManager[None]:
    def measure() -> Iterator[Metric]:
        yield from runtime.metrics()
        yield from gate.metrics()
        for path, end in certificates.expiry.items() if certificates else ():
            name, text = "certificate_expiry_timestamp_seconds", "When a certificate expires."
            yield gauge(name, text, end.timestamp(), file=path.name)

    gate.on_call = histogram("clio_rpc_duration_seconds", "How long calls took.", "method")
    runtime.scheduler.on_wait = histogram(
        "clio_queue_wait_seconds", "How long fits waited to start.", "tenant"
    )
    return serving_metrics(where, measure)


def _load_modules(runtime: Runtime) -> Iterator[type[Params]]:
    for name in runtime.modules.names():
        with suppress(ClioError):  # it has been logged, and the other modules can still serve
            yield runtime.modules.get(name).params
