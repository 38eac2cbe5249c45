"""What is stored, and whose it is. An object exists from the moment that its entry is committed."""

import json
from typing import Any, Literal, NamedTuple

from chimod_server.storage.database import Database
from clio_client.errors import NameTakenError, NotFoundError

Kind = Literal["dataset", "model", "job"]


class Entry(NamedTuple):
    id: str
    kind: Kind
    tenant: str
    name: str | None  # None: dropped, and kept only for the jobs that still read it
    details: dict[str, Any]
    nbytes: int = 0
    expires: float | None = None  # seconds since the epoch
    client: str | None = None  # who made it, if it is temporary
    request_id: str | None = None


def name_taken(kind: Kind, name: str | None) -> NameTakenError:
    return NameTakenError(f"a {kind} named {name!r} exists; drop it, or pass replace=True")


class Catalog:
    def __init__(self, database: Database) -> None:
        self.database = database

    def find(self, **equal: str | None) -> list[Entry]:
        """The entries with these values in these fields, oldest first."""
        return self._select(" AND ".join(f"{field} IS ?" for field in equal) or "1", *equal.values())

    def requested(self, tenant: str, kind: Kind, request_id: str | None) -> Entry | None:
        """What an earlier try of the same request made."""
        where = "tenant = ? AND request_id = ? AND +kind = ? AND name IS NOT NULL"
        return next(iter(self._select(where, tenant, request_id, kind)), None) if request_id else None

    def expired(self, now: float) -> list[Entry]:
        return self._select("expires <= ? AND name IS NOT NULL", now)

    def open_jobs(self) -> list[Entry]:
        """The submitted jobs that have not ended."""
        return self._select("kind = 'job' AND expires IS NULL AND name IS NOT NULL")

    def temporary(self, tenant: str, client: str) -> list[Entry]:
        return self._select("tenant = ? AND client = ?", tenant, client)

    def _select(self, where: str, *values: object) -> list[Entry]:
        rows = self.database.read(f"SELECT * FROM entries WHERE {where} ORDER BY +rowid", *values)
        return [Entry._make((*row[:4], json.loads(row[4]), *row[5:])) for row in rows]

    def ids(self) -> set[str]:
        return {row[0] for row in self.database.read("SELECT id FROM entries")}

    def disk_used(self, tenant: str) -> int:
        query = "SELECT total(nbytes) FROM totals WHERE tenant = ?"
        return int(self.database.read(query, tenant)[0][0])

    def totals(self) -> list[tuple[str, Kind, int, int]]:
        """For each tenant and kind: how many entries, and how many bytes."""
        return self.database.read("SELECT * FROM totals")

    def add(self, entry: Entry, replace: bool | str, synced: bool) -> str | None:
        """Returns the id of the entry that lost its name to this one. An id as `replace` allows only that."""
        with self.database.write(synced) as change:
            old = change.execute(
                "SELECT id FROM entries WHERE tenant = ? AND kind = ? AND name = ?",
                (entry.tenant, entry.kind, entry.name),
            ).fetchone()
            if isinstance(replace, str) and old != (replace,):
                raise NotFoundError(
                    f"the {entry.kind} {entry.name!r} was dropped or replaced meanwhile; nothing changed"
                )
            if old and not replace:
                raise name_taken(entry.kind, entry.name)
            if old:
                change.execute("UPDATE entries SET name = NULL WHERE id = ?", old)
            row = (*entry[:4], json.dumps(entry.details), *entry[5:])
            change.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
        return old[0] if old else None

    def update(self, entry_id: str, synced: bool = True, **fields: Any) -> None:
        values = [json.dumps(value) if field == "details" else value for field, value in fields.items()]
        settings = ", ".join(f"{field} = ?" for field in fields)
        with self.database.write(synced) as change:
            change.execute(f"UPDATE entries SET {settings} WHERE id = ?", (*values, entry_id))

    def delete(self, entry_id: str) -> None:
        with self.database.write(synced=False) as change:
            change.execute("DELETE FROM entries WHERE id = ?", (entry_id,))
