"""The workers that `cluster=` names."""

from typing import TYPE_CHECKING, Any, Self

from clio_client import Dataset, KMeansResult, Model, ModelInfo, Prediction
from clio_client.contract.options import Params
from clio_client.contract.results import issue_warnings
from clio_client.errors import ConfigError, ParamsError
from clio_client.progress import Listener, listener
from clio_client.scope import SECONDS
from clio_ml._runtime import client, current

if TYPE_CHECKING:
    from chimod_server.engine.workers import Spread
    from chimod_server.runtime.runtime import Runtime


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
        from chimod_server.engine.placement import spread_over
        from chimod_server.runtime.settings import Settings, parse_sizes

        sizes = parse_sizes(memory=memory, device_memory=device_memory)
        Settings(device=device, **sizes)  # refuses what `init` would
        connection = {"security": security}
        if timeout is not None:
            connection["timeout"] = SECONDS.accept("timeout", timeout)
        self.spread = spread_over(scheduler, connection, device=device, **sizes)

    def close(self) -> None:
        """Disconnect. A client that was passed in stays open."""
        self.spread.exchange.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def fit_on(
    cluster: object, data: Any, params: Params, weights: Any, labels: bool, progress: bool | Listener
) -> KMeansResult:
    spread, (data, runtime) = _spread(cluster), _located(data)
    if runtime is None:
        params = params.for_array()
    elif weights is not None:
        raise ParamsError("a dataset has its own weights: give them when you register it")
    with listener(progress) as on_event:
        result = spread.fit(data, weights, params, labels, on_event, runtime)
    issue_warnings(result)
    return result


def predict_on(cluster: object, model: KMeansResult | Model | ModelInfo | str, data: Any) -> Prediction:
    if not isinstance(model, Model):
        model = model.model if isinstance(model, KMeansResult) else client().model(model)
    return _spread(cluster).predict(model, *_located(data))


def _spread(cluster: object) -> Spread:
    if not isinstance(cluster, ClusterExchange):
        raise ParamsError(f"cluster must be a ClusterExchange, not {type(cluster).__name__}")
    return cluster.spread


def _located(data: Any) -> tuple[Any, Runtime | None]:
    """A dataset and the runtime that has it, or any other data and None."""
    if not isinstance(data, Dataset | str):
        return data, None
    named, now = client().dataset(data), current()
    if now is None or now.runtime is None:
        raise ConfigError("a server's datasets go only to its own workers: serve with --scheduler")
    return data if isinstance(data, Dataset) else named, now.runtime
