import pytest

from tests.serving import ServerProcess


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """Keep the tests away from the server, the data and the token of whoever runs them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_RUNTIME_DIR", str(tmp_path_factory.mktemp("run", numbered=False)))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("share", numbered=False)))
        patch.delenv("CLIO_TOKEN", raising=False)
        patch.delenv("CLIO_TLS_CA", raising=False)
        yield


@pytest.fixture(params=["bounds and filters", "small fit"])
def each_dense_assigner(request, monkeypatch):
    """A test's few rows would reach only the assigner for small fits."""
    if request.param != "small fit":
        monkeypatch.setattr("chimod_server.modules.ml_kmeans.kernels.dense.small.MOST_TERMS", 0)


@pytest.fixture(scope="session")
def server():
    """One server with no tenants, shared by every test that neither stops it nor counts what it holds."""
    with ServerProcess("--memory", "1GiB") as running:
        yield running
