"""The data directory: private, versioned, and served by one process at a time."""

import fcntl
import os
import re
import secrets
import stat
from collections.abc import Container, Iterable
from pathlib import Path

from chimod_server.storage.faults import storing
from clio_client.errors import StorageError

FORMAT = 1  # of everything in the directory: the catalog, pages and records

_OURS = re.compile(r"([0-9a-f]{24})\.[a-z]+")


def new_id() -> str:
    """What an object's files are called. The name that a tenant gave it never reaches a path."""
    return secrets.token_hex(12)


def sync(paths: Iterable[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Directory:
    def __init__(self, root: Path) -> None:
        """Open the directory, making it if need be. One that we cannot serve is left untouched."""
        self.root = root
        self.catalog = root / "catalog.sqlite"
        self.objects = root / "objects"
        self._lock: int | None = None
        with storing(f"use the data directory {root}"):
            if not self._is_made():
                self._make()
            root.chmod(0o700)

    def _is_made(self) -> bool:
        marker = self.root / "FORMAT"
        found = marker.read_text(errors="replace").strip() if marker.exists() else ""
        if found and found != str(FORMAT):
            raise StorageError(
                f"the data directory {self.root} has format {found:.20}, and this release reads "
                f"format {FORMAT}; use the newer release that wrote it"
            )
        return bool(found)

    def _make(self) -> None:
        if self.root.exists() and self.root.stat().st_mode & stat.S_ISVTX:
            raise StorageError(f"{self.root} is shared with other users; name a folder inside it")
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        self.objects.mkdir(0o700, exist_ok=True)
        (self.root / "FORMAT").write_text(f"{FORMAT}\n")

    def lock(self) -> None:
        """The kernel lets go when the process ends, however it ends."""
        descriptor = os.open(self.root, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise StorageError(f"the data directory {self.root} is in use by another server") from None
        self._lock = descriptor

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def path(self, object_id: str, part: str) -> Path:
        return self.objects / f"{object_id}.{part}"

    def files(self) -> list[tuple[str, Path]]:
        """Every file of ours, with the id of the object that it belongs to."""
        matches = map(_OURS.fullmatch, os.listdir(self.objects))
        return [(match[1], self.objects / match[0]) for match in matches if match]

    def sweep(self, keep: Container[str]) -> None:
        """Delete what a crash left half written or half dropped."""
        for object_id, path in self.files():
            if object_id not in keep or path.suffix == ".new":
                path.unlink()
