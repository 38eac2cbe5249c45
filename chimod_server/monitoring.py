"""What an operator watches: logs as lines of JSON, and Prometheus metrics."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

lazy import prometheus_client

from chimod_server.runtime.metrics import Metric
from clio_client.contract.address import Address
from clio_client.errors import ConfigError

# The upper ends of a histogram's buckets: from a small call to a long wait in the queue.
BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 120, 600, 3600)

_ENCODER = json.JSONEncoder(default=str)

log = logging.getLogger(__name__)


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return _ENCODER.encode(line)


def start_logging(level: str) -> None:
    """To standard error. Libraries get to say only what is wrong."""
    # No line says where it came from. This is how the manual of `logging` says to stop it finding out.
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = logging.logAsyncioTasks = False  # type: ignore[attr-defined]
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("chimod_server").setLevel(level.upper())
    logging.captureWarnings(True)


class _Collector:
    def __init__(self, measure: Callable[[], Iterable[Metric]]) -> None:
        self._measure = measure

    def collect(self) -> Iterable[Any]:
        families: dict[str, prometheus_client.Metric] = {}
        for name, kind, text, value, labels in self._measure():
            if name not in families:
                families[name] = prometheus_client.Metric(name.removesuffix("_total"), text, kind)
            families[name].add_sample(name, labels, value)
        return families.values()


def histogram(name: str, text: str, label: str) -> Callable[[str, float], None]:
    """Returns the way to record some seconds under a value of the label."""
    family = prometheus_client.Histogram(name, text, [label], buckets=BUCKET_SECONDS)
    return lambda value, seconds: family.labels(value).observe(seconds)


@contextmanager
def serving_metrics(where: str, measure: Callable[[], Iterable[Metric]]) -> Iterator[None]:
    address = Address.parse(where)
    if address.path:
        raise ConfigError(f"metrics are served on HOST:PORT, not on {where}")
    prometheus_client.REGISTRY.register(_Collector(measure))
    try:
        server, _ = prometheus_client.start_http_server(address.port, address.host.strip("[]"))
    except OSError as error:
        raise ConfigError(f"cannot serve metrics on {address}: {error.strerror}") from None
    log.info("serving metrics", extra={"fields": {"address": f"{address.host}:{server.server_port}"}})
    with server:
        try:
            yield
        finally:
            server.shutdown()
