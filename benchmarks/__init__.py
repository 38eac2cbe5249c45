"""The suites behind `scripts/bench`. Each is a module that can be run with `python -m`."""

import os
from pathlib import Path

# The OpenBLAS in faiss' wheel is older than some CPUs, and gives those its slowest kernels. Each OpenBLAS
# reads this as it loads, so it is set before any suite imports one.
_info = Path("/proc/cpuinfo")
_flags = _info.read_text().split() if _info.exists() else []
if "avx2" in _flags:
    os.environ["OPENBLAS_CORETYPE"] = "SkylakeX" if "avx512bw" in _flags else "Haswell"
