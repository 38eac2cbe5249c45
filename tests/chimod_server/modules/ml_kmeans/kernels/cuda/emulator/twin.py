"""A twin of `cupy.cuda.runtime` and `cupy.cuda.driver`. Nothing runs until the host waits for it.

So a missing wait, or a buffer that is refilled too soon, gives wrong answers here as it could on a card.
"""

import ctypes
import mmap
import tempfile
import threading
from collections import Counter, deque
from functools import wraps
from itertools import count, takewhile
from types import SimpleNamespace

import numpy as np

from tests.chimod_server.modules.ml_kmeans.kernels.cuda.emulator.compiler import BUILDS, machine

INVALID_VALUE, OUT_OF_MEMORY, NO_CONTEXT, BAD_ADDRESS = 1, 2, 201, 700
libc = ctypes.CDLL(None)
one_at_a_time = threading.RLock()


class CudaError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA status {status}")
        self.status = status


def api(method):
    @wraps(method)
    def call(self, *args):
        with one_at_a_time:
            self.calls[method.__name__] += 1
            if self.fault:
                raise CudaError(self.fault)
            return method(self, *args)

    return call


class Allocation:
    """Rubbish that ends, to within 16 bytes, at a forbidden page."""

    def __init__(self, size, pinned):
        self.size, self.pinned = size, pinned
        whole = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        self._map = mmap.mmap(-1, whole + mmap.PAGESIZE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        ctypes.memset(start, 0x7F, whole)  # as an index, far out of range
        assert libc.mprotect(ctypes.c_void_p(start + whole), mmap.PAGESIZE, 0) == 0
        self.address = start + (whole - size) // 16 * 16


class Stream:
    def __init__(self):
        self.waiting, self.done, self.computes = deque(), 0, False

    def run_until(self, position):
        while self.done < position:
            self.done += 1
            self.waiting.popleft()()

    @property
    def end(self):
        return self.done + len(self.waiting)


class StandIn:
    """What the array API and DLPack promise of an array on a card."""

    def __init__(self, values):
        self.values, self.streams = values, []

    def __getitem__(self, index):
        return StandIn(self.values[index])

    def __array__(self, *_, **__):
        raise TypeError("implicit conversion to a NumPy array is not allowed")

    def __array_namespace__(self):
        return SimpleNamespace(asarray=StandIn, from_dlpack=lambda array: array)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None, dl_device=None, **options):
        self.streams.append(stream)
        return self.values.__dlpack__(**options)

    def tolist(self):
        return self.values.tolist()


