"""The SQLite file that holds the catalog and the tenants."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from chimod_server.storage.directory import Directory, sync
from chimod_server.storage.faults import storing
from clio_client.errors import StorageError


def _totalling(sign: str, row: str) -> str:
    return f"""
    INSERT INTO totals
    VALUES ({row}.tenant, {row}.kind, {sign}({row}.name IS NOT NULL), {sign}max({row}.nbytes, 4096))
    ON CONFLICT DO UPDATE SET named = named + excluded.named, nbytes = nbytes + excluded.nbytes;
    """


_SCHEMA_VERSION = 2
# It makes a new database, or adds what an earlier one lacks. `totals` spares each call a sum over `entries`;
# every object fills at least one block, so that a disk quota also bounds how many there are.
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS tenants (name TEXT PRIMARY KEY, token_hash BLOB UNIQUE, quota TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS entries (
    id TEXT PRIMARY KEY, kind TEXT NOT NULL, tenant TEXT NOT NULL, name TEXT, details TEXT NOT NULL,
    nbytes INTEGER NOT NULL, expires REAL, client TEXT, request_id TEXT,
    UNIQUE (tenant, kind, name)
);
CREATE INDEX IF NOT EXISTS by_request ON entries (tenant, request_id) WHERE request_id IS NOT NULL;
CREATE INDEX IF NOT EXISTS by_expiry ON entries (expires) WHERE expires IS NOT NULL;
CREATE INDEX IF NOT EXISTS by_client ON entries (tenant, client) WHERE client IS NOT NULL;
DROP INDEX IF EXISTS by_size;

CREATE TABLE IF NOT EXISTS orders (
    id INTEGER PRIMARY KEY AUTOINCREMENT, verb TEXT NOT NULL, subject TEXT NOT NULL, answer TEXT
);

CREATE TABLE IF NOT EXISTS totals (
    tenant TEXT, kind TEXT, named INTEGER, nbytes INTEGER, PRIMARY KEY (tenant, kind)
) WITHOUT ROWID;
REPLACE INTO totals SELECT tenant, kind, count(name), sum(max(nbytes, 4096)) FROM entries GROUP BY 1, 2;
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON entries BEGIN {_totalling("+", "new")} END;
CREATE TRIGGER IF NOT EXISTS deleted AFTER DELETE ON entries BEGIN {_totalling("-", "old")} END;
CREATE TRIGGER IF NOT EXISTS changed AFTER UPDATE OF tenant, name, nbytes ON entries
BEGIN {_totalling("-", "old")} {_totalling("+", "new")} END;

PRAGMA user_version = {_SCHEMA_VERSION};
COMMIT;
"""

# A forked child gets its own copy of a database in memory, which must not be in mid-change.
_IN_MEMORY = threading.Lock()
os.register_at_fork(
    before=_IN_MEMORY.acquire, after_in_parent=_IN_MEMORY.release, after_in_child=_IN_MEMORY.release
)


def _connect(target: object) -> sqlite3.Connection:
    return sqlite3.connect(str(target), timeout=30, isolation_level=None, check_same_thread=False)


class Database:
    """Safe across threads and processes. Reads have their own connection, so never wait for a sync."""

    def __init__(self, directory: Directory | None) -> None:
        """With no directory, the database lives in memory."""
        if directory is None:
            self._reader = self._writer = _connect(":memory:")
            self._reading = self._writing = _IN_MEMORY
            self._writer.executescript(_SCHEMA)
            return
        with storing(f"open the catalog in {directory.root}"), ExitStack() as unless_opened:
            if not (directory.catalog.exists() and directory.catalog.stat().st_size) and directory.files():
                raise StorageError(f"{directory.catalog} is missing or empty; restore it from a backup")
            self._reader, self._writer = _connect(directory.catalog), _connect(directory.catalog)
            self._reading, self._writing = threading.Lock(), threading.Lock()
            unless_opened.callback(self.close)
            self._writer.execute("PRAGMA wal_autocheckpoint = 256")
            if self._writer.execute("PRAGMA user_version").fetchone()[0] < _SCHEMA_VERSION:
                self._writer.executescript(_SCHEMA)
            sync([directory.root / "FORMAT", directory.root])
            unless_opened.pop_all()

    def read(self, query: str, *values: object) -> list[Any]:
        with self._reading, storing("read the catalog"):
            return self._reader.execute(query, values).fetchall()

    @contextmanager
    def write(self, synced: bool = True) -> Iterator[sqlite3.Connection]:
        """A transaction. One that is not synced survives a kill, but may not survive a power cut."""
        with self._writing, storing("update the catalog"):
            self._writer.execute(f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'}")
            self._writer.execute("BEGIN IMMEDIATE")
            with self._writer:
                yield self._writer

    def reuse_log(self) -> None:
        """Have the next changes overwrite the write-ahead log, which on a full disk cannot grow."""
        with self._writing, suppress(sqlite3.Error):
            self._writer.execute("PRAGMA wal_checkpoint(RESTART)")

    def close(self) -> None:
        with self._reading:
            self._reader.close()
        with self._writing:
            self._writer.close()
