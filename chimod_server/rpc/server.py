"""All the services on one event loop, from start to drain."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import grpc
from grpc_reflection.v1alpha import reflection

from chimod_server.rpc import catalog, datasets, health, jobs, models
from chimod_server.rpc.call import Call, Handler
from chimod_server.rpc.gate import Gate
from chimod_server.rpc.listening import Listening
from chimod_server.rpc.usage import Shared
from chimod_server.runtime.runtime import Runtime
from clio_client.contract.address import Address
from clio_client.contract.options import Params
from clio_client.wire.schema import PACKAGE, method, params_message

HANDLERS: Mapping[str, Handler] = catalog.HANDLERS | datasets.HANDLERS | jobs.HANDLERS | models.HANDLERS
SERVICES = sorted({f"{PACKAGE}.{name.partition('.')[0]}" for name in HANDLERS})

_OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second server would share the port without a word
    # Left to itself, gRPC takes in 4 MiB of every stream before a handler has asked for it, or can count it.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 64 << 10,
    # Take clients' keepalive pings, and send our own, so that a frozen caller's fit is cancelled.
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,
    "grpc.http2.max_ping_strikes": 0,
    "grpc.keepalive_time_ms": 30_000,
    "grpc.keepalive_timeout_ms": 30_000,
    "grpc.http2.ping_timeout_ms": 30_000,
    "grpc.http2.max_pings_without_data": 0,
}
_LAST_REPLIES_SECONDS = 1.0


class Server:
    """Make it on the loop that will run it."""

    def __init__(self, runtime: Runtime, params: list[type[Params]]) -> None:
        self._runtime = runtime
        self._shared = Shared(runtime, {params_message(each).DESCRIPTOR.full_name: each for each in params})
        self.gate = Gate(self._shared)
        self._health = health.Health(SERVICES)
        self._reflection = reflection.ReflectionServicer([*SERVICES, health.SERVICE, reflection.SERVICE_NAME])
        self._server = grpc.aio.server(options=list(_OPTIONS.items()))
        for name, handler in HANDLERS.items():
            service, _, verb = name.partition(".")
            self._add(f"{PACKAGE}.{service}", {verb: self.gate.guard(method(name), handler)})
        self._add(health.SERVICE, self._health.handlers())
        reflect = method("ServerReflection.ServerReflectionInfo", "grpc.reflection.v1alpha")
        self._add(reflection.SERVICE_NAME, {"ServerReflectionInfo": self.gate.guard(reflect, self._reflect)})

    def _add(self, service: str, handlers: dict[str, grpc.RpcMethodHandler[Any, Any]]) -> None:
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])

    async def _reflect(self, call: Call) -> None:
        while received := await call.receive():
            for reply in self._reflection.ServerReflectionInfo([received[0]], None):
                await call.send(reply)

    async def start(self, listening: Listening) -> Address:
        address = listening.bind(self._server)
        await self._server.start()
        return address

    async def stop(self, grace_seconds: float) -> None:
        """Refuse new calls, park submitted jobs, and give the calls in progress this long."""
        self._health.stop_serving()
        self.gate.accepting = False
        draining = asyncio.ensure_future(asyncio.to_thread(self._runtime.scheduler.drain, grace_seconds))
        await self._until_idle(grace_seconds)
        await draining
        await self._server.stop(_LAST_REPLIES_SECONDS)
        await self._until_idle(grace_seconds)  # cancelled calls still have things to release
        self._shared.pool.shutdown()

    async def _until_idle(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.gate.idle.wait(), seconds)
