"""What an operator watches: logs as lines of JSON, and Prometheus metrics."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from chimod_server.runtime.metrics import Metric
from clio_client.contract.address import Address
from clio_client.errors import ConfigError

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
        return json.dumps(line, default=str)


def start_logging(level: str) -> None:
    """To standard error. Libraries get to say only what is wrong."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("chimod_server").setLevel(level.upper())
    logging.captureWarnings(True)


class _Collector:
    def __init__(self, measure: Callable[[], Iterable[Metric]]) -> None:
        self._measure = measure

    def collect(self) -> Iterable[Any]:
        from prometheus_client import Metric as Family

        families: dict[str, Family] = {}
        for name, kind, text, value, labels in self._measure():
            family = families.setdefault(name, Family(name.removesuffix("_total"), text, kind))
            family.add_sample(name, labels, value)
        return families.values()


@contextmanager
def serving_metrics(where: str, measure: Callable[[], Iterable[Metric]]) -> Iterator[None]:
    import prometheus_client  # slow to import, and most servers have no use for it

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
