"""One call, as its handler sees it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import cache
from typing import Any

import grpc

from chimod_server.rpc.memory import CallMemory, Part
from chimod_server.rpc.usage import Shared
from chimod_server.runtime.objects.sizes import bytes_of
from chimod_server.runtime.scheduling.job import Job
from chimod_server.runtime.scheduling.scheduler import STUCK_SECONDS
from chimod_server.runtime.tenants import Tenant
from chimod_server.storage.catalog import Kind
from clio_client.contract.backend import check_name
from clio_client.errors import AuthError, InputError
from clio_client.wire.arrays import CHUNK_BYTES, INLINE_BYTES
from clio_client.wire.codec import Decoder, encode, parse
from clio_client.wire.schema import CLIENT_KEY, TOKEN_KEY, Method

type Handler = Callable[[Call], Awaitable[None]]
type Received = tuple[Any, Decoder]  # a message, and the way to read its parts

RECEIVED_COPIES = 2  # of what a message carries inside it: protobuf's, and the arrays read from that
SENT_COPIES = 3  # of a reply that waits for its reader: protobuf's message, its bytes, and gRPC's
FIRST_READ_SECONDS = 0.25  # after which a caller who is slow to send lets the next one begin


class Call:
    """All that a call receives or sends is counted in the ledger here, so a handler cannot forget to."""

    def __init__(self, shared: Shared, method: Method, context: Any) -> None:
        """Refuses a caller with no valid token, before a byte of the request is read."""
        self.runtime, self.shared = shared.runtime, shared
        self._method, self._context = method, context
        metadata = dict(context.invocation_metadata() or ())
        scheme, _, token = metadata.get(TOKEN_KEY, "").partition(" ")
        self._token = token if scheme.lower() == "bearer" else None
        self.tenant = tenant = self._authenticate()
        self.client: str = metadata.get(CLIENT_KEY, "")[:200]
        self.backend = shared.runtime.backend(tenant, self.client)
        self.usage = shared.usage(tenant)
        self.work = self.usage.work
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

    async def receive(self, expected: int = 0) -> Received | None:
        """The next message, or None at the end of the stream.

        If the handler says what size is `expected`, a message that finds no room waits a while for it.
        """
        decoder, kind, memory = Decoder(self.shared.params), self._method.request, self._memory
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

    @asynccontextmanager
    async def receiving(self, expected: int = 0) -> AsyncIterator[Awaitable[Received | None]]:
        """`receive` in the background, so that the next message arrives while the last is worked on."""
        coming = asyncio.create_task(self.receive(expected))
        try:
            yield coming
        except BaseException:
            coming.cancel()
            await asyncio.gather(coming, return_exceptions=True)
            raise

    async def _read(self) -> Any:
        if self._messages or not _carries_arrays(self._method.request.DESCRIPTOR):
            return await self._context.read()
        await self.usage.first_reads.acquire()
        with ExitStack() as turn:  # which ends when the message has come, or after a while
            turn.callback(self.usage.first_reads.release)
            turn.callback(asyncio.get_running_loop().call_later(FIRST_READ_SECONDS, turn.close).cancel)
            return await self._context.read()

    async def request(self) -> Received:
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
        entry = await self.work(self.runtime.store.find, self.tenant, kind, name)
        self._memory.count("reply", _reply_bytes(entry.nbytes))

    def hold(self, value: object) -> None:
        """Count what the handler keeps in use to the end of the call. Calls that share it pay once."""
        self._memory.count("reply", 0)
        self._memory.keep(value)

    @contextmanager
    def owning[J: Job[Any]](self, job: J) -> Iterator[J]:
        """However the call ends, a job that it started is cancelled and its result's memory freed."""
        try:
            yield job
        finally:
            self.runtime.scheduler.release(job)

    def collect[T](self, job: Job[T]) -> T:
        """The result of a job that has ended, to be sent next. Its memory passes from the job to the call."""
        result = job.result()
        self._memory.count("reply", _reply_bytes(bytes_of(result)), force=True)
        self.runtime.scheduler.release(job)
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
    """Whether a message of this descriptor can be large."""
    return any(each.message_type for each in request.fields)


def _reply_bytes(nbytes: int) -> int:
    """What it takes to send a value of this size."""
    return nbytes + SENT_COPIES * min(nbytes, INLINE_BYTES)


def request_id(message: Any) -> str:
    found: str = message.request_id
    if len(found) > 200:
        raise InputError("a request id has at most 200 characters")
    return found
