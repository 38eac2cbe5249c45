"""A dataset on its way in. Until `finish` returns, it does not exist."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from chimod_server.devices.cpu.thread_pool import CORES
from chimod_server.passes.description import describe
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.widen import WIDENED_BYTES, widened
from chimod_server.runtime.objects.datasets import Datasets, Stored, details_of
from chimod_server.runtime.objects.store import after
from chimod_server.runtime.settings import format_size
from chimod_server.runtime.tenants import Tenant
from chimod_server.storage.catalog import Entry
from chimod_server.storage.directory import new_id
from chimod_server.storage.faults import storing
from chimod_server.storage.layout import Form
from chimod_server.storage.page_files import PageWriter
from clio_client.contract.backend import Dataset, DatasetOptions
from clio_client.contract.blocks import Block
from clio_client.contract.columns import in_order
from clio_client.errors import DataError, InputError, NameTakenError, ResourceError

PAGE_BYTES = (1 << 20, 4 << 20)
ENOUGH_PAGES = 16 * CORES  # to choose the larger size
FEWEST_FRAMES = 32  # that the memory limit must have room for


class Upload:
    def __init__(
        self, datasets: Datasets, tenant: Tenant, options: DatasetOptions, client: str, request_id: str
    ) -> None:
        self._store, self._tenant, self._options = datasets.store, tenant, options
        self._request_id = request_id
        self._memory = datasets.ledger.limit(tenant)
        self._client = None if options.name else client
        self._days = options.lifecycle_days or (None if options.name else datasets.temporary_days)
        if options.name and not options.replace:
            self._store.check_name(tenant, "dataset", options.name, request_id)
        self._id = new_id()
        self._nbytes = 0  # counted against the disk quota, until the catalog counts them
        self._info: RowsInfo | None = None
        self._writer: PageWriter | None = None
        self._lock = threading.RLock()
        self._open: ExitStack | None = ExitStack()
        self._open.enter_context(datasets.ledger.place(tenant, "uploads", tenant.quota.uploads))
        self._open.callback(lambda: self._charge(-self._nbytes))

    @property
    def rows(self) -> int:
        return self._info.rows if self._info else 0

    def append(self, block: Block) -> None:
        with self._step():
            block = in_order(block, self._info.columns if self._info else None)
            info = describe(block, self.rows)
            if self._info and self._info.stored_dtype != info.stored_dtype and self._info.dtype == info.dtype:
                if self._info.stored_as is not None:
                    self._widen_written(info.dtype)
                self._write_widened(block, info.dtype)
            else:
                self._write(block)
            self._info = self._info.followed_by(info) if self._info else info

    def _write(self, block: Block) -> None:
        form = Form.of(block)
        if self._writer is None:
            sizes = (min(nbytes, self._memory // FEWEST_FRAMES) for nbytes in PAGE_BYTES)
            paths = partial(self._store.directory.path, self._id)
            self._writer = PageWriter(paths, form, self._options.page_rows, *sizes)
        first = self._writer.form
        if (replace(form, dims=first.dims) if form.sparse else form) != first:
            raise DataError(f"the rows from {self.rows} are {form}, but those before are {first}")
        self._charge(block.nbytes + self._writer.table_bytes(len(block)))
        self._writer.append(block)
        if self._writer.frame_bytes > self._memory:
            raise ResourceError(
                f"a page of {format_size(self._writer.frame_bytes)} does not fit in the "
                f"{format_size(self._memory)} of memory; choose a smaller page_rows"
            )

    def _charge(self, nbytes: int) -> None:
        self._store.charge(self._tenant, nbytes)
        self._nbytes += nbytes

    def _write_widened(self, block: Block, dtype: np.dtype[Any]) -> None:
        for piece in block.pieces(WIDENED_BYTES // dtype.itemsize):
            self._write(Block(widened(piece.values, dtype), piece.weights))

    def _widen_written(self, dtype: np.dtype[Any]) -> None:
        """The first blocks were of one narrow type, but a later one is not."""
        assert self._writer is not None
        narrow, charged = self._writer, self._nbytes
        with narrow.taken_back(WIDENED_BYTES) as blocks:
            self._writer = None
            for block in blocks:
                self._write_widened(block, dtype)
        self._charge(-charged)

    def finish(self) -> Dataset:
        with self._step():
            if self._writer is None or self._info is None or not self._info.rows:
                raise DataError("the data has no rows")
            options = self._options
            details = details_of(self._info, self._writer.finish(ENOUGH_PAGES), options.cache_pages)
            self._charge(sum(map(len, self._info.columns or ())))
            entry = Entry(
                id=self._id,
                kind="dataset",
                tenant=self._tenant.name,
                name=options.name or f"tmp-{self._id}",
                details=details | {"days": self._days},
                nbytes=self._nbytes,
                expires=after(self._days),
                client=self._client,
                request_id=self._request_id or None,
            )
            if options.name:
                self._store.sync(self._id, "dataset")
            published = self._earlier() or self._publish(entry)
            self._close(keep=published is entry)
            return Stored.of(published).describe()

    def _publish(self, entry: Entry) -> Entry:
        try:
            self._store.publish(entry, self._options.replace, synced=entry.client is None)
        except NameTakenError:
            if earlier := self._earlier():  # two tries of one request met
                return earlier
            raise
        return entry

    def _earlier(self) -> Entry | None:
        return self._store.catalog.requested(self._tenant.name, "dataset", self._request_id)

    def abort(self) -> None:
        with self._lock:
            self._close(keep=False)

    @contextmanager
    def _step(self) -> Iterator[None]:
        with self._lock:
            if self._open is None:
                raise InputError("the upload has ended")
            try:
                with storing("write the dataset"):
                    yield
            except BaseException:
                self.abort()
                raise

    def _close(self, keep: bool) -> None:
        if self._open is not None:
            with self._open:
                self._open = None
                if not keep:
                    if self._writer:
                        self._writer.abandon()
                    self._store.delete_files(self._id, "dataset")
