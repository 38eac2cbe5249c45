import os
import shutil

import pytest

from chimod_server.devices.cuda import Gpu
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


@pytest.fixture
def open_gpu(request):
    """Opens the real card under scripts/gpu-check, and otherwise the emulated one."""
    if not ON_CARD:
        request.getfixturevalue("twin")
    opened = []

    def open_one(memory=None, probes=()):
        opened.append(Gpu("cuda", memory, probes))
        return opened[-1]

    yield open_one
    for gpu in opened:
        gpu.close()
