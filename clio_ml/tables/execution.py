"""The client that a job talks to: a server's, or that of a runtime in this process."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from clio_client import KMeansClient
from clio_client.errors import ConfigError, ResourceError
from clio_ml.tables.options import SERVER_OPTIONS, Execution
lazy from chimod_server.runtime.settings import Settings
lazy from clio_ml._runtime import current, embedded

ROW_MEMORY = 576 << 20
CENTROID_BYTES = 128  # for each value of a centroid: its copies, and its exact sums on each thread


@contextmanager
def connected(execution: Execution, centroid_values: int = 0) -> Iterator[KMeansClient]:
    own_runtime = execution.memory is not None or execution.device != "auto"
    credentials = {name: value for name in SERVER_OPTIONS if (value := getattr(execution, name))}
    if execution.server is not None:
        if own_runtime:
            raise ConfigError("a server has its own memory and device; give those to `chimod-server serve`")
        address = None if execution.server == "local" else execution.server
        with KMeansClient(address, **credentials) as client:
            yield client
    elif credentials:
        raise ConfigError(f"--{min(credentials).replace('_', '-')} is for a server; name it with --server")
    elif (started := current()) and not own_runtime:
        yield started.client
    else:
        usual = min(Settings().memory, ROW_MEMORY + CENTROID_BYTES * centroid_values)
        with embedded(execution.memory or usual, execution.device) as client:
            try:
                yield client
            except ResourceError as error:
                raise ResourceError(f"{error} (see --memory, and $TMPDIR for the disk)") from None


def on_server(model: Any, execution: Execution) -> bool:
    """Whether this names a model on the server. Anything with a dot or a slash in it is a file."""
    return execution.server is not None and isinstance(model, str) and not re.search(r"[./\\]", model)
