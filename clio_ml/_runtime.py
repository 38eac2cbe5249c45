"""The runtime that `init` starts, or the server that it names."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from clio_client import Dataset, KMeansClient
from clio_client.errors import ConfigError
lazy from chimod_server.runtime.runtime import Runtime
lazy from chimod_server.runtime.settings import Settings, parse_sizes

# None: the work goes to a server. An alias, or `dataclass` would import the runtime to read it.
type _Embedded = Runtime | None


@dataclass
class Current:
    arguments: dict[str, Any]
    client: KMeansClient
    runtime: _Embedded
    pid: int = field(default_factory=os.getpid)


_current: Current | None = None


def _start(device: str, **sizes: str | int | None) -> Runtime:
    return Runtime(Settings(device=device, **parse_sizes(**sizes)))


@contextmanager
def embedded(
    memory: str | int | None = None, device: str = "auto", device_memory: str | int | None = None
) -> Iterator[KMeansClient]:
    """A runtime of the caller's own, apart from the one that `init` starts."""
    with _start(device, memory=memory, device_memory=device_memory) as runtime:
        yield KMeansClient(backend=runtime.backend())


def init(
    memory: str | int | None = None,
    device: str = "auto",
    server: str | None = None,
    *,
    device_memory: str | int | None = None,
    **connection: Any,
) -> None:
    """Start a runtime in this process, for datasets, or send all work to `server`.

    `memory` bounds its pages and per-row state; the default is half of the machine's. `connection` is
    what `KMeansClient` takes, such as `token` and `tls_ca`. Repeating a call does nothing.
    """
    global _current
    sizes = {"memory": memory, "device_memory": device_memory}
    arguments = {**sizes, "device": device, "server": server, **connection}
    if _current is not None:
        if arguments != _current.arguments:
            raise ConfigError("init() was already called with other arguments; call finalize() first")
    elif server is not None:
        if memory is not None or device_memory is not None or device != "auto":
            raise ConfigError("a server has its own memory and device; give those to `chimod-server serve`")
        _current = Current(arguments, KMeansClient(server, **connection), None)
    elif connection:
        raise ConfigError(f"init() has no option {min(connection)!r}, unless it is given a server")
    else:
        runtime = _start(device, **sizes)
        _current = Current(arguments, KMeansClient(backend=runtime.backend()), runtime)


@atexit.register
def finalize() -> None:
    """Undo `init`. A runtime in this process takes its datasets with it; a server keeps the named ones."""
    global _current
    ending, _current = _current, None
    if ending is not None and ending.pid == os.getpid():  # what a child inherits is its parent's to end
        (ending.runtime or ending.client).close()


def current() -> Current | None:
    if _current is not None and _current.runtime is not None and _current.pid != os.getpid():
        _current.pid = os.getpid()
        _current.runtime.after_fork()
    return _current


def client() -> KMeansClient:
    """The client behind these functions, for jobs, saved models and the list of datasets."""
    if (now := current()) is None:
        raise ConfigError("datasets and saved models need a runtime: call clio_ml.init() first")
    return now.client


def dataset(data: Any, *arguments: Any, **options: Any) -> Dataset:
    """Store rows as pages. The arguments are those of `KMeansClient.register`."""
    return client().register(data, *arguments, **options)
