"""What the processor that kernels are compiled for can do."""

from numba import config
from numba.core.codegen import get_host_cpu_features

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
REGISTERS, VECTOR_BYTES = (32, 64) if "+avx512bw" in _FEATURES else (16, 32)  # Arm's 32 of 16 pair up
HAS_AVX2 = "+avx2" in _FEATURES
HAS_HALF_FLOATS = "+f16c" in _FEATURES
HAS_BYTE_PRODUCTS = "+avx512vnni" in _FEATURES or "+avxvnni" in _FEATURES
