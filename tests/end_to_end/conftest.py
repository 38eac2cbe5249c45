from contextlib import ExitStack

import pytest

from tests.serving import ROOT, ServerProcess


@pytest.fixture(scope="session")
def with_toy(tmp_path_factory):
    """An environment in which a third party's module is installed, as pip would leave it."""
    installed = tmp_path_factory.mktemp("site") / "toy-1.0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1.0\n")
    points = "[chimod.modules]\ntoy = tests.end_to_end.puppet:Puppet\nbroken = no.such.package:Module\n"
    (installed / "entry_points.txt").write_text(points)
    return {"PYTHONPATH": f"{ROOT}:{installed.parent}"}


@pytest.fixture
def serve(with_toy):
    """Starts servers of the test's own."""
    with ExitStack() as running:
        yield lambda *flags, **more: running.enter_context(ServerProcess(*flags, env=with_toy, **more))


@pytest.fixture(scope="session")
def shared(with_toy):
    """A server with tenants, on a port. A test adds tenants of its own."""
    flags = (
        "--listen",
        "127.0.0.1:0",
        "--memory",
        "256MiB",
        "--metrics",
        "127.0.0.1:0",
        "--log-level",
        "debug",
    )
    with ServerProcess(*flags, tenants=["first"], env=with_toy) as running:
        yield running


@pytest.fixture
def tenant(shared):
    """Adds a tenant to the shared server, and returns its name."""

    def add(**quota):
        name = f"tenant{len(shared.tokens)}"
        shared.add_tenant(name, **quota)
        return name

    return add
