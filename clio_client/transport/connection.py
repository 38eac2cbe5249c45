"""Calls on one channel: their deadlines, their errors and their retries."""

import math
import os
import random
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any

import grpc

from clio_client import scope
from clio_client.errors import ClioError, DeadlineError, InputError, LimitError, UnavailableError
from clio_client.scope import Scope
from clio_client.transport.combining import Combiner
from clio_client.transport.settings import ConnectionSettings
from clio_client.wire.arrays import REQUEST_INLINE_BYTES
from clio_client.wire.codec import Decoder, encode
from clio_client.wire.errors import REASON_KEY, from_status
from clio_client.wire.schema import CLIENT_KEY, TOKEN_KEY, method
lazy from clio_client.transport import loop

type Reply = tuple[Any, Decoder]

_FIRST_CONTACT_SECONDS = 1.0  # a server that has never answered is more likely a wrong address than a restart
_NO_LIMITS = Scope()  # nobody can cancel it
_LONGEST_TIMEOUT = 1e8  # gRPC takes a much longer one as already past


@dataclass
class _Channel:
    grpc: grpc.Channel
    metadata: tuple[tuple[str, str], ...]
    has_temporaries: bool = False
    combiner: Combiner = field(default_factory=Combiner)
    on_loops: loop.LoopChannels | None = None


class Connection:
    def __init__(self, settings: ConnectionSettings) -> None:
        self._settings = settings
        # By process id: a child of `fork` can neither use its parent's channel nor safely close it.
        self._channels = {os.getpid(): self._open()}
        self._answered = self._closed = False

    @property
    def channel(self) -> _Channel:
        pid = os.getpid()
        return self._channels.get(pid) or self._channels.setdefault(pid, self._open())

    def _open(self) -> _Channel:
        token = self._settings.token
        metadata = [(CLIENT_KEY, uuid.uuid4().hex), *([(TOKEN_KEY, f"Bearer {token}")] if token else [])]
        return _Channel(self._settings.open_channel(), tuple(metadata))

    def _caller(self) -> Any:
        """What starts calls here: the blocking channel, or its like for an event loop."""
        channel = self.channel
        if not scope.on_loop.get():
            return channel.grpc
        if channel.on_loops is None:
            channel.on_loops = loop.LoopChannels(partial(self._settings.open_channel, grpc.aio))
        return channel.on_loops

    def close(self) -> None:
        self._closed = True
        self.channel.grpc.close()
        if scope.on_loop.get():
            self._caller().close()

    def _limits(self) -> Scope:
        """The caller's scope, under the client's own timeout if it has none."""
        if (limits := scope.current()) and limits.deadline < math.inf:
            return limits
        return scope.shortened(self._settings.timeout) or _NO_LIMITS

    def retried[T](self, attempt: Callable[[Scope], T]) -> T:
        backoff = self.backoff()
        while True:
            try:
                return attempt(backoff.limits)
            except UnavailableError as error:
                backoff.pause(error)

    def backoff(self) -> Backoff:
        most = self._settings.retry_seconds
        return Backoff(self._limits(), lambda: most if self._answered else min(most, _FIRST_CONTACT_SECONDS))

    def ask(self, name: str, request: Any, limits: Scope) -> Iterator[Reply]:
        """Send one request, and yield its replies."""
        if method(name).unary:
            yield self.ask_once(name, request, limits)
            return
        messages = encode(method(name).request, request, REQUEST_INLINE_BYTES)
        head = list(islice(messages, 2))
        # A lone message looks the same on the wire as a stream of one, and needs no thread to send it.
        with self.stream(name, head[0] if len(head) == 1 else chain(head, messages), limits) as (_, replies):
            yield from replies

    def ask_once(self, name: str, request: Any, limits: Scope) -> Reply:
        """The same for a unary method."""
        called = method(name)
        message, *more = islice(encode(called.request, request, REQUEST_INLINE_BYTES), 2)
        if more:
            raise LimitError(f"the request is too large for {name}")
        arguments = self._arguments(limits)
        try:
            raw = self._caller().unary_unary(called.path)(message, **arguments)
        except grpc.RpcError as failure:
            error = self._error(failure, limits)
        else:
            self._answered = True
            return called.reply.FromString(raw), Decoder(writable=True)
        raise error  # outside the handler, as its context would be the call, which cannot be pickled

    @contextmanager
    def stream(
        self, name: str, requests: bytes | Iterator[bytes], limits: Scope
    ) -> Iterator[tuple[grpc.Call, Iterator[Reply]]]:
        """A call and its replies. Leaving the context cancels it, unless it has ended."""
        arguments, caller = self._arguments(limits), self._caller()
        start = caller.unary_stream if isinstance(requests, bytes) else caller.stream_stream
        call = start(method(name).path)(requests, **arguments)
        try:
            with limits.stopping(call.cancel):
                yield call, self._replies(name, call, limits)
        finally:
            call.cancel()

    def _arguments(self, limits: Scope) -> dict[str, Any]:
        self._check(limits)
        timeout = limits.remaining
        return {"metadata": self.channel.metadata, "timeout": timeout if timeout < _LONGEST_TIMEOUT else None}

    def _check(self, limits: Scope) -> None:
        if self._closed:
            raise InputError("this client is closed")
        limits.check()

    def _replies(self, name: str, received: Iterable[bytes], limits: Scope) -> Iterator[Reply]:
        kind, decoder = method(name).reply, Decoder(writable=True)
        try:
            for raw in received:
                self._answered = True
                message = kind.FromString(raw)
                if not decoder.absorb(message):
                    yield message, decoder
                    decoder = Decoder(writable=True)
            return
        except grpc.RpcError as failure:
            error = self._error(failure, limits)
        raise error

    def _error(self, failure: Any, limits: Scope) -> ClioError:
        code, text = failure.code(), failure.details() or ""
        if reason := dict(failure.trailing_metadata() or ()).get(REASON_KEY):
            self._answered = True
            return from_status(code, text, reason)
        try:
            self._check(limits)
        except ClioError as error:
            error.__context__ = None
            return error
        if code is grpc.StatusCode.DEADLINE_EXCEEDED:
            return DeadlineError("the call did not finish within its timeout")
        if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            hint = "; is `chimod-server serve` running there, with the same TLS settings?"
            where = f"{self._settings.address}{'' if self._answered else hint}"
            return UnavailableError(f"no server answers at {where} ({text})")
        return from_status(code, f"{self._settings.address} answered {code.name}: {text}", None)


class Backoff:
    """How long to keep trying a server that is away. The time counts from the first failure."""

    def __init__(self, limits: Scope, seconds: Callable[[], float]) -> None:
        self.limits, self._seconds = limits, seconds
        self.renew()

    def renew(self) -> None:
        self._since, self._delay = math.inf, 0.02

    def pause(self, error: UnavailableError) -> None:
        """Wait a little longer each time, or raise the error if time is up."""
        self._since = min(self._since, time.monotonic())
        delay = self._delay * random.SystemRandom().uniform(0.5, 1)
        if delay > min(self._since + self._seconds() - time.monotonic(), self.limits.remaining):
            raise error
        if scope.on_loop.get():
            loop.sleep(delay)
        else:
            self.limits.cancelled.wait(delay)
        self._delay = min(self._delay * 2, 0.5)
