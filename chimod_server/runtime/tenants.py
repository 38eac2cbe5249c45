"""Who may use a runtime, and how much. Every call reads the table, so a change needs no restart."""

import hashlib
import json
import math
import re
import secrets
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from chimod_server.storage.database import Database
from clio_client.errors import NameTakenError, NotFoundError, ParamsError

UNLIMITED = sys.maxsize
DEFAULT_MEMORY_SHARE = 0.75  # of the runtime's memory, for a tenant with no quota of its own

# A removed tenant keeps a row with this for its quota, so that removing the last does not open the server.
_REMOVED = "null"


@dataclass(frozen=True)
class Quota:
    disk: int = 64 << 30  # datasets, models, job records and spilled per-row state
    memory: int | None = None  # None: `DEFAULT_MEMORY_SHARE` of the runtime's
    device_memory: int = 16 << 30
    jobs: int = 4  # fits running at once
    queued: int = 256  # fits waiting
    uploads: int = 8
    streams: int = 256
    weight: float = 1.0  # of its turns and of its share of the cache
    job_seconds: float | None = None  # that one job may run; None: no limit

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not (0 < value < math.inf or (name == "queued" and value == 0)):
                raise ParamsError(f"{name} must be above 0, not {value}")


@dataclass(frozen=True)
class Tenant:
    name: str
    quota: Quota
    revoked: bool = False
    removed: bool = False


# The caller of a runtime that has no tenants. Each running job has a thread, so later ones queue.
OWNER = Tenant("", Quota(UNLIMITED, UNLIMITED, UNLIMITED, 64, UNLIMITED, UNLIMITED, UNLIMITED))


def _new_token() -> str:
    return "clio_" + secrets.token_urlsafe(32)


def _unknown(name: str) -> NotFoundError:
    return NotFoundError(f"there is no tenant named {name!r:.80}")


def _drop_objects(change: sqlite3.Connection, tenant: str) -> int:
    drop = "UPDATE entries SET name = NULL WHERE tenant = ? AND name IS NOT NULL"
    return change.execute(drop, (tenant,)).rowcount


def _digest(token: str) -> bytes:
    """A token is 256 random bits, so a fast hash is as safe as a slow one."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


@lru_cache(1024)
def _tenant(name: str, quota: str, revoked: int) -> Tenant:
    return Tenant(name, Quota(**json.loads(quota) or {}), bool(revoked), quota == _REMOVED)


class Tenants:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, name: str, quota: Quota | None = None) -> str:
        """Returns the token, which is stored nowhere. A revoked tenant that is added again keeps its data."""
        if not re.fullmatch(r"\w[\w.@-]{0,63}", name):
            raise ParamsError(f"a tenant's name is 1 to 64 letters, digits or _ . @ -, not {name!r:.80}")
        token = _new_token()
        with self._database.write() as change:
            if change.execute("DELETE FROM tenants WHERE name = ? AND quota = ?", (name, _REMOVED)).rowcount:
                _drop_objects(change, name)  # any that were being stored as it was removed
            change.execute("DELETE FROM tenants WHERE name = ? AND token_hash IS NULL", (name,))
            row = name, _digest(token), json.dumps(vars(quota or Quota()))
            if not change.execute("INSERT OR IGNORE INTO tenants VALUES (?, ?, ?)", row).rowcount:
                raise NameTakenError(f"the tenant {name!r} exists; `tenant rotate` gives it a new token")
        return token

    def find(self, name: str) -> Tenant | None:
        """Even one that was removed."""
        return OWNER if name == OWNER.name else next(iter(self._select("name = ?", name)), None)

    def get(self, name: str) -> Tenant:
        if (tenant := self.find(name)) is None or tenant.removed:
            raise _unknown(name)
        return tenant

    def rotate(self, name: str) -> str:
        """Returns a token that takes the place of the old one, or of a revoked one."""
        token = _new_token()
        with self._changing(name) as (change, _):
            change.execute("UPDATE tenants SET token_hash = ? WHERE name = ?", (_digest(token), name))
        return token

    def set_quota(self, name: str, **changes: Any) -> None:
        with self._changing(name) as (change, quota):
            text = json.dumps(vars(replace(quota, **changes)))
            change.execute("UPDATE tenants SET quota = ? WHERE name = ?", (text, name))

    def revoke(self, name: str) -> None:
        with self._changing(name) as (change, _):
            change.execute("UPDATE tenants SET token_hash = NULL WHERE name = ?", (name,))

    def remove(self, name: str) -> int:
        """Drop everything that it has stored too. Returns how many objects."""
        with self._changing(name) as (change, _):
            change.execute("UPDATE tenants SET token_hash = NULL, quota = ? WHERE name = ?", (_REMOVED, name))
            return _drop_objects(change, name)

    @contextmanager
    def _changing(self, name: str) -> Iterator[tuple[sqlite3.Connection, Quota]]:
        with self._database.write() as change:
            query = "SELECT quota FROM tenants WHERE name = ? AND quota != ?"
            if not (found := change.execute(query, (name, _REMOVED)).fetchone()):
                raise _unknown(name)
            yield change, Quota(**json.loads(found[0]))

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
        return self._select("quota != ?", _REMOVED)
