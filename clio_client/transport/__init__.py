"""The Backend protocol over gRPC."""

from typing import Any

from clio_client.contract.backend import Backend


def connect(address: str | None, token: str | None, **options: Any) -> Backend:
    raise NotImplementedError
