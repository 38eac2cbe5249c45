"""Models saved by name, and those of them that are kept in memory, ready to predict."""

import threading
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from chimod_server.engine.modules import Modules
from chimod_server.engine.ready import ReadyModel
from chimod_server.runtime.objects.ledger import Ledger
from chimod_server.runtime.objects.sizes import bytes_of
from chimod_server.runtime.objects.store import Store, after
from chimod_server.runtime.tenants import Tenant
from chimod_server.storage.catalog import Entry
from chimod_server.storage.directory import new_id
from chimod_server.storage.eviction import Prefix
from chimod_server.storage.records import Record, read_record
from clio_client.contract.backend import ModelInfo, SaveAs
from clio_client.contract.results import Model


def describe(entry: Entry) -> ModelInfo:
    return ModelInfo(entry.name or "", **entry.details)


def _details(model: Model) -> dict[str, Any]:
    k, dims = model.centers.shape
    return {"module": model.module, "metric": model.metric, "k": k, "dims": dims}


@dataclass(eq=False)
class Slot:
    """A saved model's place in the cache, from its first use until it loses its name."""

    tenant: Tenant
    entry: Entry
    ready: ReadyModel | None = None  # None while it is not in memory
    room: Prefix | None = None
    loading: threading.Lock = field(default_factory=threading.Lock)

    def empty(self) -> None:
        self.ready = self.room = None


class Models:
    """One in memory counts in the ledger as an idle dataset of one page does, and gives way likewise."""

    def __init__(self, store: Store, ledger: Ledger, modules: Modules) -> None:
        self._store, self._ledger, self._modules = store, ledger, modules
        self._pool = ledger.pool
        self._by_id: dict[str, Slot] = {}
        self._by_name: dict[tuple[str, str | None], Slot] = {}
        self._update_locks: WeakValueDictionary[tuple[str, str], threading.Lock] = WeakValueDictionary()
        store.on_drop.append(self._forget)

    def save(self, tenant: Tenant, model: Model, save_as: SaveAs, request_id: str = "") -> ModelInfo:
        if earlier := self._store.catalog.requested(tenant.name, "model", request_id):
            return describe(earlier)
        entry = Entry(new_id(), "model", tenant.name, save_as.name, _details(model))
        entry = entry._replace(expires=after(save_as.lifecycle_days), request_id=request_id or None)
        self._store.add(tenant, entry, "model", Record(vars(model)), save_as.replace)
        return describe(entry)

    def supersede(self, tenant: Tenant, old: Entry, model: Model) -> None:
        """Take the name and the expiry of `old`, unless that has been dropped or replaced."""
        entry = old._replace(id=new_id(), details=_details(model), request_id=None)
        self._store.add(tenant, entry, "model", Record(vars(model)), replace=old.id)

    def update_lock(self, tenant: Tenant, name: str) -> threading.Lock:
        with self._pool.lock:
            return self._update_locks.setdefault((tenant.name, name), threading.Lock())

    def read(self, tenant: Tenant, name: str) -> tuple[Entry, Model]:
        """From its file, past the cache."""
        entry = self._store.hold(partial(self._store.find, tenant, "model", name))
        try:
            return entry, self._load(entry)
        finally:
            self._store.release(entry)

    def _load(self, entry: Entry) -> Model:
        path = self._store.directory.path(entry.id, "model")
        return Model.stored(**read_record(path, f"model {entry.name!r}"))

    def cached(self, tenant: Tenant, name: str) -> tuple[ReadyModel, Slot] | None:
        """A model that is in memory. This reads no file and waits for none."""
        with self._pool.lock:
            slot = self._by_name.get((tenant.name, name))
            if slot is None or slot.ready is None or slot.room is None:
                return None
            self._pool.grow(slot.room)  # which makes it the most recently used
            return slot.ready, slot

    def ready(self, tenant: Tenant, name: str) -> tuple[ReadyModel, Slot]:
        """Callers that come at the same time share one reading of the file."""
        slot: Slot

        def look_up() -> Entry:  # under the store's lock, so that a drop cannot pass unseen in between
            nonlocal slot
            entry = self._store.find(tenant, "model", name)
            with self._pool.lock:
                slot = self._by_id.setdefault(entry.id, Slot(tenant, entry))
                self._by_name[tenant.name, name] = slot
            return entry

        entry = self._store.hold(look_up)
        try:
            with slot.loading:
                if (ready := slot.ready) is None:
                    model = self._load(entry)
                    ready = ReadyModel(model, self._modules.get(model.module))
                    self.keep(ready, slot)
                return ready, slot
        finally:
            self._store.release(entry)

    def keep(self, ready: ReadyModel, slot: Slot) -> None:
        """Count a model at its present size, if there is room; otherwise let it go."""
        nbytes = bytes_of(ready.model) + (ready.prepared.nbytes if ready.prepared else 0)
        with self._pool.lock:
            unchanged = slot.ready is ready and slot.room is not None and slot.room.nbytes == nbytes
            if unchanged or slot.entry.id not in self._by_id:
                return
            self._evict(slot)
            room = Prefix(self._ledger.share(slot.tenant), [0, nbytes], slot.empty)
            self._pool.grow(room)
            if room.pages:
                slot.ready, slot.room = ready, room

    def _forget(self, object_id: str) -> None:
        with self._pool.lock:
            if slot := self._by_id.pop(object_id, None):
                self._evict(slot)
                if self._by_name.get(key := (slot.tenant.name, slot.entry.name)) is slot:
                    del self._by_name[key]

    def _evict(self, slot: Slot) -> None:
        if slot.room:
            self._pool.remove(slot.room)
