"""Tenants' objects on disk: each is published whole, counted against a quota, and kept while in use."""

import io
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from chimod_server.runtime.settings import format_size
from chimod_server.runtime.tenants import UNLIMITED, Tenant
from chimod_server.storage.catalog import Catalog, Entry, Kind, name_taken
from chimod_server.storage.directory import Directory, new_id, sync
from chimod_server.storage.faults import storing
from chimod_server.storage.records import Record
from clio_client.errors import ClioError, NotFoundError, ResourceError

DAY = 86400.0
PARTS: dict[Kind, tuple[str, ...]] = {
    "dataset": ("values", "indices", "ends", "weights", "pages"),
    "model": ("model",),
    "job": ("request", "checkpoint", "outcome"),
}

log = logging.getLogger(__name__)


def after(days: float | None) -> float | None:
    return None if days is None else time.time() + days * DAY


class Store:
    def __init__(self, directory: Directory, catalog: Catalog, durable: bool = True) -> None:
        """Unless it is `durable`, the directory is a temporary one, and nothing is worth a sync."""
        self.directory, self.catalog, self.durable = directory, catalog, durable
        self.on_drop: list[Callable[[str], None]] = []  # told as soon as an object has lost its name
        self.on_delete: list[Callable[[str], None]] = []
        self.borrowed: set[str] = set()  # objects whose files belong to the process that forked this one
        self._lock = threading.Lock()
        self._holds: Counter[str] = Counter()
        self._dropped: set[str] = set()  # those that are still held
        self._deferred: dict[str, Kind] = {}  # those whose files a backup is keeping
        self._drafted: Counter[str] = Counter()  # bytes by tenant that the catalog does not know of

    def find(self, tenant: Tenant, kind: Kind, name: str, object_id: str = "") -> Entry:
        """Another tenant's object looks the same as none. With an id, only that object will do."""
        found = name.isprintable() and self.catalog.find(tenant=tenant.name, kind=kind, name=name)
        if not found:
            raise NotFoundError(f"there is no {kind} named {name!r:.200}")
        if object_id and found[0].id != object_id:
            raise NotFoundError(f"that {kind} has been replaced; give the name {name!r} to use the new one")
        return found[0]

    def entries(self, tenant: Tenant, kind: Kind) -> list[Entry]:
        return [entry for entry in self.catalog.find(tenant=tenant.name, kind=kind) if entry.name]

    def check_name(self, tenant: Tenant, kind: Kind, name: str, request_id: str) -> None:
        """Refuse early what `publish` would refuse after all the work."""
        found = self.catalog.find(tenant=tenant.name, kind=kind, name=name)
        if found and found[0].request_id != request_id:
            raise name_taken(kind, name)

    def hold(self, look_up: Callable[[], Entry]) -> Entry:
        """Keep an object's files until `release`, even if it is dropped, and keep it from expiring."""
        with self._lock:
            entry = look_up()
            self._holds[entry.id] += 1
            return entry

    def release(self, entry: Entry) -> None:
        with self._lock:
            self._holds[entry.id] -= 1
            if self._holds[entry.id]:
                return
            del self._holds[entry.id]
            if entry.id not in self._dropped:
                return
        self._delete_when_free(entry.id, entry.kind)

    def in_use(self, entry: Entry) -> bool:
        return entry.id in self._holds

    def check_disk(self, tenant: Tenant, nbytes: int) -> None:
        if tenant.quota.disk != UNLIMITED:
            used = self.disk_used(tenant)
            if used + nbytes > tenant.quota.disk:
                raise ResourceError(
                    f"this needs {format_size(nbytes)} more of disk, and {format_size(used)} of the "
                    f"disk quota of {format_size(tenant.quota.disk)} is in use"
                )

    def charge(self, tenant: Tenant, nbytes: int) -> None:
        """Count bytes that are about to be written. Negative ones were deleted, or are in the catalog now."""
        with self._lock:
            if nbytes > 0:
                self.check_disk(tenant, nbytes)
            self._drafted[tenant.name] += nbytes

    def publish(self, entry: Entry, replace: bool | str = False, synced: bool = True) -> None:
        if old := self.catalog.add(entry, replace, synced and self.durable):
            self._delete_when_free(old, entry.kind)

    def add(
        self, tenant: Tenant, entry: Entry, part: str, record: Record, replace: bool | str = False
    ) -> None:
        """Write and publish an object that is a single record."""
        try:
            with self.writing(tenant, entry.id, part, record, f"{entry.kind} {entry.name!r}"):
                self.publish(entry._replace(nbytes=record.nbytes), replace)
        except ClioError:
            self.delete_files(entry.id, entry.kind)
            raise

    @contextmanager
    def writing(self, tenant: Tenant, object_id: str, part: str, record: Record, what: str) -> Iterator[None]:
        """Write a record within the tenant's quota. Meanwhile the caller enters it in the catalog."""
        self.charge(tenant, record.nbytes)
        try:
            record.write(self.directory.path(object_id, part), what, self.durable)
            yield
        finally:
            self.charge(tenant, -record.nbytes)

    def sync(self, object_id: str, kind: Kind) -> None:
        if self.durable:
            with storing(f"write a {kind}"):
                sync([*filter(Path.exists, self._paths(object_id, kind)), self.directory.objects])

    def drop(self, entry: Entry) -> None:
        """The name is free at once; the files go when no job holds them."""
        free_name = partial(self.catalog.update, entry.id, self.durable and entry.client is None, name=None)
        try:
            free_name()
        except ClioError:  # on a full disk even that needs room, which only the files can give
            with self._lock, self.directory.deleting_files() as allowed:
                if allowed and entry.id not in self._holds:
                    self.delete_files(entry.id, entry.kind)
            self.catalog.database.reuse_log()
            free_name()
        self._delete_when_free(entry.id, entry.kind)

    def _delete_when_free(self, object_id: str, kind: Kind) -> None:
        for tell in self.on_drop:
            tell(object_id)
        with self._lock:
            if object_id in self._holds:
                self._dropped.add(object_id)
                return
            self._dropped.discard(object_id)
        for forget in self.on_delete:
            forget(object_id)
        self._delete(object_id, kind)

    def _delete(self, object_id: str, kind: Kind) -> bool:
        """Returns False if it is put off."""
        try:
            with storing(f"delete a {kind}"), self.directory.deleting_files() as allowed:
                if not allowed:
                    self._deferred[object_id] = kind
                    return False
                self.delete_files(object_id, kind)
                self.catalog.delete(object_id)
        except ClioError:
            log.exception("a dropped object is left for the next start to sweep")
        return True

    def delete_deferred(self) -> None:
        """What was dropped during a backup, if that has ended."""
        while self._deferred and self._delete(*self._deferred.popitem()):
            pass

    def delete_files(self, object_id: str, kind: Kind) -> None:
        if object_id not in self.borrowed:
            with storing(f"delete a {kind}"):
                for path in self._paths(object_id, kind):
                    path.unlink(missing_ok=True)

    def _paths(self, object_id: str, kind: Kind) -> list[Path]:
        return [self.directory.path(object_id, part) for part in PARTS[kind]]

    def delete_dropped(self) -> None:
        """Finish the drops that a restart cut short. Jobs that resume must hold their datasets first."""
        for entry in self.catalog.find(name=None):
            self._delete_when_free(entry.id, entry.kind)

    def drop_all(self, tenant: str) -> None:
        for entry in self.catalog.find(tenant=tenant):
            if entry.name is None:
                self._delete_when_free(entry.id, entry.kind)
            else:
                self.drop(entry)

    def disk_used(self, tenant: Tenant) -> int:
        return self.catalog.disk_used(tenant.name) + self._drafted[tenant.name]

    def spill_file(self, tenant: Tenant, nbytes: int) -> IO[bytes]:
        """A nameless file, which counts against the tenant's quota until it is closed."""
        self.charge(tenant, nbytes)
        with storing("make a file for per-row state"):
            return _Spill(self.directory.path(new_id(), "spill"), partial(self.charge, tenant, -nbytes))


class _Spill(io.FileIO):
    def __init__(self, path: Path, on_close: Callable[[], None]) -> None:
        self._closers = ExitStack()
        with ExitStack() as unless_made:
            unless_made.callback(on_close)
            super().__init__(path, "x+")
            path.unlink()
            self._closers = unless_made.pop_all()

    def close(self) -> None:
        with self._closers:
            super().close()
