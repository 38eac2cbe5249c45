"""The data directory: private, versioned, and served by one process at a time."""

import fcntl
import os
import re
import secrets
import stat
import time
from collections.abc import Container, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from chimod_server.storage.faults import storing
from clio_client.errors import ConfigError, StorageError

FORMAT = 2  # of everything in the directory: the catalog, pages and records. Earlier ones open as they are.
UNFINISHED = "unfinished backup"  # in place of a format
LOCK_SECONDS = 0.1  # how long a server tries for the lock, which an operator's command may be testing

_OURS = re.compile(r"([0-9a-f]{24})\.([a-z]+)")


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


def write_format(root: Path, text: object) -> None:
    new = root / "FORMAT.new"
    new.write_text(f"{text}\n")
    sync([new])
    new.replace(root / "FORMAT")
    sync([root])


def read_format(root: Path) -> str:
    """Empty if the folder is not a data directory."""
    marker = root / "FORMAT"
    return marker.read_text(errors="replace").strip() if marker.exists() else ""


@contextmanager
def _flocked(folder: Path, how: int) -> Iterator[bool]:
    """Whether the lock was had. The kernel lets go when the process ends, however it ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, how)
            had = True
        except BlockingIOError:
            had = False
        yield had
    finally:
        os.close(descriptor)


class Directory:
    def __init__(self, root: Path, create: bool = True) -> None:
        """One that we cannot serve is left untouched, and so is any unless `create` is set."""
        self.root = root
        self.catalog = root / "catalog.sqlite"
        self.objects = root / "objects"
        with storing(f"use the data directory {root}"):
            made = self._is_made()
            if not create and not (made and self.catalog.exists()):
                raise ConfigError(f"there is no data directory at {root}")
            if create:
                if not made:
                    self._make()
                root.chmod(0o700)

    def _is_made(self) -> bool:
        found = read_format(self.root)
        if found == UNFINISHED:
            raise StorageError(f"{self.root} is a backup that was never finished; use an earlier one")
        if found and found not in map(str, range(1, FORMAT + 1)):
            raise StorageError(
                f"the data directory {self.root} has format {found:.20}, and this release reads "
                f"formats up to {FORMAT}; use the newer release that wrote it"
            )
        return bool(found)

    def upgrade(self) -> None:
        """Before anything is written that an earlier release would misread."""
        with storing(f"upgrade the data directory {self.root}"):
            if read_format(self.root) != str(FORMAT):
                write_format(self.root, FORMAT)

    def _make(self) -> None:
        if self.root.exists() and self.root.stat().st_mode & stat.S_ISVTX:
            raise StorageError(f"{self.root} is shared with other users; name a folder inside it")
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        self.objects.mkdir(0o700, exist_ok=True)
        (self.root / "FORMAT").write_text(f"{FORMAT}\n")

    @contextmanager
    def serving(self) -> Iterator[None]:
        for pause in LOCK_SECONDS, 0:
            with _flocked(self.root, fcntl.LOCK_EX | fcntl.LOCK_NB) as had:
                if had:
                    yield
                    return
            time.sleep(pause)
        raise StorageError(f"the data directory {self.root} is in use by another server")

    def is_served(self) -> bool:
        with _flocked(self.root, fcntl.LOCK_SH | fcntl.LOCK_NB) as had:
            return not had

    def keeping_files(self) -> AbstractContextManager[bool]:
        """Meanwhile no process deletes the files of an object that is in the catalog."""
        return _flocked(self.objects, fcntl.LOCK_EX)

    def deleting_files(self) -> AbstractContextManager[bool]:
        """Gives False, and the files must stay, while another process keeps them."""
        return _flocked(self.objects, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def path(self, object_id: str, part: str) -> Path:
        return self.objects / f"{object_id}.{part}"

    def files(self) -> list[tuple[str, str]]:
        """Every file of ours, as the id of its object and the name of its part."""
        return [(match[1], match[2]) for match in map(_OURS.fullmatch, os.listdir(self.objects)) if match]

    def sweep(self, keep: Container[str]) -> None:
        """Delete what a crash left half written or half dropped."""
        for object_id, part in self.files():
            if object_id not in keep or part == "new":
                self.path(object_id, part).unlink(missing_ok=True)
