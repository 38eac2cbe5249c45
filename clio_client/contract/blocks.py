"""Rows in the one form that the runtime reads."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import ml_dtypes

from clio_client.errors import DataError

type Array = NDArray[Any]
type Names = tuple[str, ...]

MAX_DIMS = 2_000_000
MAX_CENTROID_VALUES = 270_000_000
NARROW_TYPES = ("int8", "uint8", "int16", "uint16", "float16", "bfloat16")  # held as they are, not as float32

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


@dataclass(frozen=True, slots=True)
class Csr:
    """Sparse rows. Within a row the indices ascend and none repeats."""

    data: Array  # (non-zeros,) float32 or float64
    indices: Array  # (non-zeros,) int32
    indptr: Array  # (rows + 1,) int64, from 0
    dims: int
    fixed_width: bool = False  # `dims` is the width of a matrix, not just the largest key so far plus one

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.dims

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.data.dtype

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.indices.nbytes + self.indptr.nbytes

    def __len__(self) -> int:
        return len(self.indptr) - 1

    def __getitem__(self, rows: slice) -> Csr:
        start, stop, _ = rows.indices(len(self))
        first, last = self.indptr[start], self.indptr[stop]
        indptr = self.indptr[start : stop + 1] - first
        return Csr(self.data[first:last], self.indices[first:last], indptr, self.dims, self.fixed_width)

    def dense(self) -> Array:
        out = np.zeros(self.shape, self.dtype)
        out[np.repeat(np.arange(len(self)), np.diff(self.indptr)), self.indices] = self.data
        return out


@dataclass(frozen=True, slots=True)
class Block:
    """Consecutive rows. Once checked, dense values are contiguous, aligned floats or of a narrow type."""

    values: Array | Csr  # (rows, dims)
    weights: Array | None = None  # (rows,) float64
    columns: Names | None = None  # of dense values, if they have names

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.weights is None else self.weights.nbytes)

    @property
    def array(self) -> Array:
        """The values as a dense array; a copy only if they are sparse."""
        return self.values.dense() if isinstance(self.values, Csr) else self.values

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> Block:
        return Block(self.values[rows], None if self.weights is None else self.weights[rows], self.columns)

    def pieces(self, nbytes: int) -> Iterator[Block]:
        """Views of consecutive rows, each with about this many bytes of values, and at least one row."""
        values, start = self.values, 0
        while start < len(self):
            if isinstance(values, Csr):
                full = values.indptr[start] + nbytes // (values.dtype.itemsize + 4)
                stop = min(int(np.searchsorted(values.indptr, full, "right")) - 1, start + nbytes // 8)
            else:
                stop = start + nbytes // (values.shape[1] * values.itemsize)
            stop = max(stop, start + 1)
            yield self[start:stop]
            start = stop


def joined_blocks(blocks: list[Block]) -> Block:
    """One block from several of one form."""
    parts: list[Any] = [block.values for block in blocks]
    weights = [block.weights for block in blocks if block.weights is not None]
    values: Array | Csr
    if isinstance(parts[0], Csr):
        lengths = np.concatenate([[0], *(np.diff(part.indptr) for part in parts)])
        data, indices = (np.concatenate([getattr(p, name) for p in parts]) for name in ("data", "indices"))
        values = Csr(data, indices, lengths.cumsum(), max(part.dims for part in parts), parts[0].fixed_width)
    else:
        dtypes = {part.dtype for part in parts}
        values = np.concatenate(parts, dtype=dtypes.pop() if len(dtypes) == 1 else np.float32)
    return Block(values, np.concatenate(weights) if weights else None, blocks[0].columns)


def is_real(dtype: np.dtype[Any]) -> bool:
    """Types that NumPy does not know itself, such as bfloat16 and float8, are of the kind V."""
    return dtype.kind in "fiub" or (dtype.kind == "V" and np.can_cast(dtype, np.float32))


def is_narrow(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize <= 2 and dtype.type.__name__ in NARROW_TYPES and dtype.isnative


def dtype_named(name: str) -> np.dtype[Any]:
    """NumPy itself does not know bfloat16."""
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def compute_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The float type in which numbers of this type are clustered."""
    return _FLOAT32 if dtype.itemsize <= (4 if dtype.kind == "f" else 2) else _FLOAT64


def stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which numbers of this type are held, sent and stored."""
    if dtype.kind == "b":
        return np.dtype(np.uint8)
    return np.dtype(dtype.type) if dtype.type.__name__ in NARROW_TYPES else compute_dtype(dtype)


def on_host(value: Any) -> Any:
    """A tensor, or an array on a GPU, in a form that NumPy can read. Anything else is returned as it is."""
    if isinstance(value, np.ndarray):
        return value
    if is_tensor(value):
        return _from_torch(value)
    if hasattr(value, "__dlpack_device__"):
        in_host_memory = value.__dlpack_device__()[0] == 1
        return value if in_host_memory else np.from_dlpack(value, device="cpu")
    return value


def is_tensor(value: Any) -> bool:
    return hasattr(type(value), "detach")


def _from_torch(tensor: Any) -> Any:
    """PyTorch hands NumPy neither what needs gradients nor the floats that NumPy lacks."""
    if "sparse" in str(getattr(tensor, "layout", "")):
        raise DataError("a sparse tensor cannot be read; pass a SciPy sparse matrix")
    tensor, dtype = tensor.detach().cpu(), str(tensor.dtype)
    if dtype == "torch.bfloat16":
        return tensor.view(sys.modules["torch"].int16).numpy().view(ml_dtypes.bfloat16)
    return (tensor.float() if dtype.startswith("torch.float8") else tensor).numpy()
