import os
import shutil

import pytest

from chimod_server.devices.cuda import Gpu, driver
from tests.chimod_server.modules.ml_kmeans.kernels.cuda import emulator

ON_CARD = bool(os.environ.get("CLIO_TEST_CARD"))  # set by scripts/gpu-check


@pytest.fixture
def emulate(monkeypatch):
    """Call it to give this machine an emulated card, and get its twin."""
    if not (shutil.which("g++") or os.environ.get("CI")):
        pytest.skip("the CUDA emulator needs g++")
    return lambda *args, **kwargs: emulator.install(monkeypatch, *args, **kwargs)


@pytest.fixture
def twin(emulate):
    return emulate()


# On a real card: as it is; held to two blocks, which so take many tiles each; and with sm_80's products.
@pytest.fixture(params=["whole", "two_blocks", "portable"] if ON_CARD else ["emulated"])
def open_gpu(request, monkeypatch):
    """Opens the real card under scripts/gpu-check, and otherwise the emulated one."""
    if request.param == "emulated":
        request.getfixturevalue("twin")
    elif request.param == "two_blocks":
        kernel = driver.Driver.kernel
        monkeypatch.setattr(driver.Driver, "kernel", lambda *args: (kernel(*args)[0], 2))
    elif request.param == "portable":
        monkeypatch.setattr(driver, "HOPPER", None)
    opened = []

    def open_one(memory=None, probes=()):
        opened.append(Gpu("cuda", memory, probes))
        return opened[-1]

    yield open_one
    for gpu in opened:
        gpu.close()
