"""Where a server listens, as both ends read it."""

import ipaddress
import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path
lazy import tempfile

from clio_client.errors import ConfigError

_SOCKET_BYTES = 103  # the longest path that a Unix socket may have on every system


@dataclass(frozen=True)
class Address:
    """A Unix socket's path, or a host and a port."""

    path: Path | None = None
    host: str = ""
    port: int = 0

    @classmethod
    def parse(cls, text: str | None) -> Address:
        """From `host:port` or `unix:PATH`. None is this user's own socket."""
        if text is None:
            return cls(_own_folder() / "server.sock")
        if match := re.fullmatch(r"unix:(?://(?=/))?(.+)", str(text)):
            return cls(Path(match[1]).expanduser().absolute())
        match = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", str(text))
        if not match or int(match[2]) > 65535:
            raise ConfigError(f"an address is HOST:PORT or unix:PATH, not {text!r:.100}")
        return cls(None, match[1], int(match[2]))

    def __post_init__(self) -> None:
        if self.path and len(bytes(self.path)) > _SOCKET_BYTES:
            raise ConfigError(f"a socket's path may have {_SOCKET_BYTES} bytes; {self.path} is longer")

    def __str__(self) -> str:
        return f"unix:{self.path}" if self.path else f"{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        """Whether traffic is sure to stay on this machine."""
        try:
            return bool(self.path) or ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"


def _own_folder() -> Path:
    """Made by whichever end comes first, since anyone who owned it could pose as the server."""
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    if not hasattr(os, "getuid"):  # Windows, where each user has a temporary folder of their own
        return Path(runtime or tempfile.gettempdir(), "chimod")
    folder = Path(runtime, "chimod") if runtime else Path(f"/tmp/chimod-{os.getuid()}")
    try:
        folder.mkdir(0o700, exist_ok=True)
        found = folder.lstat()
    except OSError as error:
        raise ConfigError(f"cannot make {folder} for the local socket: {error.strerror}") from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise ConfigError(f"{folder} must be a folder that only you can open, to hold the local socket")
    return folder
