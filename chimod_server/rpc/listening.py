"""Where the server may listen, and how."""

import logging
import socket
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import grpc

from chimod_server.rpc.certificates import Certificates
from clio_client.contract.address import Address
from clio_client.errors import ConfigError
from clio_client.transport.settings import target

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listening:
    listen: str | None = None  # None: this user's local socket
    no_auth: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    allow_cleartext: bool = False

    def __post_init__(self) -> None:
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise ConfigError("TLS needs both --tls-cert and --tls-key")
        address = self.address
        if self.no_auth and not address.is_local:
            raise ConfigError(f"--no-auth is for loopback only; {address} needs tenants and TLS")
        if not (address.is_local or self.tls_cert or self.allow_cleartext):
            raise ConfigError(
                f"{address} is not loopback, so it needs tenants and TLS: give --tls-cert and --tls-key, "
                "or --allow-cleartext if a proxy provides the TLS"
            )

    @property
    def address(self) -> Address:
        return Address.parse(self.listen)

    @cached_property
    def certificates(self) -> Certificates | None:
        if self.tls_cert and self.tls_key:
            return Certificates(self.tls_cert, self.tls_key, self.tls_client_ca)
        return None

    def check_access(self, has_tenants: bool) -> None:
        address = self.address
        if not (has_tenants or address.path or self.no_auth):
            hint = ", or give --no-auth to let in everyone on this machine" if address.is_local else ""
            raise ConfigError(
                f"listening on {address} needs tenants: run `chimod-server tenant add NAME`{hint}"
            )
        if has_tenants and self.no_auth:
            log.warning("--no-auth has no effect: this data directory has tenants, so calls need tokens")

    def bind(self, server: grpc.aio.Server) -> Address:
        """Returns the address with its real port."""
        address = self.address
        try:
            if address.path:
                _refuse_if_served(address.path)
            if self.certificates:
                port = server.add_secure_port(target(address), self.certificates.credentials())
            else:
                port = server.add_insecure_port(target(address))
        except RuntimeError:
            raise ConfigError(
                f"cannot listen on {address}: it is in use, or not one that you may use"
            ) from None
        if address.path:
            address.path.chmod(0o600)
        return address if address.path else Address(None, address.host, port)


def _refuse_if_served(path: Path) -> None:
    """gRPC would take the socket over from a live server."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        if probe.connect_ex(str(path)) == 0:
            raise ConfigError(f"cannot listen on unix:{path}: it is in use by another server")
