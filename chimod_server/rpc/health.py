"""The standard health service: the only one that needs no token, so it keeps nothing that a caller sends."""

import asyncio
from collections.abc import AsyncIterator, Collection
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from clio_client.errors import InputError
from clio_client.wire.codec import parse

SERVICE = "grpc.health.v1.Health"
WATCHERS = 256


class Health:
    def __init__(self, services: Collection[str]) -> None:
        self._services = {"", *services}
        self._stopping = asyncio.Event()
        self._watchers = 0

    def stop_serving(self) -> None:
        self._stopping.set()

    def handlers(self) -> dict[str, grpc.RpcMethodHandler[Any, Any]]:
        return {
            "Check": grpc.unary_unary_rpc_method_handler(self._check),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch),
        }

    async def _is_known(self, raw: bytes, context: Any) -> bool:
        try:
            return parse(HealthCheckRequest, raw).service in self._services
        except InputError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            raise

    def _reply(self, known: bool) -> Any:
        status = "NOT_SERVING" if self._stopping.is_set() else "SERVING"
        return HealthCheckResponse(status=status if known else "SERVICE_UNKNOWN").SerializeToString()

    async def _check(self, raw: bytes, context: Any) -> Any:
        if not await self._is_known(raw, context):
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return self._reply(known=True)

    async def _watch(self, raw: bytes, context: Any) -> AsyncIterator[Any]:
        """Ends once the server is stopping, so that it does not hold the shutdown up."""
        known = await self._is_known(raw, context)
        if self._watchers >= WATCHERS:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"health has {WATCHERS} watchers already")
        self._watchers += 1
        try:
            if not self._stopping.is_set():
                yield self._reply(known)
                await self._stopping.wait()
            yield self._reply(known)
        finally:
            self._watchers -= 1
