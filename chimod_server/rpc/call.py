"""One call, as its handler sees it."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import grpc

from chimod_server.rpc.memory import CallMemory, Kept, Part
from chimod_server.rpc.pacing import Line
from chimod_server.runtime.objects.sizes import bytes_of
from chimod_server.runtime.runtime import Runtime
from chimod_server.runtime.scheduling.job import Job
from chimod_server.runtime.scheduling.scheduler import STUCK_SECONDS
from chimod_server.runtime.tenants import OWNER, Tenant
from chimod_server.storage.catalog import Kind
from clio_client.contract.backend import check_name
from clio_client.contract.options import Params
from clio_client.errors import AuthError, InputError
from clio_client.wire.arrays import CHUNK_BYTES, INLINE_BYTES
from clio_client.wire.codec import Decoder, encode, parse
from clio_client.wire.schema import CLIENT_KEY, TOKEN_KEY, Method

type Handler = Callable[["Call"], Awaitable[None]]

THREADS, THREADS_PER_TENANT = 24, 8  # for disk work; fits run on the runtime's own
RECEIVED_COPIES = 2  # of what a message carries inside it: protobuf's, and the arrays read from that
SENT_COPIES = 3  # of a reply that waits for its reader: protobuf's message, its bytes, and gRPC's


# A message's size is known only once it has been read, so few calls may read their first at the same time.
FIRST_READS, OWNERS_FIRST_READS = 8, 64  # for a tenant, and where there are no tenants
FIRST_READ_SECONDS = 0.25  # after which a caller who is slow to send lets the next one begin


@dataclass
class Usage:
    """What one tenant's calls hold of the server. Only the event loop touches it."""

    first_reads: asyncio.Semaphore
    unary_calls: int = 0
    line: Line = field(default_factory=Line)
    kept: dict[int, Kept] = field(default_factory=dict)  # what calls hold, by its identity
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
    """All that a call receives or sends is counted in the ledger here, so a handler cannot forget to."""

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
        if tenant.name not in shared.usage:
            shared.usage[tenant.name] = Usage(
                asyncio.Semaphore(OWNERS_FIRST_READS if tenant is OWNER else FIRST_READS)
            )
        self.usage = shared.usage[tenant.name]
        self._messages = 0
        self.sole_reply: bytes | None = None  # of a unary method
        self._memory = CallMemory(shared.runtime.ledger, tenant, self.usage.kept)

    def _authenticate(self) -> Tenant:
        if (tenant := self.runtime.tenants.authenticate(self._token)) is None:
            raise AuthError("the token is unknown or revoked" if self._token else "this server needs a token")
        return tenant

    def _count_message(self) -> None:
        """A stream that was open when its token was revoked ends at its next message."""
        self._messages += 1
        if self._messages > 2:  # one each way needs no second look
            self._authenticate()

    async def receive(self, expected: int = 0) -> tuple[Any, Decoder] | None:
        """The next message and the way to read its parts, or None at the end of the stream.

        If the handler says what size is `expected`, a message that finds no room waits a while for it.
        """
        decoder, kind, memory = Decoder(self._shared.params), self._method.request, self._memory
        part: Part = "latest" if self._messages else "first"
        patience = STUCK_SECONDS if expected else 0
        memory.begin_message()
        while (raw := await self._read()) is not grpc.aio.EOF:
            self._count_message()
            message = None if decoder.absorb_raw(kind, raw) else parse(kind, raw)
            if message is not None and not decoder.absorb(message):
                await memory.count_in_time(part, len(decoder.chunks) + RECEIVED_COPIES * len(raw), patience)
                return message, decoder
            del raw, message  # or a caller who pauses would leave them here
            # The next chunk counts already, as gRPC takes it in before it is seen here.
            await memory.count_in_time(part, max(expected, len(decoder.chunks) + CHUNK_BYTES), patience)
        if decoder.chunks:
            raise InputError("the stream ended after chunks that belong to no message")
        return None

    async def _read(self) -> Any:
        if self._messages or not _carries_arrays(self._method.request.DESCRIPTOR):
            return await self._context.read()
        await self.usage.first_reads.acquire()
        with ExitStack() as turn:
            turn.callback(self.usage.first_reads.release)
            turn.callback(asyncio.get_running_loop().call_later(FIRST_READ_SECONDS, turn.close).cancel)
            return await self._context.read()

    async def request(self) -> tuple[Any, Decoder]:
        if (received := await self.receive()) is None:
            raise InputError("the call has no request")
        return received

    async def name(self) -> str:
        request, _ = await self.request()
        return check_name(request.name)

    def discard_messages(self) -> None:
        """Say that the handler has let go of its first and earlier messages, but for what `decoded` gave."""
        self._memory.count("first", 0)
        self._memory.count("previous", 0)

    async def make_room(self, kind: Kind, name: str) -> None:
        """Before a stored model or result is read into memory, to be sent or held."""
        entry = await self.work(self.runtime.store.find, self.backend.tenant, kind, name)
        self._memory.count("reply", _reply_bytes(entry.nbytes))

    def hold(self, value: object) -> None:
        """Count what the handler keeps in use to the end of the call. Calls that share it pay once."""
        self._memory.count("reply", 0)
        self._memory.keep(value)

    def collect[T](self, job: Job[T]) -> T:
        """The result of a job that has ended, to be sent next. Its memory passes from the job to the call."""
        result = job.result()
        self._memory.count("reply", _reply_bytes(bytes_of(result)), force=True)
        job.release()
        return result

    def close(self) -> None:
        self._memory.close()

    async def send(self, content: Any = None, **fields: Any) -> None:
        self._count_message()
        if self._method.unary:  # always small; the gate sends it with the status
            (self.sole_reply,) = encode(self._method.reply, content or fields)
            return
        self._memory.count("reply", _reply_bytes(bytes_of(content or fields)))
        for raw in encode(self._method.reply, content or fields):
            await self._context.write(raw)
        self._memory.count("reply", 0)

    async def decoded(self, decode: Decoder, message: Any) -> Any:
        """Small messages are read at once; checking a large one would hold up the loop."""
        self._memory.count("decoded", self._memory["first"])  # params and models copy their arrays
        return await self.work(decode, message) if len(decode.chunks) > CHUNK_BYTES else decode(message)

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


@cache
def _carries_arrays(request: Any) -> bool:
    return any(each.message_type for each in request.fields)


def _reply_bytes(nbytes: int) -> int:
    """What it takes to send a value of this size."""
    return nbytes + SENT_COPIES * min(nbytes, INLINE_BYTES)


def request_id(message: Any) -> str:
    found: str = message.request_id
    if len(found) > 200:
        raise InputError("a request id has at most 200 characters")
    return found
