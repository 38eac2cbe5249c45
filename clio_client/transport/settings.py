"""How to reach a server, and what may be sent to it."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict
from urllib.parse import quote

import grpc

from clio_client.contract.address import Address
from clio_client.errors import ConfigError
from clio_client.scope import SECONDS

type Pem = str | os.PathLike[str] | bytes  # a file, or its content

_CHANNEL_OPTIONS = {
    # All five are needed to notice a server that has frozen.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.ping_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.min_reconnect_backoff_ms": 5_000,  # despite its name, how long connecting may take
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1_000,
    "grpc.use_local_subchannel_pool": 1,  # or a new client would inherit another's wait to reconnect
    "grpc.enable_retries": 0,  # we retry by request id; gRPC's own retries keep copies of what is sent
    "SingleThreadedUnaryStream": 1,  # or each call would start a thread to read its replies
}


class ConnectionOptions(TypedDict, total=False):
    """The keywords of a client, which are the fields of `ConnectionSettings`."""

    tls: bool
    tls_ca: Pem | None
    tls_cert: Pem | None
    tls_key: Pem | None
    allow_cleartext: bool
    timeout: float | None
    retry_seconds: float


@dataclass
class ConnectionSettings:
    address: Address
    token: str | None = field(repr=False)
    tls: bool = False  # trust the usual public authorities; any other tls option turns TLS on too
    tls_ca: Pem | None = None
    tls_cert: Pem | None = None
    tls_key: Pem | None = field(default=None, repr=False)
    allow_cleartext: bool = False
    timeout: float | None = None
    retry_seconds: float = 10.0

    def __post_init__(self) -> None:
        self.token = (self.token or os.environ.get("CLIO_TOKEN", "")).strip()
        if not self.address.path:
            self.tls_ca = self.tls_ca or os.environ.get("CLIO_TLS_CA")
        self.tls = bool(self.tls or self.tls_ca or self.tls_cert)
        SECONDS.accept("retry_seconds", self.retry_seconds)
        SECONDS.accept("timeout", self.timeout or 0)
        if not re.fullmatch(r"[!-~]{0,1000}", self.token):
            raise ConfigError("the token has characters that no token has")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ConfigError("tls_cert and tls_key go together")
        if self.token and not (self.tls or self.address.is_local or self.allow_cleartext):
            raise ConfigError(
                f"refusing to send a token in clear text to {self.address}: give tls_ca or tls=True, "
                "or allow_cleartext=True if something else encrypts the connection"
            )

    def open_channel(self, api: Any = grpc) -> Any:
        """`api` is `grpc` or `grpc.aio`."""
        # Clear text must not leave the machine by way of $http_proxy.
        options = [
            *_CHANNEL_OPTIONS.items(),
            ("grpc.enable_http_proxy", self.tls and not self.address.is_local),
        ]
        if not self.tls:
            return api.insecure_channel(target(self.address), options)
        pems = (read_pem(pem) if pem else None for pem in (self.tls_ca, self.tls_key, self.tls_cert))
        credentials = grpc.ssl_channel_credentials(*pems)
        return api.secure_channel(target(self.address), credentials, options)


def target(address: Address) -> str:
    """gRPC reads an address as a URI."""
    return quote(str(address), safe="/:[]")


def read_pem(source: Pem) -> bytes:
    if isinstance(source, bytes):
        return source
    try:
        content = Path(source).read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {source!s:.200}: {error.strerror}") from None
    if b"-----BEGIN " not in content:
        raise ConfigError(f"{source} is not a PEM file")
    return content
