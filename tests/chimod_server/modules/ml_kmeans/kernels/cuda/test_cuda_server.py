"""A real server process on the emulated card."""

import signal
import sys

import pytest

from clio_client import ClioError, KMeansParams
from tests import oracle, serving
from tests.chimod_server.modules.ml_kmeans.cases import rows_of
from tests.serving import ServerProcess, eventually

ROWS = rows_of("blobs", 500, 40)
PARAMS = KMeansParams(9, 2, init_centroids=ROWS[:9])
MAIN = """
import os, signal, pytest
from chimod_server.cli import main
from tests.chimod_server.modules.ml_kmeans.kernels.cuda import emulator
twin = emulator.install(pytest.MonkeyPatch(), major=int(os.environ["MAJOR"]))
signal.signal(signal.SIGUSR1, lambda *_: (setattr(twin, "fault", 700), os.write(2, b"card broken\\n")))
raise SystemExit(main())
"""


@pytest.fixture(autouse=True)
def _emulated_command(emulate, monkeypatch):
    monkeypatch.setattr(serving, "COMMAND", [sys.executable, "-c", MAIN])


def test_it_serves_until_a_fault_and_then_exits():
    with ServerProcess("--device", "cuda", "--device-memory", "8MiB", env={"MAJOR": "9"}) as server:
        client = server.client()
        status = client.status()
        assert (status.devices, status.memory["device_limit"]) == (("cpu", "cuda"), 8 << 20)
        result = client.fit(ROWS, PARAMS, labels=True)
        assert result.device == "cuda"
        oracle.assert_same(result, oracle.fit(ROWS, ROWS[:9], 2))

        server.process.send_signal(signal.SIGUSR1)
        eventually(lambda: "card broken" in server.log())
        with pytest.raises(ClioError):
            client.fit(ROWS, PARAMS, timeout=2)
        assert server.process.wait(60) == 1
        assert "the GPU faulted" in server.log().splitlines()[-1]


def test_it_does_not_start_on_an_unusable_card():
    refused = pytest.raises(RuntimeError, match="cannot use the GPU: the card is sm_70")
    with refused, ServerProcess("--device", "cuda", env={"MAJOR": "7"}):
        pass
