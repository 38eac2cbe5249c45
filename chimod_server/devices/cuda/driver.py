"""Every call that we make to CuPy, and the one place where its errors become ours.

CuPy's own kernels flush subnormals and need CUDA's headers, so none of them is ever run.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from numpy.typing import DTypeLike

from clio_client.errors import ClioError, DeviceError, ResourceError

OUT_OF_MEMORY = 2
# After one of these CUDA answers nothing more in this process: bad ECC, addresses, instructions, time-outs.
STICKY = frozenset({214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 810, 911, 999})
PROCESSORS, MAJOR, MINOR = 16, 75, 76  # in cudaDeviceAttr
HOPPER = 9, 0  # whose fastest products need a target of their own


class Driver:
    """The first visible card. Addresses, streams, events and kernels are plain integers."""

    def __init__(self, on_fault: Callable[[str], None]) -> None:
        try:
            from cupy import empty
            from cupy.cuda import driver, nvrtc, runtime
        except ImportError as error:
            raise DeviceError(
                f"CuPy cannot be imported ({error}); install clio-ml[cuda12] or clio-ml[cuda13]"
            ) from error
        self._runtime, self._driver, self._nvrtc, self._empty = runtime, driver, nvrtc, empty
        self._on_fault, self._fault = on_fault, ""
        self._handles, self._closed = ExitStack(), False
        self.processors, major, minor = (
            int(self._call(runtime.deviceGetAttribute, code, 0)) for code in (PROCESSORS, MAJOR, MINOR)
        )
        self.architecture = "sm_90a" if (major, minor) == HOPPER else f"sm_{major}{minor}"
        if major < 8:
            raise DeviceError(f"the card is {self.architecture}, and the kernels need sm_80 or later")

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        if self._fault:
            raise DeviceError(self._fault)
        if self._closed and function not in (self._runtime.free, self._runtime.freeHost):
            raise DeviceError("the runtime is closed")  # CUDA would not notice a stream that is destroyed
        try:
            return function(*args)
        except (self._runtime.CUDARuntimeError, self._driver.CUDADriverError) as error:
            if error.status == OUT_OF_MEMORY:
                raise ResourceError(f"CUDA is out of memory ({error})") from error
            if error.status not in STICKY:
                raise DeviceError(f"CUDA failed ({error})") from error
            self._fault = f"the GPU faulted, and cannot be used again by this process ({error})"
            self._on_fault(self._fault)
            raise DeviceError(self._fault) from error

    @contextmanager
    def current(self) -> Iterator[None]:
        """Give this thread the card's context, and afterwards the one that its own code had chosen."""
        before = self._call(self._runtime.getDevice)
        self._call(self._runtime.setDevice, 0)
        try:
            yield
        finally:
            if before:
                self._call(self._runtime.setDevice, before)

    def free_bytes(self) -> int:
        return int(self._call(self._runtime.memGetInfo)[0])

    def allocate(self, nbytes: int, pinned: bool = False) -> int:
        if pinned:
            return int(self._call(self._runtime.hostAlloc, nbytes, self._runtime.hostAllocPortable))
        return int(self._call(self._runtime.malloc, nbytes))

    def callers_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        """An uninitialised CuPy array, which lasts for as long as anyone holds it."""
        try:
            return self._call(self._empty, shape, dtype)
        except MemoryError as error:
            raise ResourceError(f"CUDA is out of memory ({error})") from error

    def free(self, address: int, pinned: bool = False) -> None:
        with suppress(ClioError):  # after a fault or a fork there is nothing to return it to
            self._call(self._runtime.freeHost if pinned else self._runtime.free, address)

    def new_stream(self) -> int:
        stream = self._call(self._runtime.streamCreateWithFlags, self._runtime.streamNonBlocking)
        return self._owned(stream, self._runtime.streamDestroy)

    def new_event(self) -> int:
        event = self._call(self._runtime.eventCreateWithFlags, self._runtime.eventDisableTiming)
        return self._owned(event, self._runtime.eventDestroy)

    def copy(self, to: int, source: int, nbytes: int, stream: int) -> None:
        self._call(self._runtime.memcpyAsync, to, source, nbytes, self._runtime.memcpyDefault, stream)

    def fill(self, address: int, byte: int, nbytes: int, stream: int) -> None:
        self._call(self._runtime.memsetAsync, address, byte, nbytes, stream)

    def record(self, event: int, stream: int) -> None:
        self._call(self._runtime.eventRecord, event, stream)

    def follow(self, stream: int, event: int) -> None:
        self._call(self._runtime.streamWaitEvent, stream, event)

    def wait(self, event: int) -> None:
        self._call(self._runtime.eventSynchronize, event)

    def finish(self, stream: int) -> None:
        self._call(self._runtime.streamSynchronize, stream)

    def compiler_version(self) -> str:
        try:
            return str(self._nvrtc.getVersion())
        except (RuntimeError, OSError) as error:
            raise DeviceError(f"NVRTC cannot be loaded ({error}); it comes with the cuda extras") from error

    def compile(self, source: str, headers: Mapping[str, str], options: Sequence[str]) -> bytes:
        nvrtc = self._nvrtc
        names, texts = ([each.encode() for each in part] for part in (headers, headers.values()))
        program = nvrtc.createProgram(source, "kernels.cu", texts, names)
        try:
            nvrtc.compileProgram(program, options)
            return bytes(nvrtc.getCUBIN(program)) + b"\0"  # CuPy drops the last byte
        except nvrtc.NVRTCError as error:
            raise DeviceError(f"NVRTC failed ({error}): {nvrtc.getProgramLog(program)}") from error
        finally:
            nvrtc.destroyProgram(program)

    def load(self, cubin: bytes) -> int:
        return self._owned(self._call(self._driver.moduleLoadData, cubin), self._driver.moduleUnload)

    def kernel(self, module: int, name: str, threads: int, shared: int) -> tuple[int, int]:
        """A kernel, and how many of its blocks the card runs at once."""
        driver = self._driver
        kernel = self._call(driver.moduleGetFunction, module, name)
        self._call(
            driver.funcSetAttribute, kernel, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared
        )
        each = self._call(driver.occupancyMaxActiveBlocksPerMultiprocessor, kernel, threads, shared)
        return kernel, max(each, 1) * self.processors

    def launch(self, kernel: int, blocks: int, threads: int, shared: int, stream: int, pointers: int) -> None:
        """`pointers` is the address of the addresses of the kernel's arguments."""
        self._call(
            self._driver.launchKernel, kernel, blocks, 1, 1, threads, 1, 1, shared, stream, pointers, 0
        )

    def close(self) -> None:
        """Destroy every stream, event and module. From then on, memory can only be freed."""
        with suppress(ClioError):  # after a fault there is nothing to return them to
            self._handles.close()
        self._closed = True

    def _owned(self, handle: int, destroy: Callable[[int], None]) -> int:
        self._handles.callback(self._call, destroy, handle)
        return handle
