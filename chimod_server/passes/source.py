"""Rows on one machine, and what is known about them."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from clio_client.contract.blocks import Block


@dataclass(frozen=True, slots=True)
class Magnitudes:
    """The largest and the smallest magnitude among the values that are not zero."""

    largest: float = 0.0
    smallest: float = math.inf

    def __or__(self, other: Magnitudes) -> Magnitudes:
        return Magnitudes(max(self.largest, other.largest), min(self.smallest, other.smallest))


@dataclass(frozen=True, slots=True)
class RowsInfo:
    rows: int
    dims: int
    dtype: np.dtype[Any]
    values: Magnitudes
    weights: Magnitudes | None = None  # None: the rows have no weights
    nonzeros: int | None = None  # None: the rows are dense


class Source(Protocol):
    """Rows on this machine: an array, or pages behind a cache. Safe to use from several threads."""

    @property
    def info(self) -> RowsInfo: ...

    @property
    def max_pins(self) -> int:
        """How many blocks can be pinned at once."""

    def cut(self, start: int, want: int, most: int) -> int:
        """Where a block from row `start` should stop: after about `want` rows, and at most `most`."""

    def pin(self, start: int, stop: int) -> AbstractContextManager[Block]:
        """Rows that lie within a range that `cut` allows. They are valid only inside the context."""
