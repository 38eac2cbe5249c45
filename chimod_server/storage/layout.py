"""Where the bytes of each page lie. A dataset has one file a part, and a page is a run of rows in each."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clio_client.contract.blocks import Array, Block, Csr

Paths = Callable[[str], Path]  # from the name of a part to its file

TABLE = "pages"  # the part that lists, for each page: rows so far, non-zeros so far, and a checksum
TABLE_ROW = np.dtype(("<u8", 3))


class Part(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    per_row: int  # values for each row; 0 if it has one for each non-zero


@dataclass(frozen=True)
class Form:
    """What all the rows of a dataset have in common."""

    dims: int
    dtype: np.dtype[Any]
    sparse: bool
    weighted: bool

    @classmethod
    def of(cls, block: Block) -> Form:
        values = block.values
        return cls(values.shape[1], values.dtype, isinstance(values, Csr), block.weights is not None)

    @cached_property
    def parts(self) -> list[Part]:
        parts = [Part("values", self.dtype, 0 if self.sparse else self.dims)]
        if self.sparse:
            parts += [Part("indices", np.dtype(np.int32), 0), Part("ends", np.dtype(np.int64), 1)]
        if self.weighted:
            parts.append(Part("weights", np.dtype(np.float64), 1))
        return parts

    def offsets(self, rows: Any, nonzeros: Any) -> list[Any]:
        """The bytes that so many rows fill in each part; for numbers or for arrays of them."""
        return [(rows * p.per_row if p.per_row else nonzeros) * p.dtype.itemsize for p in self.parts]

    def __str__(self) -> str:
        shape = "sparse" if self.sparse else f"{self.dims} columns of"
        return f"{shape} {self.dtype} {'with' if self.weighted else 'without'} weights"


class Layout:
    """The table of pages. Memoryviews, because indexing them is several times faster than an array."""

    def __init__(self, form: Form, table: Array) -> None:
        self.form = form
        self.pages = len(table)
        rows, nonzeros = (np.append(0, table[:, column].astype(np.int64)) for column in (0, 1))
        offsets = form.offsets(rows, nonzeros)
        # Each of these has an item for the start of every page, and one for the end of the last.
        self.rows, self.nonzeros = rows.data, nonzeros.data
        self.offsets: list[memoryview] = [part.data for part in offsets]
        self.nbytes: memoryview = np.sum(offsets, axis=0).data
        self.checksums = table[:, 2].astype(np.uint64).data

    def page_of(self, row: int) -> int:
        return bisect_right(self.rows, row) - 1

    def nonzeros_near(self, rows: range) -> int:
        """In the pages that hold these rows."""
        return self.nonzeros[self.page_of(rows[-1]) + 1] - self.nonzeros[self.page_of(rows[0])]

    def largest(self) -> list[int]:
        """The most bytes that one page has in each part."""
        return [int(np.diff(part).max()) for part in self.offsets]
