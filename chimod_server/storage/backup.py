"""A copy of a data directory as it was at one moment, taken whether or not a server is using it.

An object's files are whole before the catalog lists them, and stay until it no longer does. So a snapshot of
the catalog and the files that it lists are consistent, provided that nothing is deleted meanwhile. A job's
checkpoint may be later than the snapshot, or gone: it resumes to the same answer from any of them, or none.
"""

import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from chimod_server.storage.directory import UNFINISHED, Directory, read_format, sync, write_format
from chimod_server.storage.faults import storing
from clio_client.errors import ConfigError


def back_up(source: Directory, target: Path) -> tuple[int, int]:
    """Returns the number of objects and of bytes. No server starts from the copy before it is whole."""
    with storing(f"back up to {target}"):
        _begin(source, target)
        catalog, objects = target / source.catalog.name, target / source.objects.name
        with source.keeping_files():
            ids = _snapshot(source.catalog, catalog)
            format_number = read_format(source.root)  # after the snapshot, which it must be able to describe
            for object_id, part in source.files():
                if object_id in ids and part != "new":
                    with suppress(FileNotFoundError):  # the checkpoint of a job that has ended since
                        shutil.copy(source.path(object_id, part), objects)
        files = [catalog, *objects.iterdir()]
        sync([*files, objects])
        write_format(target, format_number)
        sync([target.resolve().parent])
        return len(ids), sum(file.stat().st_size for file in files)


def _begin(source: Directory, target: Path) -> None:
    if target.resolve().is_relative_to(source.root.resolve()):
        raise ConfigError(f"{target} is inside the data directory; back up to another place")
    target.mkdir(0o700, parents=True, exist_ok=True)
    if read_format(target) == UNFINISHED:
        shutil.rmtree(target / source.objects.name, ignore_errors=True)
        for file in target.glob(f"{source.catalog.name}*"):
            file.unlink()
    elif {each.name for each in target.iterdir()} - {"FORMAT.new", "lost+found"}:
        raise ConfigError(f"{target} is not empty; back up to a new folder")
    target.chmod(0o700)
    write_format(target, UNFINISHED)
    (target / source.objects.name).mkdir(0o700)


def _snapshot(source: Path, target: Path) -> set[str]:
    """Returns the ids of the objects in it."""
    with closing(sqlite3.connect(source, timeout=30)) as live, closing(sqlite3.connect(target)) as copy:
        live.backup(copy)  # in one step, and so in one read transaction
        return {row[0] for row in copy.execute("SELECT id FROM entries")}
