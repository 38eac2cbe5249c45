"""Models saved by name."""

from functools import partial

from chimod_server.runtime.objects.store import Store, after
from chimod_server.runtime.tenants import Tenant
from chimod_server.storage.catalog import Entry
from chimod_server.storage.directory import new_id
from chimod_server.storage.records import Record, read_record
from clio_client.contract.backend import ModelInfo, SaveAs
from clio_client.contract.results import Model


def describe(entry: Entry) -> ModelInfo:
    return ModelInfo(entry.name or "", **entry.details)


def save(store: Store, tenant: Tenant, model: Model, save_as: SaveAs, request_id: str) -> ModelInfo:
    if earlier := store.catalog.requested(tenant.name, "model", request_id):
        return describe(earlier)
    k, dims = model.centers.shape
    details = {"module": model.module, "metric": model.metric, "k": k, "dims": dims}
    expires = after(save_as.lifecycle_days)
    entry = Entry(
        new_id(), "model", tenant.name, save_as.name, details, expires=expires, request_id=request_id or None
    )
    store.add(tenant, entry, "model", Record(vars(model)), save_as.replace)
    return describe(entry)


def hold(store: Store, tenant: Tenant, name: str) -> Entry:
    return store.hold(partial(store.find, tenant, "model", name))


def load(store: Store, entry: Entry) -> Model:
    return Model.stored(**read_record(store.directory.path(entry.id, "model"), f"model {entry.name!r}"))
