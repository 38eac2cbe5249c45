"""Test equipment: a card made of g++ and Python, put where CuPy would be. The product knows nothing of it."""

import sys
from types import SimpleNamespace

from chimod_server.devices.cuda import gpu
from tests.chimod_server.modules.ml_kmeans.kernels.cuda.emulator.compiler import BUILDS, Nvrtc
from tests.chimod_server.modules.ml_kmeans.kernels.cuda.emulator.twin import Twin


def install(patch, edits=(), **card):
    """From now until the MonkeyPatch is undone, this machine has a card. Returns its twin."""
    twin = Twin(**card)
    cuda = SimpleNamespace(runtime=twin, driver=twin, nvrtc=Nvrtc(edits))
    patch.setitem(sys.modules, "cupy.cuda", cuda)
    patch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda, empty=twin.empty))
    patch.setattr(gpu, "_installed", lambda: True)
    patch.setenv("XDG_CACHE_HOME", str(BUILDS))
    return twin
