"""Rows on the card in any stored type and layout: a caller's own array, or a narrow page on its way in."""

import ctypes
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from chimod_server.devices.cuda.arena import Workspace
from chimod_server.devices.cuda.arrays import DeviceArray
from chimod_server.devices.cuda.bundle import Bundle
from chimod_server.devices.cuda.card import Card
from chimod_server.devices.cuda.program import Program, Record
from chimod_server.devices.cuda.transfers import Stream
from chimod_server.storage.eviction import Share
from clio_client.contract.blocks import compute_dtype, dtype_named

SOURCE = Path(__file__).with_name("tensors.cu")
# By DLPack's code and bits, in the order of `Stored` in tensors.cu.
TYPES = {
    (2, 32): "float32",
    (2, 64): "float64",
    (2, 16): "float16",
    (4, 16): "bfloat16",
    (0, 8): "int8",
    (1, 8): "uint8",
}
STORED = {name: number for number, name in enumerate(TYPES.values())}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_opened = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _exported(array: Any, stream: Stream) -> tuple[object, _DLTensor]:
    """A capsule, and the description that it keeps alive. The stream then waits for the array's writer."""
    capsule = array.__dlpack__(stream=stream.handle)
    return capsule, _opened(capsule, b"dltensor").contents


def address_of(array: Any, stream: Stream) -> int:
    _capsule, given = _exported(array, stream)
    return int(given.data + given.byte_offset)


class Tensor(NamedTuple):
    first: DeviceArray  # the shape, the type and the first value's address
    strides: tuple[int, int]  # in values
    owner: object = None  # keeps the memory alive

    @classmethod
    def of(cls, array: DeviceArray) -> Tensor:
        return cls(array, (array.shape[1], 1))

    @classmethod
    def from_dlpack(cls, array: Any, stream: Stream) -> Tensor | None:
        """The stream then waits for the producer's work. None unless it is rows that the kernels can read."""
        capsule, given = _exported(array, stream)
        shape, name = tuple(given.shape[: given.ndim]), TYPES.get((given.code, given.bits))
        if name is None or len(shape) != 2 or not all(shape):
            return None
        strides = (given.strides[0], given.strides[1]) if given.strides else (shape[1], 1)
        return cls(DeviceArray(given.data + given.byte_offset, shape, dtype_named(name)), strides, capsule)

    @property
    def is_compact(self) -> bool:
        return self.strides == (self.first.shape[1], 1)

    def record(self, program: Program) -> Record:
        return program.record(
            "Tensor",
            address=self.first.address,
            stored=STORED[self.first.dtype.name],
            count=self.first.shape[0],
            dims=self.first.shape[1],
            row_stride=self.strides[0],
            column_stride=self.strides[1],
        )


def widen(
    card: Card,
    stream: Stream,
    tensor: Tensor,
    out: DeviceArray,
    taken: DeviceArray | None = None,
    placed: DeviceArray | None = None,
) -> None:
    """Queue a copy of the rows, or of those `taken`, to the first rows of `out` or to those `placed`."""
    program, count = card.program(SOURCE, out.dtype), len(tensor.first if taken is None else taken)
    target = program.record("Widened", values=out, taken=taken, placed=placed, count=count)
    program.bind("widen", tensor.record(program), target, stream=stream)()


def magnitudes(card: Card, share: Share, tensor: Tensor) -> tuple[float, float, int | None]:
    """The largest magnitude, the smallest that is not zero, and the first row that is not finite."""
    program, names = (
        card.program(SOURCE, compute_dtype(tensor.first.dtype)),
        ("largest", "smallest", "bad_row"),
    )
    with closing(Workspace(card.arena, share)) as space:
        bundle = Bundle(space, card.compute, dict.fromkeys(names, 1))
        bundle.clear()
        results = program.record("Magnitudes", **{name: bundle[name] for name in names})
        program.launch("measure_magnitudes", tensor.record(program), results)
        largest, smallest, bad_row = bundle.fetch().values()
    return (
        largest.view(np.float64).item(),
        (~smallest).view(np.float64).item(),
        ~bad_row.item() if bad_row else None,
    )


def normalize(card: Card, share: Share, rows: DeviceArray) -> bool:
    """Scale rows to unit length in place. False if one is zero, or of a size that only the host can scale."""
    program, (count, dims) = card.program(SOURCE, rows.dtype), rows.shape
    with closing(Workspace(card.arena, share)) as space:
        lengths, failed = space.array(np.float64, count), space.array(np.int64, 1)
        card.compute.fill(failed)
        units = program.record("Units", values=rows, lengths=lengths, failed=failed, count=count, dims=dims)
        program.launch("measure_lengths", units)
        program.launch("divide_by_lengths", units)
        return not card.compute.download(failed)[0]
