from contextlib import ExitStack

import pytest

from chimod_server.runtime.runtime import Runtime
from chimod_server.runtime.settings import Settings
from chimod_server.runtime.tenants import Quota
from clio_client import KMeansClient


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts runtimes on one data directory, with the toy module installed as pip would leave it."""
    installed = tmp_path / "site" / "toy-1.0.dist-info"
    installed.mkdir(parents=True)
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text(
        "[chimod.modules]\ntoy = tests.chimod_server.runtime.toy:Toy\n"
    )
    monkeypatch.syspath_prepend(installed.parent)
    with ExitStack() as running:
        defaults = {"data_dir": tmp_path / "data", "memory": 64 << 20, "device": "cpu"}
        yield lambda **settings: running.enter_context(Runtime(Settings(**defaults | settings)))


@pytest.fixture
def runtime(start):
    return start()


@pytest.fixture
def owner(runtime):
    return KMeansClient(backend=runtime.backend())


@pytest.fixture
def toy(runtime):
    return runtime.modules.get("toy")


@pytest.fixture
def tenant(runtime):
    """Adds a tenant, and returns its client."""

    def add(name, **quota):
        token = runtime.tenants.add(name, Quota(**quota))
        return KMeansClient(backend=runtime.backend(runtime.tenants.authenticate(token)))

    return add


@pytest.fixture
def files(tmp_path):
    return lambda pattern="*": sorted((tmp_path / "data" / "objects").glob(pattern))
