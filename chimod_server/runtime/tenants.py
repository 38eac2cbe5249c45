"""Who may use a runtime, and how much. Every call reads the table, so a change needs no restart."""

import hashlib
import json
import math
import re
import secrets
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from chimod_server.storage.database import Database
from chimod_server.storage.directory import Directory
from clio_client.errors import NameTakenError, NotFoundError, ParamsError

UNLIMITED = sys.maxsize


@dataclass(frozen=True)
class Quota:
    disk: int = 64 << 30  # datasets, models, job records and spilled per-row state
    memory: int = 8 << 30
    device_memory: int = 16 << 30
    jobs: int = 4  # fits running at once
    queued: int = 256  # fits waiting
    uploads: int = 8
    streams: int = 256
    weight: float = 1.0  # of its turns and of its share of the cache

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (0 < value < math.inf or (name == "queued" and value == 0)):
                raise ParamsError(f"{name} must be above 0, not {value}")


@dataclass(frozen=True)
class Tenant:
    name: str
    quota: Quota
    revoked: bool = False


# The caller of a runtime that has no tenants. Each running job has a thread, so later ones queue.
OWNER = Tenant("", Quota(UNLIMITED, UNLIMITED, UNLIMITED, 64, UNLIMITED, UNLIMITED, UNLIMITED))


def _digest(token: str) -> bytes:
    """A token is 256 random bits, so a fast hash is as safe as a slow one."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


@lru_cache(1024)
def _tenant(name: str, quota: str, revoked: int) -> Tenant:
    return Tenant(name, Quota(**json.loads(quota)), bool(revoked))


class Tenants:
    def __init__(self, database: Database) -> None:
        self._database = database

    @classmethod
    @contextmanager
    def at(cls, data_dir: Path) -> Iterator[Tenants]:
        """For the operator's commands, whether or not a server is running there."""
        with closing(Database(Directory(Path(data_dir)))) as database:
            yield cls(database)

    def add(self, name: str, quota: Quota | None = None) -> str:
        """Returns the token, which is stored nowhere. A revoked tenant that is added again keeps its data."""
        if not re.fullmatch(r"\w[\w.@-]{0,63}", name):
            raise ParamsError(f"a tenant's name is 1 to 64 letters, digits or _ . @ -, not {name!r:.80}")
        token = "clio_" + secrets.token_urlsafe(32)
        with self._database.write() as change:
            change.execute("DELETE FROM tenants WHERE name = ? AND token_hash IS NULL", (name,))
            row = name, _digest(token), json.dumps(vars(quota or Quota()))
            if not change.execute("INSERT OR IGNORE INTO tenants VALUES (?, ?, ?)", row).rowcount:
                raise NameTakenError(f"the tenant {name!r} exists; revoke it first to give it a new token")
        return token

    def get(self, name: str) -> Tenant:
        found = [OWNER] if name == OWNER.name else self._select("name = ?", name)
        if not found:
            raise NotFoundError(f"there is no tenant named {name!r:.80}")
        return found[0]

    def revoke(self, name: str) -> None:
        """The row stays, so that revoking the last tenant does not open the server."""
        with self._database.write() as change:
            if not change.execute("UPDATE tenants SET token_hash = NULL WHERE name = ?", (name,)).rowcount:
                raise NotFoundError(f"there is no tenant named {name!r:.80}")

    def assign(self, name: str) -> int:
        """Give a tenant everything that was stored before there were tenants. Returns how many objects."""
        tenant = self.get(name)
        with self._database.write() as change:
            try:
                move = "UPDATE entries SET tenant = ? WHERE tenant = ?"
                return change.execute(move, (tenant.name, OWNER.name)).rowcount
            except sqlite3.IntegrityError:
                kind, clash = change.execute(
                    "SELECT kind, name FROM entries WHERE tenant = ? AND name IS NOT NULL "
                    "INTERSECT SELECT kind, name FROM entries WHERE tenant = ?",
                    (tenant.name, OWNER.name),
                ).fetchone()
                raise NameTakenError(f"{name!r} already has a {kind} named {clash!r}") from None

    def required(self) -> bool:
        return bool(self._database.read("SELECT 1 FROM tenants LIMIT 1"))

    def authenticate(self, token: str | None) -> Tenant | None:
        """None means that the call must be refused."""
        if token and (found := self._select("token_hash = ?", _digest(token))):
            return found[0]
        return None if self.required() else OWNER

    def _select(self, where: str, *values: object) -> list[Tenant]:
        query = f"SELECT name, quota, token_hash IS NULL FROM tenants WHERE {where} ORDER BY name"
        return [_tenant(*row) for row in self._database.read(query, *values)]

    def list(self) -> list[Tenant]:
        return self._select("1")
