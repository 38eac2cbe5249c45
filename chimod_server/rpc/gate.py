"""What every call passes through: its token, its tenant's limits, and the translation of its errors."""

import asyncio
import logging
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from chimod_server.rpc.call import Call, Handler
from chimod_server.rpc.usage import Shared
from chimod_server.runtime.metrics import Metric, counter, gauge
from chimod_server.runtime.objects.sizes import clear_variables
from chimod_server.runtime.tenants import OWNER
from clio_client.errors import ClioError, UnavailableError
from clio_client.wire.errors import REASON_KEY, to_status
from clio_client.wire.schema import Method

UNARY_CALLS = 1024  # for each tenant, apart from its streams, so that it can always cancel and drop

log = logging.getLogger(__name__)


class Gate:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self.accepting = True
        self.on_call: Callable[[str, float], None] = lambda method, seconds: None  # told as each call ends
        self.idle = asyncio.Event()
        self.idle.set()
        self._active = 0
        self._outcomes: Counter[tuple[str, str]] = Counter()
        self._seconds: defaultdict[str, float] = defaultdict(float)

    def guard(self, method: Method, handler: Handler) -> grpc.RpcMethodHandler[bytes, bytes]:
        """Every method takes a stream of raw messages, so that none is parsed before the token."""

        async def serve(_: Any, context: Any) -> bytes | None:
            started, code, tenant = time.monotonic(), grpc.StatusCode.CANCELLED, None
            try:
                call = Call(self._shared, method, context)
                tenant = call.tenant.name
                with self._admitted(call, method):
                    if call.tenant is not OWNER:
                        await call.usage.line.pass_through()
                    await handler(call)
                code = grpc.StatusCode.OK
                return call.sole_reply
            except grpc.aio.BaseError:
                pass  # the caller has gone
            except Exception as error:
                code = _report(error, method, context)
                clear_variables(error)
            finally:
                self._record(method, code, tenant, time.monotonic() - started)
            return None

        if method.unary:  # its headers, reply and status then leave in one write, not three
            return grpc.stream_unary_rpc_method_handler(serve)
        return grpc.stream_stream_rpc_method_handler(serve)

    @contextmanager
    def _admitted(self, call: Call, method: Method) -> Iterator[None]:
        if not self.accepting:
            raise UnavailableError("the server is shutting down")
        ledger = call.runtime.ledger
        with ledger.place(call.tenant, "calls", UNARY_CALLS) if method.unary else call.backend.stream():
            self._active += 1
            self.idle.clear()
            try:
                yield
            finally:
                call.close()
                self._active -= 1
                if not self._active:
                    self.idle.set()

    def _record(self, method: Method, code: grpc.StatusCode, tenant: str | None, seconds: float) -> None:
        self._outcomes[method.path, code.name] += 1
        self._seconds[method.path] += seconds
        self.on_call(method.path, seconds)
        fields = {"method": method.path, "code": code.name, "tenant": tenant, "seconds": round(seconds, 6)}
        log.debug("call ended", extra={"fields": fields})

    def metrics(self) -> Iterator[Metric]:
        """Called from another thread, hence the copies."""
        yield gauge("rpc_active", "Calls in progress.", self._active)
        for (path, code), count in dict(self._outcomes).items():
            yield counter("rpc", "Calls that ended.", count, method=path, code=code)
        for path, seconds in dict(self._seconds).items():
            yield counter("rpc_seconds", "Time spent in calls.", seconds, method=path)


def _report(error: Exception, method: Method, context: Any) -> grpc.StatusCode:
    if not isinstance(error, ClioError):  # its text could hold anything, so only the log gets it
        incident = uuid.uuid4().hex[:12]
        log.error(
            "call failed", exc_info=error, extra={"fields": {"method": method.path, "incident": incident}}
        )
        error = ClioError(f"internal error; the server's log has it as incident {incident}")
    code, text = to_status(error)
    context.set_code(code)
    context.set_details(text)
    context.set_trailing_metadata(((REASON_KEY, error.reason),))
    return code
