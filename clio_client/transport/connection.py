"""A channel to one server."""

from typing import TypedDict


class ConnectionOptions(TypedDict, total=False):
    tls_ca: str | None
