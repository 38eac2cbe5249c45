"""Arrays as raw little-endian bytes: inside their message or, if large, in chunks that go ahead of it."""

import math
from collections.abc import Iterator

import numpy as np

from clio_client.contract.blocks import Array, Block, Csr, dtype_named, is_narrow
from clio_client.errors import DataError
from clio_client.v1 import common_pb2

CHUNK_BYTES = 1 << 20
INLINE_BYTES = 3 << 20  # of the 4 MiB that a message may have
REQUEST_INLINE_BYTES = 1 << 18  # beyond this, chunks are quicker to send
INLINE_TEXT_BYTES = 900 << 10  # what a message has room for beside its arrays

_DTYPES = {np.dtype(code).name: np.dtype(code).newbyteorder("<") for code in "?bBhHiIqQefd"}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_BFLOAT16 = "bfloat16"  # has no byte order of its own, so it travels as its bits
_DTYPES[_BFLOAT16] = _DTYPES["uint16"]


class ArrayWriter:
    """Writes the arrays of one message."""

    def __init__(self, room: int) -> None:
        """`room` is how many bytes may go inside it."""
        self._room = room
        self._text_room = INLINE_TEXT_BYTES
        self._ahead: list[Array] = []

    def take_text_room(self, nbytes: int) -> bool:
        """Whether so much more text fits inside the message."""
        fits = nbytes <= self._text_room
        if fits:
            self._text_room -= nbytes
        return fits

    def write(self, array: Array, message: common_pb2.Array) -> None:
        name = _NAMES.get(array.dtype.newbyteorder("<"))
        if name is None:
            name = _BFLOAT16 if is_narrow(array.dtype) else "float64"
            array = array.astype(dtype_named(name), copy=False)
        message.dtype = name
        message.shape.extend(array.shape)
        raw = _raw(array)
        if len(raw) <= self._room:
            self._room -= len(raw)
            message.data = raw.tobytes()
        else:
            message.offset = sum(map(len, self._ahead))
            self._ahead.append(raw)

    def chunks(self) -> Iterator[memoryview]:
        for raw in self._ahead:
            for start in range(0, len(raw), CHUNK_BYTES):
                yield raw[start : start + CHUNK_BYTES].data


def read_array(message: common_pb2.Array, chunks: bytes | bytearray) -> Array:
    """A view of the received bytes, where their alignment allows. It may be read-only."""
    dtype, shape = _DTYPES.get(message.dtype), tuple(message.shape)
    if dtype is None:
        raise DataError(f"an array has the unknown type {message.dtype!r:.40}")
    if len(shape) > 8 or math.prod(filter(None, shape)) > 2**48:
        raise DataError(f"an array has the impossible shape {shape!r:.80}")
    nbytes = math.prod(shape) * dtype.itemsize
    raw = memoryview(chunks)[message.offset :][:nbytes] if message.HasField("offset") else message.data
    if len(raw) != nbytes:
        raise DataError(f"a {message.dtype} array of shape {shape} needs {nbytes} bytes, but has {len(raw)}")
    array = np.frombuffer(raw, dtype).reshape(shape)
    if not (dtype.isnative and array.flags.aligned):
        array = array.astype(dtype.newbyteorder("="))
    return array.view(dtype_named(message.dtype))


def checksum(block: Block, running: int) -> int:
    """An upload's checksum, carried on over one more block. A sum is several times faster than a CRC."""
    values = block.values
    arrays = [values.data, values.indices, values.indptr] if isinstance(values, Csr) else [values]
    for array in arrays if block.weights is None else [*arrays, block.weights]:
        raw = _raw(array)
        words, rest = np.split(raw, [len(raw) // 4 * 4])
        total = int(words.view("<u4").sum(dtype=np.uint32)) + int.from_bytes(rest.tobytes(), "little")
        running = (running * 31 + total) % 2**32
    return running


def _raw(array: Array) -> Array:
    if array.dtype.itemsize == 2 and array.dtype.isnative:
        array = array.view(np.uint16)
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)
