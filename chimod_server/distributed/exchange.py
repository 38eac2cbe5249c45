"""The connection to a Dask scheduler, which any number of jobs share."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from distributed import Client

from chimod_server.distributed.chunks import Chunked, chunks_of
from chimod_server.distributed.connection import Connection
from chimod_server.distributed.limits import WorkerLimits
from chimod_server.distributed.rows import WorkerRows
from chimod_server.distributed.sources import SentRows
from chimod_server.passes.resources import Resources
from chimod_server.passes.rows import Rows
from chimod_server.passes.source import RowsInfo, Source
from chimod_server.passes.steps import Steps
from clio_client.errors import ConfigError, UnavailableError

TIMEOUT_SECONDS = 15.0


class Exchange:
    def __init__(self, scheduler: Any, security: Any = None, timeout: float = TIMEOUT_SECONDS) -> None:
        """`scheduler` is an address, or Dask's cluster object or client. Nothing connects yet."""
        if scheduler == "" or not (
            isinstance(scheduler, Client | str) or hasattr(scheduler, "scheduler_address")
        ):
            raise ConfigError(f"expected a Dask scheduler's address or a Client, not {scheduler!r:.80}")
        if getattr(scheduler, "asynchronous", False):
            raise ConfigError("an asynchronous Dask client cannot be used; give the scheduler's address")
        if isinstance(scheduler, Client) and security is not None:
            raise ConfigError("a Dask client has its own security settings")
        self._scheduler, self._security, self._timeout = scheduler, security, timeout
        self._lock = threading.Lock()
        self._client: Any = None
        self._pid = 0  # of the process that made the client
        self._disconnect: Callable[[], object] = lambda: None

    def run[T](
        self,
        rows: Source | Chunked,
        admit: Callable[[RowsInfo], WorkerLimits],
        work: Callable[[Rows], Steps[T]],
        resources: Resources,
        free_cores: Callable[[], None] = lambda: None,
    ) -> Steps[T]:
        """Put the rows on the workers for as long as `work` lasts. `free_cores` is as for `Connection`."""
        free_cores()
        with closing(Connection(self.client(), self._timeout, free_cores)) as connection:
            source = (yield from chunks_of(connection, rows)) if isinstance(rows, Chunked) else SentRows(rows)
            with closing(WorkerRows(connection, source, admit(source.info), resources)) as placed:
                return (yield from work(placed))

    def client(self) -> Client:
        """Connects if need be."""
        if client := self._live_client():
            return client
        client = self._connect()  # outside the lock, or jobs would wait out each other's timeouts
        with self._lock:
            if self._live_client():
                _close(client, os.getpid())
            else:
                self.close()
                self._client, self._pid = client, os.getpid()
                self._disconnect = weakref.finalize(self, _close, client, self._pid)
            return self._client

    def close(self) -> None:
        """Disconnect, unless the client is the caller's. A later job connects again."""
        self._disconnect()

    def _live_client(self) -> Client | None:
        if isinstance(self._scheduler, Client):
            return self._scheduler
        return self._client if self._pid == os.getpid() and self._client.status == "running" else None

    def _connect(self) -> Client:
        try:
            return Client(
                self._scheduler, timeout=self._timeout, security=self._security, set_as_default=False
            )
        except (OSError, RuntimeError) as error:
            raise UnavailableError(f"cannot connect to the Dask scheduler: {error}") from error
        except (TypeError, ValueError) as error:
            raise ConfigError(f"cannot use the Dask scheduler {self._scheduler!r:.80}: {error}") from error


def _close(client: Client, maker: int) -> None:
    if os.getpid() == maker:  # a forked child leaves it to its parent
        with suppress(OSError):  # it timed out
            client.close(timeout=2)
