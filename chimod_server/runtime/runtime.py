"""One process's share of a machine, and everything stored in its data directory."""

import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from chimod_server.devices.cuda import Gpu
from chimod_server.engine.modules import Modules
from chimod_server.engine.workers import Workers
from chimod_server.passes.resources import FixedBudget, Resources
from chimod_server.runtime.backend import TenantBackend
from chimod_server.runtime.jobs.fits import Fits
from chimod_server.runtime.metrics import Metric, measure
from chimod_server.runtime.objects.datasets import Datasets
from chimod_server.runtime.objects.ledger import Ledger
from chimod_server.runtime.objects.models import Models
from chimod_server.runtime.objects.store import Store
from chimod_server.runtime.scheduling.scheduler import Scheduler
from chimod_server.runtime.services import Services
from chimod_server.runtime.settings import Settings
from chimod_server.runtime.tenants import OWNER, Tenant, Tenants
from chimod_server.runtime.upkeep import Upkeep
from chimod_server.storage.catalog import Catalog
from chimod_server.storage.database import Database
from chimod_server.storage.directory import Directory
from chimod_server.storage.faults import storing
from clio_client.errors import DeviceError


def _remove(directory: Path, maker: int) -> None:
    if os.getpid() == maker:  # a forked child leaves it to its parent
        shutil.rmtree(directory, ignore_errors=True)


class Runtime(Services):
    def __init__(self, settings: Settings, on_fatal: Callable[[DeviceError], None] | None = None) -> None:
        """Lock the data directory, sweep it, and resume its jobs."""
        self.settings = settings
        self.fault: DeviceError | None = None
        self.modules = Modules()
        self._on_fatal = on_fatal
        self.gpu = Gpu(settings.device, settings.device_memory, [self.modules.probe], self._faulted)
        self.workers = None
        with ExitStack() as closers:
            self._open_storage(closers)
            if settings.scheduler is not None:
                self.workers = Workers.of(
                    settings.scheduler, {}, device=settings.device, device_memory=settings.device_memory
                )
                closers.callback(self.workers.exchange.close)
                self.workers.exchange.client()  # now, or jobs that resume would fail for want of it
            closers.callback(self.modules.close)
            closers.callback(self.gpu.close)
            if settings.data_dir is not None or settings.device == "cuda":  # else when a fit is worth it
                self.gpu.start()
            self._begin()
            closers.callback(self._end)
            with storing("sweep the data directory"):
                self._directory.sweep(self._catalog.ids())
            self.fits.resume(self.tenants)
            self.store.delete_dropped()
            self.upkeep.start()  # only now do jobs hold the datasets whose time ran out meanwhile
            self._closers = closers.pop_all()

    def _open_storage(self, closers: ExitStack) -> None:
        root = self.settings.data_dir
        if root is None:
            with storing("make a temporary directory"):
                temporary = Path(tempfile.mkdtemp(prefix="clio-"))
            closers.callback(_remove, temporary, os.getpid())
            self._directory, database = Directory(temporary), Database(None)
        else:
            self._directory = Directory(Path(root))
            closers.enter_context(self._directory.serving())
            database = Database(self._directory)
        closers.callback(database.close)
        self._directory.upgrade()
        self._catalog, self.tenants = Catalog(database), Tenants(database)

    def _begin(self) -> None:
        """Make everything that has a lock or a thread."""
        self.store = Store(self._directory, self._catalog, durable=self.settings.data_dir is not None)
        self.store.on_delete.append(self.gpu.drop)
        self.ledger = Ledger(self.settings.memory, self.store)
        self.datasets = Datasets(self.store, self.ledger, self.settings.temporary_days)
        self.models = Models(self.store, self.ledger, self.modules)
        self.scheduler = Scheduler(self.ledger, self.gpu)
        self.fits = Fits(self)
        self.upkeep = Upkeep(self)

    def _faulted(self, reason: str) -> None:
        """The job that met the fault fails, so it cannot bring down the next server too. Others resume."""
        self.fault = DeviceError(f"the GPU faulted: {reason}")
        if self._on_fatal:
            self.scheduler.park()
            self._on_fatal(self.fault)

    def after_fork(self) -> None:
        """In a child, carry on with the parent's datasets but none of its jobs. For a temporary runtime."""
        self._begin()
        self.store.borrowed = self._catalog.ids()
        self.upkeep.start()

    def backend(self, tenant: Tenant = OWNER, client: str = "") -> TenantBackend:
        """`client` identifies the maker of unnamed datasets, which go when its backend is closed."""
        return TenantBackend(self, tenant, client)

    def resources(self) -> Resources:
        """For a fit on the caller's own array: this runtime's device and its bound on memory."""
        return Resources(FixedBudget(self.settings.memory // 2), device=self.gpu.share())

    def metrics(self) -> list[Metric]:
        return sorted(measure(self), key=lambda metric: metric.name)

    def _end(self) -> None:
        self.upkeep.stop()
        self.scheduler.drain(0)
        self.datasets.close()

    def close(self) -> None:
        self._closers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
