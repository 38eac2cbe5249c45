"""The parts of a runtime that a tenant's backend is built from."""

from dataclasses import dataclass

from chimod_server.devices.cuda import Gpu
from chimod_server.engine.modules import Modules
from chimod_server.runtime.jobs.fits import Fits
from chimod_server.runtime.objects.datasets import Datasets
from chimod_server.runtime.objects.ledger import Ledger
from chimod_server.runtime.objects.models import ModelCache
from chimod_server.runtime.objects.store import Store
from chimod_server.runtime.scheduling.scheduler import Scheduler


@dataclass
class Services:
    """A forked child gets new parts in the same record."""

    modules: Modules
    gpu: Gpu
    store: Store
    ledger: Ledger
    datasets: Datasets
    scheduler: Scheduler
    fits: Fits
    models: ModelCache