class Twin:
    CUDARuntimeError = CUDADriverError = CudaError
    hostAllocPortable, streamNonBlocking, eventDisableTiming, memcpyDefault = 1, 1, 2, 4
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8

    def __init__(self, memory=256 << 20, major=9, quick_copies=False):
        """With `quick_copies`, a stream that has no kernels runs ahead, rather than lag."""
        self.memory, self.major, self.quick_copies = memory, major, quick_copies
        self.fault = self.bug = self.uploaded = self.downloaded = 0
        self.calls, self.allocations = Counter(), {}
        self._handles = [None]
        self._thread = threading.local()
        machine().reseed()

    @property
    def used(self):
        return sum(each.size for each in self.allocations.values() if not each.pinned)

    def lend(self, values):
        """A copy of an array in the card's memory, as another library would hold it."""
        memory = (ctypes.c_char * values.nbytes).from_address(self._allocate(values.nbytes, pinned=False))
        copy = np.frombuffer(memory, values.dtype).reshape(values.shape)
        copy[:] = values
        return copy

    def empty(self, shape, dtype):
        return StandIn(self.lend(np.full(shape, -7, dtype)))

    def _handle(self, thing):
        self._handles.append(thing)
        return len(self._handles) - 1

    def _fail(self, status):
        self.fault = status
        raise CudaError(status)

    def _holder(self, address, size):
        for each in list(self.allocations.values()):
            if each.address <= address <= address + size <= each.address + each.size:
                return each
        self._fail(BAD_ADDRESS)

    def _allocate(self, size, pinned):
        allocation = Allocation(size, pinned)
        self.allocations[allocation.address] = allocation
        return allocation.address

    @api
    def deviceGetAttribute(self, attrib, device):
        return {16: 2, 75: self.major, 76: 0}[attrib]

    @api
    def getDevice(self):
        return 0

    @api
    def setDevice(self, device):
        self._thread.has_context = True

    @api
    def memGetInfo(self):
        return self.memory - self.used, self.memory

    @api
    def malloc(self, size):
        if self.used + size > self.memory:
            raise CudaError(OUT_OF_MEMORY)
        return self._allocate(size, pinned=False)

    @api
    def hostAlloc(self, size, flags):
        return self._allocate(size, pinned=True)

    @api
    def free(self, ptr):
        assert not self.allocations.pop(ptr).pinned

    @api
    def freeHost(self, ptr):
        assert self.allocations.pop(ptr).pinned

    @api
    def streamCreateWithFlags(self, flags):
        return self._handle(Stream())

    @api
    def eventCreateWithFlags(self, flags):
        return self._handle(lambda: None)

    @api
    def streamDestroy(self, stream):
        self._handles[stream] = None

    @api
    def eventDestroy(self, event):
        self._handles[event] = None

    @api
    def moduleUnload(self, module):
        self._handles[module] = None

    @api
    def memcpyAsync(self, dst, src, size, kind, stream):
        def copy():
            self.downloaded += size * self._holder(dst, size).pinned
            self.uploaded += size * self._holder(src, size).pinned
            ctypes.memmove(dst, src, size)

        self._handles[stream].waiting.append(copy)

    @api
    def memsetAsync(self, ptr, value, size, stream):
        self._handles[stream].waiting.append(
            lambda: self._holder(ptr, size) and ctypes.memset(ptr, value, size)
        )

    @api
    def eventRecord(self, event, stream):
        stream = self._handles[stream]
        self._handles[event] = lambda position=stream.end: stream.run_until(position)
        if self.quick_copies and not stream.computes:
            stream.run_until(stream.end)

    @api
    def streamWaitEvent(self, stream, event):
        self._handles[stream].waiting.append(self._handles[event])

    @api
    def eventSynchronize(self, event):
        self._handles[event]()

    @api
    def streamSynchronize(self, stream):
        stream = self._handles[stream]
        self.calls["stalls"] += bool(stream.waiting)
        stream.run_until(stream.end)

    @api
    def moduleLoadData(self, image):
        with tempfile.NamedTemporaryFile(dir=BUILDS) as file:
            file.write(image)
            file.flush()
            return self._handle(ctypes.CDLL(file.name))

    @api
    def moduleGetFunction(self, module, funcname):
        body, sizes = (self._handles[module][f"{part}_{funcname}"] for part in ("call", "sizes"))
        sizes.restype = ctypes.POINTER(ctypes.c_int)
        sizes = list(takewhile(bool, map(sizes().__getitem__, count())))
        return self._handle({"name": funcname, "body": body, "sizes": sizes, "most shared": 48 << 10})

    @api
    def funcSetAttribute(self, f, attribute, value):
        self._handles[f]["most shared"] = value

    @api
    def occupancyMaxActiveBlocksPerMultiprocessor(self, func, blockSize, dynamicSMemSize):
        return 1

    @api
    def launchKernel(
        self,
        f,
        grid_dim_x,
        grid_dim_y,
        grid_dim_z,
        block_dim_x,
        block_dim_y,
        block_dim_z,
        shared_mem_bytes,
        stream,
        kernel_params,
        extra,
    ):
        kernel = self._handles[f]
        if not hasattr(self._thread, "has_context"):
            raise CudaError(NO_CONTEXT)
        if shared_mem_bytes > kernel["most shared"] or {grid_dim_y, grid_dim_z, block_dim_y, block_dim_z} != {
            1
        }:
            raise CudaError(INVALID_VALUE)
        self.calls[kernel["name"]] += 1
        pointers = ctypes.c_void_p * len(kernel["sizes"])
        given = zip(pointers.from_address(kernel_params), kernel["sizes"], strict=True)
        copies = [ctypes.create_string_buffer(ctypes.string_at(address, size)) for address, size in given]

        def run():
            arguments, shared = pointers(*map(ctypes.addressof, copies)), ctypes.c_size_t(shared_mem_bytes)
            if status := machine().launch(
                kernel["body"], arguments, grid_dim_x, block_dim_x, shared, self.bug
            ):
                self._fail(status)

        self._handles[stream].waiting.append(run)
        self._handles[stream].computes = True
