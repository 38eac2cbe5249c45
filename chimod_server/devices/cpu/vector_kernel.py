"""Kernels that are vector code from end to end."""

from collections.abc import Callable
from typing import Any

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.vector import Emit, vector_code


def vector_kernel(emit: Emit) -> Callable[..., None]:
    """Make `emit(code, *arguments)` callable from Python as `f(*arguments)`."""
    body = vector_code()(emit)

    def call(*arguments: Any) -> None:
        body(*arguments)

    # Numba names the machine code after these, and two kernels must not share a name.
    call.__module__, call.__name__, call.__qualname__ = emit.__module__, emit.__name__, emit.__qualname__
    return kernel(call)
