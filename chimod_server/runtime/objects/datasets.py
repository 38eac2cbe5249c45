"""Stored datasets: their descriptions, and their page caches."""

import json
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from xxhash import xxh3_64_intdigest

from chimod_server.devices.cpu.thread_pool import CORES
from chimod_server.engine.placement import predict_dtype
from chimod_server.passes.paged_source import PagedSource
from chimod_server.passes.source import RowsInfo
from chimod_server.runtime.objects.ledger import Ledger
from chimod_server.runtime.objects.store import Store
from chimod_server.runtime.tenants import OWNER, Tenant
from chimod_server.storage.catalog import Entry
from chimod_server.storage.layout import Form
from chimod_server.storage.page_cache import TABLE_BYTES, Counts, PageCache
from chimod_server.storage.page_files import Written, read_layout
from clio_client.contract.backend import Dataset
from clio_client.contract.results import Model
from clio_client.errors import StorageError

IDLE_CACHES = 256  # the most that keep pages while no job reads them; each has some uncounted overhead


@dataclass(frozen=True)
class Stored:
    """A dataset's entry in the catalog, decoded."""

    entry: Entry
    info: RowsInfo
    written: Written
    cache_pages: int | None

    @classmethod
    def of(cls, entry: Entry) -> Stored:
        kept = entry.details
        return cls(entry, RowsInfo.from_details(kept), Written(**kept["written"]), kept["cache_pages"])

    @property
    def form(self) -> Form:
        info = self.info
        return Form(info.dims, info.stored_dtype, info.nonzeros is not None, info.weights is not None)

    def describe(self) -> Dataset:
        form, written = self.form, self.written
        return Dataset(
            name=self.entry.name or "",
            rows=self.info.rows,
            dims=form.dims,
            pages=written.pages,
            page_rows=written.page_rows,
            cache_pages=self.cache_pages,
            dtype=form.dtype.name,
            sparse=form.sparse,
            weighted=form.weighted,
            nbytes=sum(form.offsets(self.info.rows, self.info.nonzeros)),
            id=self.entry.id,
        )


def details_of(info: RowsInfo, written: Written, cache_pages: int | None) -> dict[str, Any]:
    details = info.details() | {"cache_pages": cache_pages, "written": written._asdict()}
    return details | {"digest": _digest(details)}


def _digest(details: dict[str, Any]) -> int:
    """Of all that a fit trusts. The pages' own checksums cannot tell if it has changed."""
    trusted = {key: value for key, value in details.items() if key not in ("digest", "days")}
    return xxh3_64_intdigest(json.dumps(trusted, sort_keys=True).encode())


def _intact(entry: Entry) -> Entry:
    """An entry of format 1 has no digest, and is only compared with the dataset's table of pages."""
    if "digest" in entry.details and entry.details["digest"] != _digest(entry.details):
        raise _damaged(entry)
    return entry


def _named(entry: Entry) -> str:
    return f"dataset {entry.name!r}" if entry.name else "a dropped dataset"


def _damaged(entry: Entry) -> StorageError:
    return StorageError(f"the catalog's entry for {_named(entry)} is damaged; register the data again")


class Datasets:
    def __init__(self, store: Store, ledger: Ledger, temporary_days: float) -> None:
        self.store, self.ledger, self.temporary_days = store, ledger, temporary_days
        self.used_at: dict[str, float] = {}  # by id; a temporary dataset expires only when unused
        self.page_counts: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._caches: dict[tuple[str, str], PageCache] = {}  # by id and tenant; oldest use first
        store.on_delete.append(self._forget)

    def hold(self, tenant: Tenant, name: str, dataset_id: str) -> Stored:
        entry = self.store.hold(lambda: _intact(self.store.find(tenant, "dataset", name, dataset_id)))
        return Stored.of(entry)

    def hold_by_id(self, dataset_id: str) -> Stored:
        """For a job that resumes: its dataset may have lost its name."""
        if not (found := self.store.catalog.find(id=dataset_id)):
            raise StorageError("the job's dataset is no longer stored")
        return Stored.of(self.store.hold(lambda: _intact(found[0])))

    def release(self, stored: Stored) -> None:
        self.used_at[stored.entry.id] = time.time()
        self.store.release(stored.entry)

    @contextmanager
    def handing_over(self, stored: Stored) -> Iterator[Stored]:
        """A held dataset, on its way to the job that will release it. If the job is refused, this does."""
        try:
            yield stored
        except BaseException:
            self.release(stored)
            raise

    def need(self, tenant: Tenant, stored: Stored) -> int:
        """The memory that a job must have in order to read the dataset with none of it cached."""
        written = stored.written
        frames = min(self._spare_frames(tenant, stored), written.pages)
        return frames * written.frame_bytes + written.pages * TABLE_BYTES

    def _spare_frames(self, tenant: Tenant, stored: Stored) -> int:
        affordable = self.ledger.limit(tenant) // (4 * stored.written.frame_bytes)
        return max(1, min(CORES, stored.cache_pages or CORES, affordable))

    @contextmanager
    def open(
        self, tenant: Tenant, stored: Stored, model: Model | None = None, rows: range | None = None
    ) -> Iterator[PagedSource]:
        """A held dataset as a job's source: as stored, or as `model` would predict on all or some rows."""
        key, counts = (stored.entry.id, tenant.name), Counts()
        with self._lock:
            cache = self._caches.pop(key) if key in self._caches else self._new_cache(tenant, stored)
            self._caches[key] = cache
            cache.open()
            if len(self._caches) > IDLE_CACHES:
                for other in [other for other, each in self._caches.items() if not each.users][:-IDLE_CACHES]:
                    self._caches.pop(other).clear()
        try:
            if model is None:
                yield PagedSource(cache, stored.info, counts, cache_key=(stored.entry.id,))
            else:
                rows, dtype = rows or range(stored.info.rows), predict_dtype(model, stored.info.dtype)
                nonzeros = stored.info.nonzeros and cache.layout.nonzeros_near(rows)
                info = replace(stored.info, rows=len(rows), dtype=dtype, weights=None, nonzeros=nonzeros)
                yield PagedSource(cache, info, counts, rows.start)
        finally:
            cache.close()
            with self._lock:
                self.page_counts.update(vars(counts))

    @contextmanager
    def reading(self, dataset: Dataset, model: Model | None = None) -> Iterator[PagedSource]:
        """The owner's dataset outside any job, as `open` gives it."""
        stored = self.hold(OWNER, dataset.name, dataset.id)
        try:
            with self.open(OWNER, stored, model) as source:
                yield source
        finally:
            self.release(stored)

    def _new_cache(self, tenant: Tenant, stored: Stored) -> PageCache:
        paths = partial(self.store.directory.path, stored.entry.id)
        what = _named(stored.entry)
        layout = read_layout(paths, stored.form, stored.written.checksum, what)
        listed = stored.info.rows, stored.info.nonzeros or 0, stored.written.pages, stored.written.frame_bytes
        if listed != (layout.rows[-1], layout.nonzeros[-1], layout.pages, sum(layout.largest())):
            raise _damaged(stored.entry)
        most, spare = stored.cache_pages or layout.pages, self._spare_frames(tenant, stored)
        return PageCache(paths, layout, what, self.ledger.pool, self.ledger.share(tenant), most, spare)

    def close(self) -> None:
        for dataset_id, _ in list(self._caches):
            self._forget(dataset_id)

    def _forget(self, dataset_id: str) -> None:
        self.used_at.pop(dataset_id, None)
        with self._lock:
            caches = [self._caches.pop(key) for key in list(self._caches) if key[0] == dataset_id]
        for cache in caches:
            cache.clear()
