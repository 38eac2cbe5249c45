"""How CPU kernels are compiled: without the GIL, with IEEE arithmetic, and cached on disk."""

from collections.abc import Callable, Hashable
from typing import Any, cast

import numba

from chimod_server.devices.cpu.compiler import Pipeline
from chimod_server.devices.cpu.kernel_cache import KernelCache
from chimod_server.devices.cpu.pauses import explain_pauses

# Without Numba's runtime a kernel cannot allocate, and pays for no reference counts. Its caller owns
# every array, which is also how the memory budget comes to see them all.
_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "_nrt": False,
    "no_cfunc_wrapper": True,
    "pipeline_class": Pipeline,
}

explain_pauses()


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that Python calls."""
    compiled = numba.njit(**_OPTIONS)(function)
    compiled._cache = KernelCache(compiled)
    return cast(F, compiled)


def typed_by(form: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For a `kernel` with so many arrays that finding their types takes longer than a small call does.

    The types are found once for each value of `form(*arguments)`, which must determine them all.
    """

    def wrap(compiled: Any) -> Any:
        entries: dict[Hashable, Any] = {}

        def call(*arguments: Any) -> Any:
            key = form(*arguments)
            if key not in entries:
                entries[key] = compiled.compile(tuple(map(numba.typeof, arguments)))
            return entries[key](*arguments)

        return call

    return wrap


def part[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only kernels call, as a piece of each of them."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def frozen(array: Any) -> Any:
    """A read-only view, so that one compiled form serves callers' read-only and writable arrays."""
    view = array.view()
    view.setflags(False)
    return view
