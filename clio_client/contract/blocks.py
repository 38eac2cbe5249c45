"""Rows in the one form that the runtime reads."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import ml_dtypes

type Array = NDArray[Any]
type Names = tuple[str, ...]

MAX_DIMS = 2_000_000
MAX_CENTROID_VALUES = 270_000_000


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
    """Consecutive rows. Dense values are C-contiguous, aligned, native float32 or float64."""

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


def is_real(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fiub" or dtype.name == "bfloat16"


def dtype_named(name: str) -> np.dtype[Any]:
    """NumPy itself does not know bfloat16."""
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def compute_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The float type in which numbers of this type are clustered."""
    narrow = dtype.itemsize <= (4 if dtype.kind == "f" else 2)
    return np.dtype(np.float32 if narrow else np.float64)


def on_host(value: Any) -> Any:
    """A tensor, or an array on a GPU, in a form that NumPy can read. Anything else is returned as it is."""
    if hasattr(type(value), "detach"):  # PyTorch hands over neither bfloat16 nor what needs gradients
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":
            return value.view(sys.modules["torch"].int16).numpy().view(ml_dtypes.bfloat16)
    if hasattr(value, "__dlpack_device__") and not isinstance(value, np.ndarray):
        in_host_memory = value.__dlpack_device__()[0] == 1
        return value if in_host_memory else np.from_dlpack(value, device="cpu")
    return value
