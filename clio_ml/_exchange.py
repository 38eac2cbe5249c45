"""The workers that `cluster=` names."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from clio_client import Dataset, KMeansResult, Model, ModelInfo, Prediction
from clio_client.contract.options import Params
from clio_client.contract.results import issue_warnings
from clio_client.errors import ConfigError, ParamsError
from clio_client.progress import Listener, listener
from clio_client.scope import SECONDS
from clio_ml._runtime import client, current
lazy from chimod_server.engine.workers import Workers
lazy from chimod_server.runtime.settings import Settings, parse_sizes


class ClusterExchange:
    """Dask workers, for `fit_kmeans(X, cluster=...)` and `predict`. Safe to share between threads.

    `scheduler` is an address, a `distributed.Client` or a Dask cluster object. An address is connected to at
    the first fit, with Dask's own TLS settings unless `security` gives others. `memory` and `device_memory`
    are for each worker. `timeout` is how many seconds a scheduler may be silent, or have no workers.
    """

    def __init__(
        self,
        scheduler: Any,
        *,
        memory: str | int | None = None,
        device: str = "auto",
        device_memory: str | int | None = None,
        security: Any = None,
        timeout: float | None = None,
    ) -> None:
        sizes = parse_sizes(memory=memory, device_memory=device_memory)
        Settings(device=device, **sizes)  # refuses what `init` would
        connection = {"security": security}
        if timeout is not None:
            connection["timeout"] = SECONDS.accept("timeout", timeout)
        self.workers = Workers.of(scheduler, connection, device=device, **sizes)

    def close(self) -> None:
        """Disconnect. A client that was passed in stays open."""
        self.workers.exchange.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def fit_on(
    cluster: object, data: Any, params: Params, weights: Any, labels: bool, progress: bool | Listener
) -> KMeansResult:
    workers = _workers(cluster)
    if not isinstance(data, Dataset | str):
        params = params.for_array()
    elif weights is not None:
        raise ParamsError("a dataset has its own weights: give them when you register it")
    with _opened(data, None) as rows, listener(progress) as on_event:
        result = workers.fit(rows, weights, params, labels, on_event)
    issue_warnings(result)
    return result


def predict_on(cluster: object, model: Model | ModelInfo | str, data: Any, top: int | None) -> Prediction:
    workers = _workers(cluster)
    if not isinstance(model, Model):
        model = client().model(model)
    with _opened(data, model) as rows:
        return workers.predict(model, rows, top)


def _workers(cluster: object) -> Workers:
    if not isinstance(cluster, ClusterExchange):
        raise ParamsError(f"cluster must be a ClusterExchange, not {type(cluster).__name__}")
    return cluster.workers


@contextmanager
def _opened(data: Any, model: Model | None) -> Iterator[Any]:
    """A dataset's pages, or any other data as it is."""
    if not isinstance(data, Dataset | str):
        yield data
        return
    named, now = client().dataset(data), current()
    if now is None or now.runtime is None:
        raise ConfigError("a server's datasets go only to its own workers: serve with --scheduler")
    with now.runtime.datasets.reading(data if isinstance(data, Dataset) else named, model) as source:
        yield source
