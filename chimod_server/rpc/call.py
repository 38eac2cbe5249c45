"""One call, as its handler sees it."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import grpc
import numpy as np

from chimod_server.runtime.runtime import Runtime
from chimod_server.runtime.settings import format_size
from chimod_server.runtime.tenants import Tenant
from clio_client.contract.backend import check_name
from clio_client.contract.options import Params
from clio_client.contract.results import KMeansResult, Model
from clio_client.errors import AuthError, InputError, ResourceError
from clio_client.wire.arrays import INLINE_BYTES
from clio_client.wire.codec import Decoder, encode, parse
from clio_client.wire.schema import CLIENT_KEY, TOKEN_KEY, Method

type Handler = Callable[["Call"], Awaitable[None]]

THREADS, THREADS_PER_TENANT = 24, 8  # for disk work; fits run on the runtime's own


@dataclass
class Usage:
    """What one tenant's calls hold of the server. Only the event loop touches it."""

    unary_calls: int = 0
    chunk_bytes: int = 0
    held: dict[Call, tuple[int, int]] = field(default_factory=dict)  # the identity and size of what each has
    threads: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(THREADS_PER_TENANT))
    drops: OrderedDict[str, asyncio.Future[None]] = field(default_factory=OrderedDict)  # by request id


class Shared:
    """What all calls use."""

    def __init__(self, runtime: Runtime, params: Mapping[str, type[Params]]) -> None:
        self.runtime, self.params = runtime, params
        self.usage: dict[str, Usage] = {}
        self.pool = ThreadPoolExecutor(THREADS, "chimod-io")
        # All start now, so that the count of threads is one that an operator can watch for leaks.
        together = threading.Barrier(THREADS)
        for _ in range(THREADS):
            self.pool.submit(together.wait)


class Call:
    def __init__(self, shared: Shared, method: Method, context: Any) -> None:
        """Refuses a caller with no valid token, before a byte of the request is read."""
        self.runtime, self._shared = shared.runtime, shared
        self._method, self._context = method, context
        metadata = dict(context.invocation_metadata() or ())
        scheme, _, token = metadata.get(TOKEN_KEY, "").partition(" ")
        self._token = token if scheme.lower() == "bearer" else None
        tenant = self._authenticate()
        self.client: str = metadata.get(CLIENT_KEY, "")[:200]
        self.backend = shared.runtime.backend(tenant, self.client)
        self.usage = shared.usage.get(tenant.name) or shared.usage.setdefault(tenant.name, Usage())
        self._chunk_bytes = self._messages = 0
        self._most = min(tenant.quota.memory, shared.runtime.settings.memory)

    def _authenticate(self) -> Tenant:
        if (tenant := self.runtime.tenants.authenticate(self._token)) is None:
            raise AuthError("the token is unknown or revoked" if self._token else "this server needs a token")
        return tenant

    def _count_message(self) -> None:
        """A stream that was open when its token was revoked ends at its next message."""
        self._messages += 1
        if self._messages > 2:  # one each way needs no second look
            self._authenticate()

    async def receive(self) -> tuple[Any, Decoder] | None:
        """The next message and the way to read its parts, or None at the end of the stream."""
        self._free_chunks()
        decoder = Decoder(self._shared.params)
        while (raw := await self._context.read()) is not grpc.aio.EOF:
            self._count_message()
            message = parse(self._method.request, raw)
            if not decoder.absorb(message):
                return message, decoder
            self._charge(max(0, len(decoder.chunks) - INLINE_BYTES))  # one message could hold the rest
        if decoder.chunks:
            raise InputError("the stream ended after chunks that belong to no message")
        return None

    async def request(self) -> tuple[Any, Decoder]:
        if (received := await self.receive()) is None:
            raise InputError("the call has no request")
        return received

    async def name(self) -> str:
        request, _ = await self.request()
        return check_name(request.name)

    def _charge(self, nbytes: int) -> None:
        self.usage.chunk_bytes += nbytes - self._chunk_bytes
        self._chunk_bytes = nbytes
        if self.usage.chunk_bytes > self._most:
            raise self._too_much("the arrays being sent")

    def hold(self, value: Model | KMeansResult) -> None:
        """Count what stays in memory while the caller reads. Calls that share it pay once."""
        nbytes = sum(part.nbytes for part in vars(value).values() if isinstance(part, np.ndarray))
        self.usage.held[self] = id(value), nbytes
        sizes = dict(self.usage.held.values())
        if len(sizes) > 1 and sum(sizes.values()) > self._most:
            raise self._too_much("the models and results of this tenant's open calls")

    def _too_much(self, what: str) -> ResourceError:
        return ResourceError(f"{what} exceed the {format_size(self._most)} of memory allowed")

    def close(self) -> None:
        self._free_chunks()
        self.usage.held.pop(self, None)

    def _free_chunks(self) -> None:
        self.usage.chunk_bytes -= self._chunk_bytes
        self._chunk_bytes = 0

    async def send(self, content: Any = None, **fields: Any) -> None:
        self._count_message()
        for raw in encode(self._method.reply, content or fields):
            await self._context.write(raw)

    async def decoded(self, decode: Decoder, message: Any) -> Any:
        """Small messages are read at once; checking a large one would hold up the loop."""
        return await self.work(decode, message) if decode.chunks else decode(message)

    async def work[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Run on a thread. Cancelling a call cannot stop that, so it waits for the thread to return."""
        async with self.usage.threads:
            running = asyncio.get_running_loop().run_in_executor(self._shared.pool, function, *arguments)
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                await asyncio.gather(running, return_exceptions=True)
                raise

    @asynccontextmanager
    async def holding[T](self, make: Callable[[], T], release: Callable[[T], object]) -> AsyncIterator[T]:
        """Something made and released on a thread. It is released even if the call ends while it is made."""
        made: list[T] = []
        try:
            await self.work(lambda: made.append(make()))
            yield made[0]
        finally:
            if made:
                await asyncio.shield(self.work(release, made[0]))


def request_id(message: Any) -> str:
    found: str = message.request_id
    if len(found) > 200:
        raise InputError("a request id has at most 200 characters")
    return found
