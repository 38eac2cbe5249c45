"""Vector code for Numba kernels, written as Python expressions that emit portable LLVM IR.

A function under `@vector_code` runs once, at compile time. Python loops and lists in it are unrolled, which
is how a tile comes to live in registers; `code.loop`, `code.strips` and `code.when` happen at run time.
Arithmetic is strict IEEE: nothing is fused or reordered unless it says so.
"""

from chimod_server.devices.cpu.vector.binding import Emit, vector_code
from chimod_server.devices.cpu.vector.code import Buffer, Code, Variable
from chimod_server.devices.cpu.vector.target import (
    HAS_AVX2,
    HAS_BYTE_PRODUCTS,
    HAS_HALF_FLOATS,
    REGISTERS,
    VECTOR_BYTES,
)
from chimod_server.devices.cpu.vector.values import F16, F32, F64, I1, I8, I16, I32, I64, Value, called

__all__ = [
    "F16",
    "F32",
    "F64",
    "HAS_AVX2",
    "HAS_BYTE_PRODUCTS",
    "HAS_HALF_FLOATS",
    "I1",
    "I8",
    "I16",
    "I32",
    "I64",
    "REGISTERS",
    "VECTOR_BYTES",
    "Buffer",
    "Code",
    "Emit",
    "Value",
    "Variable",
    "called",
    "vector_code",
]
