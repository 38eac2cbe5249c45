"""The parts of a runtime that jobs use."""

from chimod_server.engine.modules import Modules
from chimod_server.engine.workers import Workers
from chimod_server.runtime.objects.datasets import Datasets
from chimod_server.runtime.objects.ledger import Ledger
from chimod_server.runtime.objects.models import Models
from chimod_server.runtime.objects.store import Store
from chimod_server.runtime.scheduling.scheduler import Scheduler
from chimod_server.runtime.settings import Settings


class JobServices:
    settings: Settings
    modules: Modules
    workers: Workers | None
    store: Store
    ledger: Ledger
    datasets: Datasets
    models: Models
    scheduler: Scheduler
