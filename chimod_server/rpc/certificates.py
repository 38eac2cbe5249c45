"""A server's TLS certificates: checked when they are read, and replaced without a restart."""

import logging
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import grpc
lazy from cryptography import x509

from clio_client.errors import ConfigError
from clio_client.transport.settings import read_pem

WARNING_PERIOD = timedelta(days=14)

log = logging.getLogger(__name__)


class Certificates:
    def __init__(self, cert: Path, key: Path, client_ca: Path | None) -> None:
        self._cert, self._key, self._client_ca = cert, key, client_ca
        self._configuration, self.expiry = self._read()
        self._fresh: list[grpc.ServerCertificateConfiguration] = []  # what gRPC has yet to fetch

    def credentials(self) -> grpc.ServerCredentials:
        return grpc.dynamic_ssl_server_credentials(self._configuration, self._fetch, bool(self._client_ca))

    def _fetch(self) -> Any:
        """gRPC asks before each handshake. None means that nothing has changed."""
        return self._fresh.pop() if self._fresh else None

    def reload(self) -> None:
        """New connections get what the files now hold. If that is no good, the old certificates stay."""
        try:
            configuration, self.expiry = self._read()
        except ConfigError as error:
            log.error("certificates not reloaded", extra={"fields": {"cause": str(error)}})
            return
        self._fresh = [configuration]
        log.info("certificates reloaded")
        self.warn_of_expiry()

    def warn_of_expiry(self) -> None:
        for path, end in self.expiry.items():
            if end - datetime.now(UTC) < WARNING_PERIOD:
                log.warning("certificate expires soon", extra={"fields": {"file": path, "expires": end}})

    def _read(self) -> tuple[grpc.ServerCertificateConfiguration, dict[Path, datetime]]:
        """Also returns when each file stops working."""
        key, chain, authorities = read_pem(self._key), read_pem(self._cert), None
        try:
            # gRPC would say only that it failed to bind.
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self._cert, self._key, password="")
        except OSError as error:
            raise ConfigError(
                f"{self._cert} and {self._key} are not a certificate and its key: {error}"
            ) from None
        # Only the server's own counts: a client may trust it by another way than the rest of the chain.
        expiry = {self._cert: _valid_until(self._cert, _parsed(self._cert, chain)[:1])}
        if self._client_ca:
            authorities = read_pem(self._client_ca)
            expiry[self._client_ca] = _valid_until(self._client_ca, _parsed(self._client_ca, authorities))
        return grpc.ssl_server_certificate_configuration([(key, chain)], authorities), expiry


def _parsed(path: Path, pem: bytes) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(pem)
    except ValueError:
        raise ConfigError(f"{path} holds no certificate that can be read") from None


def _valid_until(path: Path, certificates: list[x509.Certificate]) -> datetime:
    """When the last of them expires. Refuses those that cannot be used now."""
    start = min(each.not_valid_before_utc for each in certificates)
    end = max(each.not_valid_after_utc for each in certificates)
    if end < datetime.now(UTC):
        raise ConfigError(f"the certificate in {path} expired on {end:%Y-%m-%d at %H:%M} UTC")
    if start > datetime.now(UTC):
        raise ConfigError(f"the certificate in {path} is not valid until {start:%Y-%m-%d at %H:%M} UTC")
    return end
