"""Numba's compiler, set up so that each piece of a kernel is optimized once and made machine code once.

Left alone, Numba optimizes a function three times, and does it all again in every function that calls it.
Here a function is either *separate*, and called by its name, or *merged* into its callers with no work of its
own.
"""

import copy
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from types import SimpleNamespace
from typing import Any

from llvmlite.binding import parse_bitcode
from llvmlite.binding.newpassmanagers import NewPassManager
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from chimod_server.devices.cpu.forks import held_across_forks

OPTIMIZATION = 2  # LLVM's level; 3 takes longer, and makes no kernel faster
WRAPPER = "_ZN7cpython"  # how the names begin of the functions that unpack Python's arguments

held_across_forks(global_compiler_lock._lock)


@cache
def _loaded() -> dict[str, Any]:
    """The libraries that have come from the disk, by name."""
    return {}


class Library(JITCodeLibrary):  # type: ignore[misc]
    """One function's LLVM code."""

    def __init__(self, codegen: Any, name: str, separate: bool = False) -> None:
        super().__init__(codegen, f"{name}-{uuid.uuid4().hex}")
        self.enable_object_caching()
        self.separate = separate
        self._shared_module: Any = None
        self._bitcode = b""  # of one that has come from the disk
        self.callees: dict[str, Library] = {}  # all the separate functions that it reaches, deepest first

    def add_linking_library(self, library: Any) -> None:
        if isinstance(library, Library):
            self.callees |= library.callees
            if library.separate:
                self.callees[library.name] = library
                return
        super().add_linking_library(library)

    def _optimize_functions(self, module: Any) -> None:
        """Nothing is optimized yet, and a wrapper never is: it is long, and runs once a call."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if function.name.startswith(WRAPPER):
                function.add_function_attribute("noinline")
                function.add_function_attribute("optnone")

    def _optimize_final_module(self) -> None:
        def optimize() -> None:
            builder = self._codegen._pass_builder(opt=OPTIMIZATION)
            passes = builder.getModulePassManager()
            passes.run(self._final_module, builder)
            NewPassManager._dispose(passes)  # llvmlite's own `close` misses this, and leaks megabytes
            passes.detach()

        _interruptibly(optimize)

    def _finalize_specific(self) -> None:
        if self._compiled_object is None:
            _interruptibly(super()._finalize_specific)
        else:
            super()._finalize_specific()

    def _get_module_for_linking(self) -> Any:
        if self._bitcode and self._shared_module is None:
            self._shared_module = parse_bitcode(self._bitcode)
        return super()._get_module_for_linking()

    def serialize_using_object_code(self) -> Any:
        """With its callees, so that no stored kernel needs another's file."""
        plain = JITCodeLibrary.serialize_using_object_code
        return [plain(each) for each in self.callees.values()], plain(self), self.separate

    @classmethod
    def _unserialize(cls, codegen: Any, state: Any) -> Any:
        (callees, own, separate), loaded = state, _loaded()
        for name, kind, code in (*callees, own):
            if name not in loaded:
                loaded[name] = library = super()._unserialize(codegen, (name, kind, code))
                library._name, (library._compiled_object, library._bitcode) = name, code
                library._shared_module.close()  # ten times the bitcode's size, and seldom wanted
                library._shared_module = None
        library = loaded[own[0]]
        library.separate, library.callees = separate, {name: loaded[name] for name, *_ in callees}
        return library


class _Merged(Library):
    """Code that only ever runs as a piece of its callers."""

    codegen = SimpleNamespace(set_env=lambda *_: None)  # there is no machine code to tell of its environment

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class Pipeline(Compiler):  # type: ignore[misc]
    """A kernel that takes a team is separate. So small kernels can still be merged into a caller's loop."""

    def _compile_bytecode(self) -> Any:
        state, codegen = self.state, self.state.targetctx.codegen()
        # It goes into the function's name, which must not meet that of one compiled in another process.
        state.func_id.unique_id = uuid.uuid4().int
        if state.flags.no_cpython_wrapper:
            state.library = _Merged(codegen, state.func_id.func_name)
        else:
            state.library = Library(codegen, state.func_id.func_name, state.func_id.arg_names[0] == "team")
        return super()._compile_bytecode()


@cache
def loading_context() -> Any:
    """The context in which to rebuild a stored kernel, so that it gets our kind of library."""
    codegen = copy.copy(cpu_target.target_context.codegen())
    codegen._library_class = Library
    return cpu_target.target_context.subtarget(_internal_codegen=codegen)


def _interruptibly(work: Callable[[], object]) -> None:
    """LLVM is deaf to Ctrl-C, and one that comes in its call back to Python is lost. So it gets a thread."""
    done: Future[None] = Future()

    def run() -> None:
        try:
            work()
        except Exception as error:
            done.set_exception(error)
        else:
            done.set_result(None)

    threading.Thread(target=run, name="chimod-llvm").start()
    done.result()
